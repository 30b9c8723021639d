"""A tensor that lies in a file."""

import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array, DType
from weightsmith.storage.prefetch import ByteRange
from weightsmith.storage.remote import RemoteFile
from weightsmith.storage.source import Source, memory_file
from weightsmith.tensors.boxes import Box, Shape, c_strides, extent, find_offset, halve_box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import STRIDED_TILE, TILE, Tensor

LARGEST_VIEW = 8 << 20  # bytes; mapped pages count as resident


@dataclass(frozen=True)
class Stored(Tensor):
    """Two of these compare equal when they are the same bytes, as tied weights in a torch file are."""

    source: Source
    offset: int  # bytes
    strides: Shape | None = None  # elements; None for C order

    inputs = ()
    computed = False
    is_stored = True

    @property
    def key(self) -> Hashable:
        return self

    @property
    def tile(self) -> int:
        return TILE if self.strides is None else STRIDED_TILE

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, RemoteFile)

    def locate_bytes(self, box: Box, once: bool) -> Iterator[ByteRange]:
        if isinstance(self.source, RemoteFile):
            shape, start, strides = self._locate(box)
            yield ByteRange(self.source, start, start + count_span(shape, strides) * self.dtype.itemsize, once)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        shape, start, strides = self._locate(box)
        if is_contiguous(shape, strides):
            data = self._read_bytes(start, math.prod(shape) * self.dtype.itemsize, evaluator, consume=True)
            return evaluator.convert(data.view(self.dtype).reshape(shape), dtype)
        out = allocate(shape, f"V{self.dtype.itemsize}")
        self._gather(out, box, evaluator)
        return evaluator.convert(out.view(self.dtype), dtype)

    def _locate(self, box: Box) -> tuple[Shape, int, Shape]:
        """Return the box's shape, its first byte in the file, and its strides."""
        strides = self.strides or c_strides(self.shape)
        return extent(box), self.offset + self.dtype.itemsize * find_offset(box, strides), strides

    def _read_bytes(self, start: int, size: int, evaluator: Evaluator, consume: bool) -> Array:
        data = evaluator.prefetcher.supply(self.source, start, size, consume) if evaluator.prefetcher else None
        if data is not None:
            return data
        return evaluator.read(self.source, start, size) if consume else self.source.view(start, size)

    def _gather(self, out: Array, box: Box, evaluator: Evaluator) -> None:
        (shape, start, strides), width = self._locate(box), self.dtype.itemsize
        if (size := count_span(shape, strides) * width) <= LARGEST_VIEW:
            data = self._read_bytes(start, size, evaluator, consume=False)
            out[...] = np.ndarray(shape, out.dtype, data.data, 0, [stride * width for stride in strides])
            return
        axis = max((axis for axis in range(out.ndim) if shape[axis] > 1), key=strides.__getitem__, default=0)
        for part, half in zip(np.split(out, [shape[axis] // 2], axis), halve_box(box, axis), strict=True):
            self._gather(part, half, evaluator)


def make_strided(dtype: DType, shape: Shape, source: Source, offset: int, strides: Shape) -> Stored:
    return Stored(dtype, shape, source, offset, None if is_contiguous(shape, strides) else strides)


def constant(values: Array) -> Stored:
    """Wrap a small array as a tensor that is held in memory."""
    return Stored(values.dtype, values.shape, memory_file("a constant", values.tobytes()), 0)


def zeros(dtype: DType, shape: Shape) -> Stored:
    return make_strided(dtype, shape, memory_file("zeros", bytes(dtype.itemsize)), 0, (0,) * len(shape))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, c_strides(shape), strict=True))


def count_span(shape: Shape, strides: Shape) -> int:
    """Count the elements from a view's first to its last, both included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
