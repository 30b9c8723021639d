"""Tensors cut into chunks that are hashed one by one, so that checking them needs no pass of its own.

Tiles may be tuned at any time. The grid and the hash here are part of a file format (docs/delta-format.md).
"""

import itertools
import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import xxhash

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array, DType, as_bytes
from weightsmith.tensors.boxes import Box, Shape, c_strides, extent
from weightsmith.tensors.prefetching import prefetch
from weightsmith.tensors.statistics import list_statistics
from weightsmith.tensors.tensor import NotFiniteError, Tensor, convert_values
from weightsmith.tensors.workers import map_in_order

Result = TypeVar("Result")

CHUNK = 1 << 19  # elements, in the deltas that we write; each delta states its own
HASH_SIZE = 16


def hash_content(data: Array | bytes) -> bytes:
    return xxhash.xxh3_128_digest(data if isinstance(data, bytes) else as_bytes(data))


@dataclass(frozen=True)
class Grid:
    """Boxes of at most `elements`, each one contiguous, numbered in the order of a C array."""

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

    def box(self, index: int) -> Box:
        return tuple(
            slice(start := index // stride % count * step, min(start + step, size))
            for size, (step, count, stride) in zip(self.shape, self._axes, strict=True)
        )

    def touching(self, box: Box) -> list[int]:
        axes = zip(box, self._axes, strict=True)
        terms = (range(a.start // step * stride, -(-a.stop // step) * stride, stride) for a, (step, _, stride) in axes)
        return list(map(sum, itertools.product(*terms)))


@dataclass(frozen=True)
class Chunked(Tensor):
    """Values that come a whole chunk at a time."""

    grid: Grid

    @abstractmethod
    def values(self, index: int, box: Box) -> Array:
        """The chunk with this number and box, in the tensor's dtype."""

    @property
    def precision(self) -> DType:
        return self.dtype

    @property
    def tile(self) -> int:
        return self.grid.elements

    def fetch(self, box: Box, dtype: DType | None) -> Array:
        indices = self.grid.touching(box)
        if self.grid.box(indices[0]) == box:
            return convert_values(self.values(indices[0], box), dtype)
        out = np.empty(extent(box), self.dtype)
        for index in indices:
            chunk = self.grid.box(index)
            out[_intersect(box, chunk)] = self.values(index, chunk)[_intersect(chunk, box)]
        return convert_values(out, dtype)


def _intersect(box: Box, other: Box) -> Box:
    """What the boxes share, counted from the corner of the first."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start) for a, b in pairs)


@dataclass(frozen=True)
class Checked(Chunked):
    """The inner tensor, or the `complaint` as soon as a chunk that is read has another hash."""

    inner: Tensor
    hashes: bytes = field(repr=False)
    complaint: str

    def values(self, index: int, box: Box) -> Array:
        values = self.inner.fetch(box, self.dtype)
        if hash_content(values) != self.hashes[index * HASH_SIZE : (index + 1) * HASH_SIZE]:
            raise WeightsmithError(self.complaint)
        return values


def map_chunks(
    function: Callable[[str, int], Result], tensors: Mapping[str, Tensor], elements: int
) -> Iterator[tuple[str, Result]]:
    """`function(name, index)` for every chunk, in order and in parallel, with statistics just in time."""
    needs = {name: list_statistics(tensor) for name, tensor in tensors.items()}
    last_user = {statistic: name for name, statistics in needs.items() for statistic in statistics}

    def chunks() -> Iterator[tuple[str, int, bool]]:
        for name, tensor in tensors.items():
            for statistic in needs[name]:
                _ = statistic.value
            count = len(Grid(tensor.shape, elements))
            yield from ((name, index, index == count - 1) for index in range(count))

    def run(chunk: tuple[str, int, bool]) -> tuple[str, Result, bool]:
        name, index, is_last = chunk
        try:
            return name, function(name, index), is_last
        except NotFiniteError as error:
            raise WeightsmithError(f"{name}: {error}. Check the inputs.") from None

    steps = {name: step for step, name in enumerate(tensors)}
    with prefetch([tensor] for tensor in tensors.values()) as prefetcher:
        for name, result, is_last in map_in_order(run, chunks()):
            if is_last:
                prefetcher.finished(steps[name])
                for statistic in needs[name]:
                    if last_user[statistic] == name:
                        statistic.release()
            yield name, result


def hash_chunks(tensors: Mapping[str, Tensor], elements: int) -> dict[str, bytes]:
    """What `Checked` needs for each tensor."""

    def hashed(name: str, index: int) -> bytes:
        return hash_content(tensors[name].read(Grid(tensors[name].shape, elements).box(index)))

    hashes = {name: bytearray() for name in tensors}
    for name, digest in map_chunks(hashed, tensors, elements):
        hashes[name] += digest
    return {name: bytes(digests) for name, digests in hashes.items()}
