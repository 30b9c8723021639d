"""A tensor that lies in a file."""

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.kernels.dtypes import Array, DType
from weightsmith.storage.source import Source, memory_file
from weightsmith.tensors.boxes import Box, Shape, along, c_strides, extent, whole
from weightsmith.tensors.tensor import TILE, Tensor, convert_values

LARGEST_VIEW = 8 << 20  # bytes; mapped pages count as resident
STRIDED_TILE = 4 * TILE  # each tile of a transposed tensor sweeps all of it, so take few and large ones


@dataclass(frozen=True)
class Stored(Tensor):
    """Equal nodes are the same bytes, which is how shared storage shows."""

    source: Source
    offset: int  # bytes
    strides: Shape | None = None  # elements; None for C order

    inputs = ()
    computed = False

    @property
    def tile(self) -> int:
        return TILE if self.strides is None else STRIDED_TILE

    def fetch(self, box: Box, dtype: DType | None) -> Array:
        shape, strides = extent(box), self.strides or c_strides(self.shape)
        start = self.offset + self.dtype.itemsize * sum(a.start * s for a, s in zip(box, strides, strict=True))
        if is_contiguous(shape, strides):
            data = self.source.read(start, math.prod(shape) * self.dtype.itemsize)
            return convert_values(data.view(self.dtype).reshape(shape), dtype)
        out = np.empty(shape, f"V{self.dtype.itemsize}")
        self._gather(out, start, strides)
        return convert_values(out.view(self.dtype), dtype)

    def _gather(self, out: Array, start: int, strides: Shape) -> None:
        width = self.dtype.itemsize
        size = span(out.shape, strides) * width
        if size <= LARGEST_VIEW:
            data = self.source.view(start, size)
            out[...] = np.ndarray(out.shape, out.dtype, data.data, 0, [stride * width for stride in strides])
            return
        axis = max(range(out.ndim), key=lambda axis: strides[axis] * (out.shape[axis] > 1))
        half = out.shape[axis] // 2
        for first, last in ((0, half), (half, out.shape[axis])):
            part = out[along(whole(out.shape), axis, first, last)]
            self._gather(part, start + first * strides[axis] * width, strides)


def make_strided(dtype: DType, shape: Shape, source: Source, offset: int, strides: Shape) -> Stored:
    return Stored(dtype, shape, source, offset, None if is_contiguous(shape, strides) else strides)


def constant(values: Array) -> Stored:
    """A small array, held in memory."""
    return Stored(values.dtype, values.shape, memory_file("a constant", values.tobytes()), 0)


def zeros(dtype: DType, shape: Shape) -> Stored:
    return make_strided(dtype, shape, memory_file("zeros", bytes(dtype.itemsize)), 0, (0,) * len(shape))


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, c_strides(shape), strict=True))


def span(shape: Shape, strides: Shape) -> int:
    """How many elements lie between a view's first and last, both included."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
