"""Rows as weighted sums of a few rows of a dictionary. The dictionary is streamed, and only the weights are kept."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import FLOAT32, FLOAT64, Array, DType
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.tensor import TILE, Computed, Tensor
from weightsmith.tensors.views import take

LARGEST_BATCH = 1024  # rows that share each sweep over the dictionary
LARGEST_BASES = 8 * TILE  # elements, in the orthonormal bases of one batch
NEGLIGIBLE = 1e-3  # of a norm; fitting less than this would only blow up the weights

Codes = Statistic[Any]  # a SciPy sparse array, with a row of weights for each row that is coded


@dataclass(frozen=True, eq=False)
class SparseCodes(Statistic[Any]):
    """`encode` picks `count` rows of the dictionary for each row of a batch, and weighs them."""

    encode: Callable[[Array, Tensor, int, Evaluator], tuple[Array, Array]]
    rows: Tensor
    dictionary: Tensor
    count: int

    is_slow = True

    def compute(self, evaluator: Evaluator) -> Any:
        from scipy.sparse import csr_array

        (length, width), count = self.rows.shape, min(self.count, *self.dictionary.shape)
        batch = max(1, min(LARGEST_BATCH, LARGEST_BASES // (count * width)))

        def encode(start: int, worker: Evaluator) -> tuple[Array, Array]:
            return self.encode(_read(self.rows, start, batch, worker), self.dictionary, count, worker)

        picks, weights = map(np.concatenate, zip(*evaluator.map(encode, range(0, length, batch)), strict=True))
        starts = np.arange(length + 1) * count
        return csr_array((weights.reshape(-1), picks.reshape(-1), starts), (length, self.dictionary.shape[0]))


@dataclass(frozen=True, eq=False)
class EqualWeights(Statistic[Any]):
    """Codes that average some rows of a dictionary of this `length`."""

    picks: tuple[tuple[int, ...], ...] = field(repr=False)
    length: int

    def compute(self, evaluator: Evaluator) -> Any:
        from scipy.sparse import csr_array

        counts = np.array([len(picks) for picks in self.picks])
        weights, starts = np.repeat(1 / counts, counts), np.append(0, counts.cumsum())
        return csr_array((weights, np.concatenate(self.picks), starts), (len(counts), self.length))


@dataclass(frozen=True)
class DecodedRows(Computed):
    """`codes @ dictionary`, for which only the rows that have a weight are read.

    What a row's weights lack of 1 goes to the mean row. A head's rows can share a large offset, as GPT-2's do, and a
    row with only a part of it would win or lose against all the others.
    """

    codes: Codes
    dictionary: Tensor
    mean: Statistic[Array]

    rereads = True

    def locate_inputs(self, box: Box) -> Iterator[tuple[Any, Box]]:
        return ((node, node.bounds) for node in self.inputs)

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        codes, mean = self.codes.evaluate(evaluator)[box[0]], self.mean.evaluate(evaluator)[0, box[1]]
        total = np.outer(1 - codes.sum(1), mean).astype(self.precision)
        used, codes = np.unique(codes.indices), codes.astype(self.precision)
        for start in range(0, used.size, step := max(1, TILE // self.shape[1])):
            picks = used[start : start + step]
            total += codes[:, picks] @ _gather(self.dictionary, picks, total.dtype, evaluator)[:, box[1]]
        return total


def pursue_orthogonally(rows: Array, dictionary: Tensor, count: int, evaluator: Evaluator) -> tuple[Array, Array]:
    """Run orthogonal matching pursuit, with a QR factorisation of each row's picks that grows by one at each step.

    A row that is fitted, or whose next pick adds no direction, gives its further picks no weight.
    """
    residuals, norms = rows.copy(), np.linalg.norm(rows, axis=1)
    picks, coordinates = np.zeros((len(rows), count), np.int64), np.zeros((len(rows), count, 1))
    bases, triangles = np.zeros((len(rows), count, rows.shape[1]), FLOAT32), np.zeros((len(rows), count, count))
    for step in range(count):
        picks[:, step] = _find_most_correlated(residuals, dictionary, evaluator)
        picked = direction = _gather(dictionary, picks[:, step], FLOAT32, evaluator)
        for _ in range(2):  # one round of Gram-Schmidt leaves too much in float32
            overlaps = np.einsum("bkd,bd->bk", bases[:, :step], direction)
            direction = direction - np.einsum("bkd,bk->bd", bases[:, :step], overlaps)
            triangles[:, :step, step] += overlaps
        length = np.linalg.norm(direction, axis=1)
        is_used = length > NEGLIGIBLE * np.linalg.norm(picked, axis=1)
        is_used &= np.linalg.norm(residuals, axis=1) > NEGLIGIBLE * norms
        triangles[:, step, step] = length = np.where(is_used, length, 1)
        bases[:, step] = direction * (is_used / length)[:, None]
        coordinates[:, step, 0] = explained = np.einsum("bd,bd->b", bases[:, step], residuals)
        residuals -= explained[:, None] * bases[:, step]
    return picks, np.linalg.solve(triangles, coordinates)[..., 0]


def weigh_neighbours(rows: Array, dictionary: Tensor, count: int, evaluator: Evaluator) -> tuple[Array, Array]:
    """Pick the nearest rows, with weights that are inverse to their distances and add up to one."""
    picks: Array = np.empty((len(rows), 0), np.int64)
    squares: Array = np.empty((len(rows), 0), FLOAT32)
    for start, tile in _sweep(dictionary, evaluator):
        # A row's own norm is added at the end, since it does not change the order.
        squares = np.hstack([squares, np.einsum("nd,nd->n", tile, tile) - 2 * evaluator.kernels.matmul(rows, tile.T)])
        picks = np.hstack([picks, np.broadcast_to(np.arange(start, start + len(tile)), (len(rows), len(tile)))])
        nearest = np.argpartition(squares, min(count, squares.shape[1]) - 1, axis=1)[:, :count]
        picks, squares = (np.take_along_axis(values, nearest, 1) for values in (picks, squares))
    squares = squares + np.einsum("bd,bd->b", rows, rows, dtype=FLOAT64)[:, None]
    weights = 1 / np.sqrt(squares.clip(np.finfo(FLOAT32).tiny))
    return picks, weights / weights.sum(1, keepdims=True)


def _find_most_correlated(rows: Array, dictionary: Tensor, evaluator: Evaluator) -> Array:
    picks, largest = np.zeros(len(rows), np.int64), np.zeros(len(rows), FLOAT32)
    for start, tile in _sweep(dictionary, evaluator):
        products = evaluator.kernels.matmul(rows, tile.T)
        best = np.abs(products, out=products).argmax(1)
        found = products[np.arange(len(rows)), best]
        picks, largest = np.where(found > largest, start + best, picks), np.maximum(found, largest)
    return picks


def _sweep(dictionary: Tensor, evaluator: Evaluator) -> Iterator[tuple[int, Array]]:
    step = max(1, TILE // max(dictionary.shape[1], LARGEST_BATCH))
    return ((start, _read(dictionary, start, step, evaluator)) for start in range(0, dictionary.shape[0], step))


def _gather(matrix: Tensor, picks: Array, dtype: DType, evaluator: Evaluator) -> Array:
    """Widen the rows only once they are picked, since reading them passes over many others."""
    return evaluator.convert(take(matrix, picks).read((), matrix.precision, evaluator), dtype)


def _read(matrix: Tensor, start: int, count: int, evaluator: Evaluator) -> Array:
    rows = matrix.read((slice(start, start + count),), FLOAT32, evaluator)
    if not np.isfinite(rows).all():
        raise NotFiniteError(matrix.dtype)
    return rows
