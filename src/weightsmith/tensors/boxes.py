"""Boxes (one slice per axis, with explicit bounds and no step) and the grid of tiles over a shape."""

import itertools
import math
from collections.abc import Iterator

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def along(box: Box, axis: int, start: int, stop: int) -> Box:
    """The box with other bounds on one axis."""
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def clip_box(box: Box, shape: Shape) -> Box:
    """Slices as Python allows them (open, negative, fewer than the axes) with explicit bounds."""
    if len(box) > len(shape) or any(axis.step not in (None, 1) for axis in box):
        raise IndexError(f"{box} is not a box in a tensor of shape {shape}")
    bounds = (axis.indices(size) for axis, size in zip(box, shape, strict=False))
    return (*(slice(start, max(start, stop)) for start, stop, _ in bounds), *whole(shape[len(box) :]))


def tiles(shape: Shape, elements: int) -> Iterator[Box]:
    """Boxes of at most `elements` that cover the shape, each one contiguous, in the order of a C array."""
    if math.prod(shape) <= elements:
        yield whole(shape)
        return
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= elements)
    step, inner = elements // math.prod(shape[axis + 1 :]), whole(shape[axis + 1 :])
    for outer in itertools.product(*map(range, shape[:axis])):
        for start in range(0, shape[axis], step):
            yield (*(slice(i, i + 1) for i in outer), slice(start, min(start + step, shape[axis])), *inner)


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
