"""Products of tensors: low-rank, streamed, elementwise and Kronecker."""

import math
from dataclasses import dataclass

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array
from weightsmith.tensors.boxes import Box, Grid, extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Reduction
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import TILE, Computed, Tensor, choose_working_dtype
from weightsmith.tensors.views import permute


@dataclass(frozen=True)
class LowRank(Computed):
    """`left @ right` over the last two axes. The factors are in memory only while their product is being read."""

    left: Loaded
    right: Loaded

    @property
    def tile(self) -> int:
        """BLAS repacks the right factor for every tile, which has to be large enough to repay that."""
        return min(max(TILE, 4 * math.prod(self.right.tensor.shape[-2:])), 4 * TILE)

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        *batch, rows, columns = box
        left, right = self.left.evaluate(evaluator), self.right.evaluate(evaluator)
        return evaluator.kernels.matmul(left[(*batch, rows)], right[(*batch, slice(None), columns)])


@dataclass(frozen=True)
class StreamedProduct(Computed):
    """`left @ right`, for matrices too large to hold. Each tile reads its rows of one and columns of the other."""

    left: Tensor
    right: Tensor

    rereads = True

    @property
    def tile(self) -> int:
        return 2 * TILE

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        (rows, columns), (height, width), depth = box, extent(box), self.right.shape[0]
        row_step, depth_step = max(1, self.tile // depth), max(1, self.tile // width)
        out = allocate((height, width), self.precision)
        out.fill(0)
        for top in range(0, height, row_step):
            some_rows = slice(rows.start + top, min(rows.start + top + row_step, rows.stop))
            left = self.left.fetch_as((some_rows, slice(0, depth)), self.precision, evaluator)
            for start in range(0, depth, depth_step):
                slab = slice(start, min(start + depth_step, depth))
                right = self.right.fetch_as((slab, columns), self.precision, evaluator)
                out[top : top + row_step] += evaluator.kernels.matmul(left[:, slab], right)
        return out


@dataclass(frozen=True)
class Times(Computed):
    """Elementwise. `factor` is repeated along its axes of length one."""

    inner: Tensor
    factor: Tensor

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        part = tuple(slice(0, 1) if size == 1 else axis for size, axis in zip(self.factor.shape, box, strict=True))
        return np.asarray(_widen(self.inner, box, evaluator) * _widen(self.factor, part, evaluator), self.precision)


@dataclass(frozen=True)
class Kronecker(Computed):
    outer: Loaded
    inner: Loaded

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        places = [
            np.divmod(np.arange(axis.start, axis.stop), size)
            for axis, size in zip(box, self.inner.tensor.shape, strict=True)
        ]
        blocks, within = zip(*places, strict=True)
        outer, inner = self.outer.evaluate(evaluator), self.inner.evaluate(evaluator)
        return np.asarray(outer[np.ix_(*blocks)] * inner[np.ix_(*within)])


@dataclass(frozen=True, eq=False)
class NormRatios(Reduction[Array]):
    """What to multiply a tensor by, so that its norms over the axes where `norms` has length one become `norms`."""

    tensor: Tensor
    norms: Tensor

    @property
    def grid(self) -> Grid:
        return Grid(self.tensor.shape, self.tensor.tile)

    def start(self) -> Array:
        return np.zeros(self.norms.shape)

    def add(self, total: Array, box: Box, part: tuple[Box, Array]) -> None:
        total[part[0]] += part[1]

    def finish(self, total: Array, evaluator: Evaluator) -> Array:
        with np.errstate(divide="ignore", invalid="ignore"):  # the kernels report what is not finite, by name
            return np.asarray(self.norms.read(dtype=total.dtype, evaluator=evaluator) / np.sqrt(total))

    def measure(self, box: Box, evaluator: Evaluator) -> tuple[Box, Array]:
        values = _widen(self.tensor, box, evaluator)
        summed = tuple(axis for axis, size in enumerate(self.norms.shape) if size == 1)
        place = tuple(slice(0, 1) if axis in summed else bounds for axis, bounds in enumerate(box))
        axes = list(range(values.ndim))
        squares = np.einsum(values, axes, values, axes, [axis for axis in axes if axis not in summed])
        return place, np.expand_dims(squares, summed)


def _widen(tensor: Tensor, box: Box, evaluator: Evaluator) -> Array:
    return tensor.fetch_as(box, choose_working_dtype(tensor.precision), evaluator)


def multiply_factors(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two small matrices. Any axes before the last two are a batch."""
    assert left.shape[:-2] == right.shape[:-2] and left.shape[-1] == right.shape[-2]
    dtype, shape = choose_working_dtype(left.precision, right.precision), (*left.shape[:-1], right.shape[-1])
    return LowRank(dtype, shape, Loaded(left), Loaded(right)) if left.shape[-1] else zeros(dtype, shape)


def multiply_streamed(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices of any size."""
    (rows, depth), (other_depth, columns) = left.shape, right.shape
    assert depth == other_depth
    dtype = choose_working_dtype(left.precision, right.precision)
    return StreamedProduct(dtype, (rows, columns), left, right) if depth else zeros(dtype, (rows, columns))


def swap_last_axes(tensor: Tensor) -> Tensor:
    """Exchange the last two axes. A low-rank product exchanges its factors, which costs nothing."""
    if isinstance(tensor, LowRank):
        return multiply_factors(swap_last_axes(tensor.right.tensor), swap_last_axes(tensor.left.tensor))
    *batch, rows, columns = range(len(tensor.shape))
    return permute(tensor, (*batch, columns, rows))


def multiply_elements(tensor: Tensor, factor: Tensor) -> Tensor:
    assert all(size in (1, full) for size, full in zip(factor.shape, tensor.shape, strict=True))
    return Times(choose_working_dtype(tensor.precision, factor.precision), tensor.shape, tensor, factor)


def kronecker(outer: Tensor, inner: Tensor) -> Tensor:
    shape = tuple(a * b for a, b in zip(outer.shape, inner.shape, strict=True))
    return Kronecker(choose_working_dtype(outer.precision, inner.precision), shape, Loaded(outer), Loaded(inner))
