"""The leading directions of a matrix, as lazy factors. The matrix is streamed in slabs and never held whole."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT32, FLOAT64, Array, DType
from weightsmith.tensors.boxes import Box, along
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.products import multiply_streamed
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Computed, Tensor, choose_working_dtype

SLAB = 512  # rows read at a time, and the width of the strips of the Gram matrix that threads share out
TOLERANCE = 1e-8  # on the residual of the eigenvectors, as a share of the largest eigenvalue
SPARE = 8  # directions that Lanczos finds beyond those asked for, which keep the last ones accurate
LANCZOS_PAYS = 20  # from this many rows for each direction
STEEPEST = 100  # the first eigenvalue over the last that float32 can resolve as well as a float32 SVD does

_one_at_a_time = threading.RLock()  # a solve holds 8 * min(rows, columns) ** 2 bytes


class Singular(NamedTuple):
    """`left @ diag(values) @ right`: [rows, r], [r] in falling order, and [r, columns]."""

    left: Tensor
    values: Tensor
    right: Tensor


@dataclass(frozen=True, eq=False)
class TopSingular(Statistic[tuple[Array, ...]]):
    """The top eigenvectors of the shorter side's Gram matrix span the directions, and a float64 SVD sorts them out.

    Weights have nearly flat spectra, for which Lanczos in float32 is enough. The rest goes to LAPACK in float64.
    """

    matrix: Tensor
    rank: int

    is_slow = True

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        long_axis = int(self.matrix.shape[1] > self.matrix.shape[0])
        basis = _find_top_basis(self.matrix, self.rank, long_axis, evaluator)
        slabs = _read_slabs(self.matrix, long_axis, FLOAT64, evaluator)
        projected = np.concatenate([evaluator.kernels.matmul(slab, basis) for slab in slabs])
        long, values, turn = np.linalg.svd(projected, full_matrices=False)
        short, values, long = basis @ turn[: self.rank].T, values[: self.rank], long[:, : self.rank]
        signs = np.sign(short[np.abs(short).argmax(0), range(self.rank)])  # so that signs do not depend on the solver
        short, long = short * signs, long * signs
        return (short, values, long.T) if long_axis else (long, values, short.T)


@dataclass(frozen=True, eq=False)
class TopProjection(Statistic[tuple[Array, ...]]):
    """The projection onto the top directions of the shorter side. Unlike the triplets, it holds none of the longer."""

    matrix: Tensor
    rank: int

    is_slow = True

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        long_axis = int(self.matrix.shape[1] > self.matrix.shape[0])
        basis = _find_top_basis(self.matrix, self.rank, long_axis, evaluator, exactly=True)
        basis = basis.astype(choose_working_dtype(self.matrix.dtype))
        return (evaluator.kernels.matmul(basis, basis.T),)


def _find_top_basis(matrix: Tensor, rank: int, long_axis: int, evaluator: Evaluator, exactly: bool = False) -> Array:
    """Find orthonormal columns that span the shorter side's top directions, and unless `exactly` maybe a few more."""
    quick = not exactly and min(matrix.shape) >= LANCZOS_PAYS * (rank + SPARE) and matrix.precision != FLOAT64
    import_module("scipy.linalg")  # it brings a BLAS of its own, which can be limited only once it is loaded
    basis = None
    with _one_at_a_time, threadpool_limits(1, "blas"):
        if quick:
            basis = _solve_by_lanczos(_compute_gram(matrix, long_axis, FLOAT32, evaluator), rank)
        if basis is None:
            basis = _solve_by_lapack(_compute_gram(matrix, long_axis, FLOAT64, evaluator), rank)
    if basis is None:
        raise WeightsmithError(f"The SVD of a matrix of shape {list(matrix.shape)} did not converge.")
    return basis


def _solve_by_lanczos(gram: Array, rank: int) -> Array | None:
    from scipy.linalg.blas import ssymv, ssyrk
    from scipy.linalg.lapack import spotrf
    from scipy.sparse.linalg import ArpackError, LinearOperator, eigsh

    if not 1e-20 < (largest := gram.diagonal().max()) < 1e20:  # the squares have left float32's range
        return None
    gram /= largest
    product = LinearOperator(gram.shape, lambda vector: ssymv(1.0, gram, vector, lower=True), dtype=FLOAT32)
    start = np.random.default_rng(0).standard_normal(len(gram), FLOAT32)
    try:
        squares, vectors = eigsh(product, rank + SPARE, which="LA", v0=start, ncv=3 * (rank + SPARE), maxiter=30)
    except ArpackError:
        return None
    if not (squares.min() > 0 and squares.max() <= STEEPEST * (last := np.sort(squares)[-rank])):
        return None
    # Lanczos can miss a repeated eigenvalue. It missed none if `last - (gram without those found)` is definite.
    rest = ssyrk(1.0, vectors * np.sqrt(squares), -1.0, gram, lower=True, overwrite_c=True)
    np.fill_diagonal(rest, rest.diagonal() + last)
    _, indefinite = spotrf(rest, lower=True, clean=False, overwrite_a=True)
    return None if indefinite else np.linalg.qr(vectors.astype(FLOAT64))[0]


