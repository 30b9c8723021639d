"""A tensor that lies in a file."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from weightsmith.kernels.dtypes import Array, DType
from weightsmith.storage.prefetch import ByteRange
from weightsmith.storage.remote import RemoteFile
from weightsmith.storage.source import Source, memory_file
from weightsmith.tensors.boxes import Box, Shape, c_strides, extent, find_offset, halve_box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import TILE, Tensor

LARGEST_VIEW = 8 << 20  # bytes; mapped pages count as resident
STRIDED_TILE = 4 * TILE  # each tile of a transposed tensor sweeps all of it, so take few and large ones


@dataclass(frozen=True)
class Stored(Tensor):
    """Two of these compare equal when they are the same bytes, as tied weights in a torch file are."""

    source: Source
    offset: int  # bytes
    strides: Shape | None = None  # elements; None for C order

    inputs = ()
    computed = False

    @property
    def tile(self) -> int:
        return TILE if self.strides is None else STRIDED_TILE

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, RemoteFile)

    def locate_bytes(self, box: Box, once: bool) -> Iterator[ByteRange]:
        if isinstance(self.source, RemoteFile):
            start, size = self._find_span(box)
            yield ByteRange(self.source, start, start + size, once)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        if is_contiguous(extent(box), self._strides):
            values = self._read_span(box, evaluator, consume=True)
        else:
            values = np.empty(extent(box), f"V{self.dtype.itemsize}")
            self._gather(values, box, evaluator)
        return evaluator.convert(values.view(self.dtype).reshape(extent(box)), dtype)

    @property
    def _strides(self) -> Shape:
        return self.strides or c_strides(self.shape)

    def _find_span(self, box: Box) -> tuple[int, int]:
        """Return the offset and the size of the bytes from the box's first element to its last."""
        width, strides = self.dtype.itemsize, self._strides
        return self.offset + width * find_offset(box, strides), width * count_span(extent(box), strides)

    def _read_span(self, box: Box, evaluator: Evaluator, consume: bool) -> Array:
        start, size = self._find_span(box)
        data = evaluator.prefetcher.supply(self.source, start, size, consume) if evaluator.prefetcher else None
        if data is not None:
            return data
        return self.source.read(start, size) if consume else self.source.view(start, size)

    def _gather(self, out: Array, box: Box, evaluator: Evaluator) -> None:
        strides = [stride * self.dtype.itemsize for stride in self._strides]
        if self._find_span(box)[1] <= LARGEST_VIEW:
            out[...] = np.ndarray(out.shape, out.dtype, self._read_span(box, evaluator, consume=False).data, 0, strides)
            return
        axis = max((axis for axis in range(out.ndim) if out.shape[axis] > 1), key=strides.__getitem__, default=0)
        for part, half in zip(np.split(out, [out.shape[axis] // 2], axis), halve_box(box, axis), strict=True):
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
