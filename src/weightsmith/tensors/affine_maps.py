"""Affine maps from one space of rows to another, fitted to matrices that are streamed and never held whole."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.tensor import Computed, Tensor, choose_working_dtype

SLAB = 512  # rows read at a time, and the width of the strips of a product that threads share out
RIDGE = 1e-6  # of the mean variance: enough to solve for directions in which no row varies


class _Rows(NamedTuple):
    tensor: Tensor
    mean: Array


@dataclass(frozen=True, eq=False)
class AffineMap(Statistic[tuple[Array, ...]]):
    """The source's mean row, the matrix that `solve` fits between the centred rows, and the target's mean row.

    With no source, the map starts from the origin of the target's own space.
    """

    solve: Callable[[_Rows, _Rows, Evaluator], Array]
    source: Tensor | None
    target: Tensor

    is_slow = True

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        target = _measure_mean(self.target, evaluator)
        source = _measure_mean(self.source, evaluator) if self.source else target._replace(mean=0 * target.mean)
        import_module("scipy.linalg")  # it brings a BLAS of its own, which can be limited only once it is loaded
        with threadpool_limits(1, "blas"):
            parts = source.mean, self.solve(source, target, evaluator), target.mean
        return tuple(np.ascontiguousarray(part, choose_working_dtype(self.target.precision)) for part in parts)


@dataclass(frozen=True)
class MappedRows(Computed):
    rows: Tensor
    map: AffineMap

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        origin, matrix, offset = self.map.evaluate(evaluator)
        rows = self.rows.fetch_as((box[0], self.rows.bounds[1]), matrix.dtype, evaluator)
        mapped = evaluator.kernels.matmul(rows - origin, matrix[:, box[1]])
        mapped += offset[box[1]]
        return np.asarray(mapped, self.precision)


def map_by_least_squares(rows: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Apply to `rows` the affine map that takes the source's rows closest to the target's."""
    return _apply(AffineMap(_solve_least_squares, source, target), rows)


def map_by_rotation(rows: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Likewise, with a map that only rotates the leading principal components and gives them the target's spread."""
    return _apply(AffineMap(_solve_procrustes, source, target), rows)


def map_to_distribution(noise: Tensor, target: Tensor) -> Tensor:
    """Give rows of standard normal values the mean and the covariance of the target's rows."""
    return _apply(AffineMap(_solve_covariance_root, None, target), noise)


def _apply(affine: AffineMap, rows: Tensor) -> Tensor:
    return MappedRows(affine.target.dtype, (rows.shape[0], affine.target.shape[1]), rows, affine)


def _solve_least_squares(source: _Rows, target: _Rows, evaluator: Evaluator) -> Array:
    from scipy.linalg import cho_factor, cho_solve

    # Transposed, both are in Fortran's order, which LAPACK overwrites without a copy.
    covariance, crossed = (_compute_covariance(side, source, evaluator).T for side in (source, target))
    np.fill_diagonal(covariance, covariance.diagonal() + (RIDGE * covariance.diagonal().mean() or 1))
    factor = cho_factor(covariance, overwrite_a=True, check_finite=False)
    return np.asarray(cho_solve(factor, crossed, overwrite_b=True, check_finite=False))


def _solve_procrustes(source: _Rows, target: _Rows, evaluator: Evaluator) -> Array:
    count = min(source.mean.size, target.mean.size)
    (old_variances, old), (new_variances, new) = (_find_components(s, count, evaluator) for s in (source, target))
    left, _, right = np.linalg.svd(old.T @ _compute_covariance(source, target, evaluator) @ new)
    return np.asarray(old @ left @ right @ new.T * np.sqrt(new_variances.sum() / (old_variances.sum() or 1)))


def _solve_covariance_root(_: _Rows, target: _Rows, evaluator: Evaluator) -> Array:
    """Take the symmetric root, which a singular covariance has too."""
    variances, components = _find_components(target, target.mean.size, evaluator)
    return np.asarray(components * np.sqrt(variances) @ components.T)


def _find_components(rows: _Rows, count: int, evaluator: Evaluator) -> tuple[Array, Array]:
    variances, components = np.linalg.eigh(_compute_covariance(rows, rows, evaluator))
    return variances[-count:].clip(0), components[:, -count:]


def _measure_mean(tensor: Tensor, evaluator: Evaluator) -> _Rows:
    mean = np.asarray(sum(slab.sum(0) for slab in _read_slabs(tensor, evaluator))) / tensor.shape[0]
    if not np.isfinite(mean).all():
        raise NotFiniteError(tensor.dtype)
    return _Rows(tensor, mean)


def _compute_covariance(left: _Rows, right: _Rows, evaluator: Evaluator) -> Array:
    """Compute the covariance of each column of one matrix with each column of the other."""
    total = np.zeros((left.mean.size, right.mean.size))
    others = _read_slabs(right.tensor, evaluator)
    for slab in _read_slabs(left.tensor, evaluator):
        first = slab - left.mean
        second = first if right is left else next(others) - right.mean
        list(evaluator.map(partial(_add_strip, total, first, second), range(0, len(total), SLAB)))
    total /= left.tensor.shape[0]
    return total


def _add_strip(total: Array, first: Array, second: Array, start: int, evaluator: Evaluator) -> None:
    total[start : start + SLAB] += evaluator.kernels.matmul(first[:, start : start + SLAB].T, second)


def _read_slabs(tensor: Tensor, evaluator: Evaluator) -> Iterator[Array]:
    """Widen the rows only once they are picked, since reading shuffled rows passes over many others."""
    for start in range(0, tensor.shape[0], SLAB):
        yield evaluator.convert(tensor.read((slice(start, start + SLAB),), tensor.precision, evaluator), FLOAT64)
