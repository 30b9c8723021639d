"""Nodes that move values without changing them. Build them with the functions, which simplify."""

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array, DType
from weightsmith.tensors.boxes import (
    Box,
    Shape,
    along,
    c_strides,
    clip_box,
    extent,
    find_offset,
    halve_box,
    shift_box,
    whole,
)
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.stored import Stored, count_span, make_strided
from weightsmith.tensors.tensor import TILE, Tensor

STRIP = 32  # columns that a transposition copies at a time, so that their source stays in the cache
LARGEST_GAP = 1 << 16  # unwanted elements between two rows that cost less to read than to skip


@dataclass(frozen=True)
class Cast(Tensor):
    """Changes only the dtype to store, so the values are still rounded once."""

    inner: Tensor

    computed = True

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return evaluator.fetch(self.inner, box, dtype)


@dataclass(frozen=True)
class Rounded(Tensor):
    """Really rounds to its dtype, for the rare result that is defined by an intermediate rounding."""

    inner: Tensor

    computed = True

    @property
    def precision(self) -> DType:
        return self.dtype

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return evaluator.convert(self.inner.fetch(box, self.dtype, evaluator), dtype)


@dataclass(frozen=True)
class Slice(Tensor):
    inner: Tensor
    corner: Shape

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        yield self.inner, shift_box(box, self.corner)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return evaluator.fetch(self.inner, shift_box(box, self.corner), dtype)


@dataclass(frozen=True)
class Permute(Tensor):
    inner: Tensor
    axes: Shape

    @property
    def tile(self) -> int:
        return self.inner.transposed_tile

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        yield self.inner, tuple(box[self.axes.index(axis)] for axis in range(len(box)))

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        ((inner, inner_box),) = self.locate_inputs(box)
        values = evaluator.fetch(inner, inner_box, dtype).transpose(self.axes)
        if self.axes[-1] == len(self.axes) - 1 or values.size < 4 * STRIP * values.shape[-1]:
            return values
        out = allocate(values.shape, values.dtype)
        for start in range(0, values.shape[-1], STRIP):
            out[..., start : start + STRIP] = values[..., start : start + STRIP]
        return out


@dataclass(frozen=True)
class Reshape(Tensor):
    inner: Tensor

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        """Cover the run of elements from the box's first to its last."""
        start = find_offset(box, strides := c_strides(self.shape))
        parts = _cover_run(self.inner.shape, start, start + count_span(extent(box), strides))
        return ((self.inner, part) for part in parts)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        shape, strides = extent(box), c_strides(self.shape)
        if count_span(shape, strides) > max(2 * math.prod(shape), TILE):  # the run is mostly unwanted elements
            axis = next(axis for axis, size in enumerate(shape) if size > 1)
            return np.concatenate([self.fetch(half, dtype, evaluator) for half in halve_box(box, axis)], axis)
        parts = [evaluator.fetch(inner, part, dtype).reshape(-1) for inner, part in self.locate_inputs(box)]
        run = np.ascontiguousarray(_join(parts, 0))
        data = run.view(np.uint8).data
        return np.ndarray(shape, run.dtype, data, 0, [stride * run.itemsize for stride in strides])


def _cover_run(shape: Shape, start: int, stop: int) -> list[Box]:
    """List the few boxes that hold elements `start` to `stop` of a C array, in order."""
    if not shape:
        return [()]
    row, boxes = math.prod(shape[1:]), []
    while start < stop:
        index, inside = divmod(start, row)
        if rows := 0 if inside else (stop - start) // row:
            boxes.append(along(whole(shape), 0, index, index + rows))
            start += rows * row
        else:
            end = min(row, stop - index * row)
            boxes += [(slice(index, index + 1), *rest) for rest in _cover_run(shape[1:], inside, end)]
            start = index * row + end
    return boxes


@dataclass(frozen=True)
class Concatenate(Tensor):
    parts: tuple[Tensor, ...]
    axis: int

    @cached_property
    def _edges(self) -> list[int]:
        return [0, *itertools.accumulate(part.shape[self.axis] for part in self.parts)]

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        start, stop, edges = box[self.axis].start, box[self.axis].stop, self._edges
        for index in range(bisect_right(edges, start) - 1, bisect_right(edges, stop - 1)):
            first, last = max(start, edges[index]) - edges[index], min(stop, edges[index + 1]) - edges[index]
            yield self.parts[index], along(box, self.axis, first, last)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        pieces = (evaluator.fetch(part, inner_box, dtype) for part, inner_box in self.locate_inputs(box))
        return _join(
            [evaluator.convert(piece, self.precision if dtype is None else dtype) for piece in pieces], self.axis
        )


@dataclass(frozen=True)
class Take(Tensor):
    inner: Tensor
    axis: int
    indices: bytes = field(repr=False)  # int64; bytes keep the node comparable

    @cached_property
    def rereads(self) -> bool:
        steps = np.diff(np.frombuffer(self.indices, np.int64))
        return bool(np.count_nonzero(steps < 0) > steps.size / 100)  # shuffled, not merely with a few rows moved

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        yield self.inner, self.inner.bounds

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        wanted, order = np.unique(np.frombuffer(self.indices, np.int64)[box[self.axis]], return_inverse=True)
        if self.rereads:
            evaluator = replace(evaluator, direct_from=None)
        try:
            rows = self._fetch_rows(wanted, LARGEST_GAP, box, dtype, evaluator)
        except NotFiniteError:  # perhaps only in a gap
            rows = self._fetch_rows(wanted, 0, box, dtype, evaluator)
        return rows.take(order, self.axis)

    def _fetch_rows(self, wanted: Array, gap: int, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        """Read sorted rows in runs of about a tile at most, each across gaps of up to `gap` elements."""
        width = math.prod(extent(along(box, self.axis, 0, 1)))
        blocks = (wanted - wanted[0]) // max(TILE // width, wanted.size)
        ends = ((np.diff(wanted) - 1) * width > gap) | (np.diff(blocks) > 0)
        pieces = []
        for run in np.split(wanted, np.flatnonzero(ends) + 1):
            first, last = int(run[0]), int(run[-1]) + 1
            piece = evaluator.fetch(self.inner, along(box, self.axis, first, last), dtype)
            pieces.append(piece if run.size == last - first else piece.take(run - first, self.axis))
        return _join(pieces, self.axis)


def _join(pieces: list[Array], axis: int) -> Array:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)