def _solve_by_lapack(gram: Array, rank: int) -> Array | None:
    from scipy.linalg import LinAlgError, eigh
    from scipy.linalg.blas import dsymm

    size, diagonal = len(gram), gram.diagonal().copy()
    for start in range(0, size, SLAB):  # the solver destroys the lower triangle, so the check needs the upper
        gram[:start, start : start + SLAB] = gram[start : start + SLAB, :start].T
    try:
        subset = size - rank, size - 1
        squares, vectors = eigh(gram, lower=True, overwrite_a=True, check_finite=False, subset_by_index=subset)
    except LinAlgError:
        return None
    np.fill_diagonal(gram, diagonal)
    if (
        squares.size != rank
        or not np.abs(dsymm(1.0, gram, vectors) - vectors * squares).max() <= TOLERANCE * squares[-1]
    ):
        return None
    return np.asarray(vectors)


def _compute_gram(matrix: Tensor, long_axis: int, dtype: DType, evaluator: Evaluator) -> Array:
    """Compute the lower triangle of the Gram matrix, in Fortran order."""
    size = matrix.shape[1 - long_axis]
    gram = np.zeros((size, size), dtype, order="F")
    for slab in _read_slabs(matrix, long_axis, dtype, evaluator):
        list(evaluator.map(partial(_add_strip, gram, slab), range(0, size, SLAB)))
    return gram


def _add_strip(gram: Array, slab: Array, start: int, evaluator: Evaluator) -> None:
    """Add one strip in two products, since NumPy does half the work for a block times itself."""
    stop = start + SLAB
    block = slab[:, start:stop]
    with np.errstate(over="ignore", invalid="ignore"):  # the caller checks the range
        gram.T[start:stop, start:stop] += evaluator.kernels.matmul(block.T, block)
        gram.T[start:stop, stop:] += evaluator.kernels.matmul(block.T, slab[:, stop:])


@dataclass(frozen=True, eq=False)
class LeadingQR(Statistic[tuple[Array, ...]]):
    """The first columns of Q and rows of R. Those columns of Q depend only on as many columns of the matrix."""

    matrix: Tensor
    rank: int

    is_slow = True

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        basis = np.linalg.qr(self.matrix.read((slice(None), slice(self.rank)), FLOAT64, evaluator))[0]
        slabs = enumerate(_read_slabs(self.matrix, 0, FLOAT64, evaluator))
        return basis, np.asarray(sum(basis[i * SLAB : (i + 1) * SLAB].T @ slab for i, slab in slabs))


def _read_slabs(matrix: Tensor, axis: int, dtype: DType, evaluator: Evaluator) -> Iterator[Array]:
    """Yield runs of slices along an axis, which becomes their first."""
    for start in range(0, matrix.shape[axis], SLAB):
        slab = matrix.read(along(matrix.bounds, axis, start, start + SLAB), dtype, evaluator)
        if not np.isfinite(slab).all():
            raise NotFiniteError(matrix.dtype)
        yield slab.T if axis else slab


@dataclass(frozen=True)
class Factor(Computed):
    factors: Statistic[tuple[Array, ...]]
    index: int

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        return self.factors.evaluate(evaluator)[self.index][box].astype(self.precision)


def compute_top_singular(matrix: Tensor, rank: int) -> Singular:
    """Find the largest singular triplets; fewer than `rank` if the matrix is smaller than that."""
    (rows, columns), rank = matrix.shape, min(rank, *matrix.shape)
    dtype, solved = choose_working_dtype(matrix.dtype), TopSingular(matrix, rank)
    shapes = (rows, rank), (rank,), (rank, columns)
    return Singular(*(Factor(dtype, shape, solved, index) for index, shape in enumerate(shapes)))


def truncate_rank(matrix: Tensor, rank: int) -> Tensor:
    """Return the best approximation of that rank, which may be too high for its factors to be held."""
    dtype, side = choose_working_dtype(matrix.dtype), min(matrix.shape)
    if not rank:
        return zeros(dtype, matrix.shape)
    projection = Factor(dtype, (side, side), TopProjection(matrix, rank), 0)
    return multiply_streamed(matrix, projection) if matrix.shape[1] == side else multiply_streamed(projection, matrix)


def compute_leading_qr(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    (rows, columns), rank = matrix.shape, min(rank, *matrix.shape)
    dtype, solved = choose_working_dtype(matrix.dtype), LeadingQR(matrix, rank)
    return Factor(dtype, (rows, rank), solved, 0), Factor(dtype, (rank, columns), solved, 1)
