"""Boxes (one slice per axis, with explicit bounds and no step) and the grid of tiles over a shape."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array, DType

Shape = tuple[int, ...]
Box = tuple[slice, ...]


def whole(shape: Shape) -> Box:
    return tuple(slice(0, size) for size in shape)


def extent(box: Box) -> Shape:
    return tuple(axis.stop - axis.start for axis in box)


def along(box: Box, axis: int, start: int, stop: int) -> Box:
    """Replace the bounds of one axis."""
    return (*box[:axis], slice(start, stop), *box[axis + 1 :])


def clip_box(box: Box, shape: Shape) -> Box:
    """Give explicit bounds to slices that are open, negative or fewer than the axes."""
    if len(box) > len(shape) or any(type(axis) is not slice or axis.step not in (None, 1) for axis in box):
        raise IndexError(f"{box} is not a box in a tensor of shape {shape}. Give one slice per axis, with no step.")
    bounds = (axis.indices(size) for axis, size in zip(box, shape, strict=False))
    return (*(slice(start, max(start, stop)) for start, stop, _ in bounds), *whole(shape[len(box) :]))


@dataclass(frozen=True)
class Grid:
    """Boxes of at most `elements`, each one contiguous, numbered in C order. Delta files depend on this cut."""

    shape: Shape
    elements: int

    @cached_property
    def _axes(self) -> list[tuple[int, int, int]]:
        """Along each axis: the elements in a chunk, the chunks, and how far apart their numbers are."""
        rooms = (self.elements // max(1, inner) for inner in c_strides(self.shape))
        steps = [max(1, min(size, room)) for size, room in zip(self.shape, rooms, strict=True)]
        counts = tuple(-(-size // step) for size, step in zip(self.shape, steps, strict=True))
        return list(zip(steps, counts, c_strides(counts), strict=True))

    def __len__(self) -> int:
        return math.prod(count for _, count, _ in self._axes)

    def locate(self, index: int) -> Box:
        return tuple(
            slice(start := index // stride % count * step, min(start + step, size))
            for size, (step, count, stride) in zip(self.shape, self._axes, strict=True)
        )

    def find_chunks(self, box: Box) -> list[int]:
        axes = zip(box, self._axes, strict=True)
        terms = (range(a.start // step * stride, -(-a.stop // step) * stride, stride) for a, (step, _, stride) in axes)
        return list(map(sum, itertools.product(*terms)))


def split_into_tiles(shape: Shape, elements: int) -> Iterator[Box]:
    """Yield the boxes of a grid in order, or one box for an empty shape."""
    if math.prod(shape) <= elements:
        return iter([whole(shape)])
    return map((grid := Grid(shape, elements)).locate, range(len(grid)))


def shift_box(box: Box, corner: Shape) -> Box:
    return tuple(slice(axis.start + by, axis.stop + by) for axis, by in zip(box, corner, strict=True))


def contains(box: Box, other: Box) -> bool:
    return all(a.start <= b.start and b.stop <= a.stop for a, b in zip(box, other, strict=True))


def intersect(box: Box, other: Box) -> Box:
    """Return what the boxes share, counted from the corner of the first."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start) for a, b in pairs)


def assemble(box: Box, dtype: DType, parts: Iterable[tuple[Box, Array]]) -> Array:
    """Put a box's values together from those of boxes that cover it."""
    out = None
    for part, values in parts:
        if contains(part, box):
            return values if part == box else values[intersect(part, box)]
        out = allocate(extent(box), dtype) if out is None else out
        out[intersect(box, part)] = values[intersect(part, box)]
    assert out is not None
    return out


def halve_box(box: Box, axis: int) -> tuple[Box, Box]:
    start, stop = box[axis].start, box[axis].stop
    return along(box, axis, start, (start + stop) // 2), along(box, axis, (start + stop) // 2, stop)


def find_offset(box: Box, strides: Shape) -> int:
    """Count the elements that lie before the box's first."""
    return int(sum(axis.start * stride for axis, stride in zip(box, strides, strict=True)))


def c_strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