def cast(tensor: Tensor, dtype: DType) -> Tensor:
    return tensor if tensor.dtype == dtype else Cast(dtype, tensor.shape, tensor)


def without_casts(tensor: Tensor) -> Tensor:
    while isinstance(tensor, Cast):
        tensor = tensor.inner
    return tensor


def round_to(tensor: Tensor, dtype: DType) -> Tensor:
    return cast(tensor, dtype) if tensor.precision == dtype else Rounded(dtype, tensor.shape, tensor)


def narrow(tensor: Tensor, axis: int, start: int, stop: int) -> Tensor:
    """Take `tensor[start:stop]` along one axis."""
    return _slice(tensor, clip_box(along(tensor.bounds, axis, start, stop), tensor.shape))


def _slice(tensor: Tensor, box: Box) -> Tensor:
    """Cut out a box. Views that undo each other vanish here, so that a loop of operations does not pile them up."""
    if extent(box) == tensor.shape:
        return tensor
    if isinstance(tensor, Slice | Concatenate) and all(extent(box)) and len(parts := [*tensor.locate_inputs(box)]) == 1:
        return _slice(*parts[0])
    return Slice(tensor.dtype, extent(box), tensor, tuple(bounds.start for bounds in box))


def permute(tensor: Tensor, axes: Sequence[int]) -> Tensor:
    if list(axes) == sorted(axes):
        return tensor
    shape = tuple(tensor.shape[axis] for axis in axes)
    if isinstance(tensor, Stored):
        strides = tensor.strides or c_strides(tensor.shape)
        return make_strided(tensor.dtype, shape, tensor.source, tensor.offset, tuple(strides[a] for a in axes))
    if isinstance(tensor, Permute):
        return permute(tensor.inner, [tensor.axes[axis] for axis in axes])
    return Permute(tensor.dtype, shape, tensor, tuple(axes))


def transpose(tensor: Tensor) -> Tensor:
    return permute(tensor, (1, 0))


def reshape(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    assert math.prod(shape) == tensor.size, f"{tensor.shape} cannot become {shape}"
    if tuple(shape) == tensor.shape:
        return tensor
    if isinstance(tensor, Stored) and tensor.strides is None:
        return replace(tensor, shape=tuple(shape))
    if isinstance(tensor, Reshape):
        return reshape(tensor.inner, shape)
    return Reshape(tensor.dtype, tuple(shape), tensor)


def concatenate(parts: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Join the parts along an axis, in the first part's dtype."""
    before, after = parts[0].shape[:axis], parts[0].shape[axis + 1 :]
    assert all((part.shape[:axis], part.shape[axis + 1 :]) == (before, after) for part in parts)
    dtype = parts[0].dtype
    filled = tuple(cast(part, dtype) for part in parts if part.shape[axis]) or (parts[0],)
    if len(filled) == 1:
        return filled[0]
    if isinstance(first := filled[0], Slice) and all(_are_adjacent(*pair, axis) for pair in itertools.pairwise(filled)):
        box, start = shift_box(first.bounds, first.corner), first.corner[axis]
        return _slice(first.inner, along(box, axis, start, start + sum(part.shape[axis] for part in filled)))
    return Concatenate(dtype, (*before, sum(part.shape[axis] for part in filled), *after), filled, axis)


def _are_adjacent(first: Tensor, second: Tensor, axis: int) -> bool:
    if not (isinstance(first, Slice) and isinstance(second, Slice) and first.inner is second.inner):
        return False
    return second.corner == (*first.corner[:axis], first.corner[axis] + first.shape[axis], *first.corner[axis + 1 :])


def take(tensor: Tensor, indices: Sequence[int] | Array, axis: int = 0) -> Tensor:
    """Select the rows (or other slices along `axis`) at these indices, which may repeat."""
    chosen = np.asarray(indices, np.int64)
    assert np.all((chosen >= 0) & (chosen < tensor.shape[axis]))
    if isinstance(tensor, Take) and tensor.axis == axis:
        return take(tensor.inner, np.frombuffer(tensor.indices, np.int64)[chosen], axis)
    if np.all(np.diff(chosen) == 1):
        start = int(chosen[0]) if chosen.size else 0
        return narrow(tensor, axis, start, start + chosen.size)
    shape = (*tensor.shape[:axis], chosen.size, *tensor.shape[axis + 1 :])
    return Take(tensor.dtype, shape, tensor, axis, chosen.tobytes())


def split(tensor: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    return [narrow(tensor, axis, *bounds) for bounds in itertools.pairwise(itertools.accumulate(lengths, initial=0))]


def regroup(tensors: Sequence[Tensor], axis: int, shares: Sequence[int]) -> list[Tensor]:
    """Split each tensor in these proportions, and join the first pieces of all, the second pieces, and so on."""
    pieces = [split(t, axis, [t.shape[axis] * share // sum(shares) for share in shares]) for t in tensors]
    return [concatenate(alike, axis) for alike in zip(*pieces, strict=True)]
