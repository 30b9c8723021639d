"""The best factors of a given rank for a change, and the share of it that they capture."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsmith.errors import pluralise
from weightsmith.history import Note
from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.formulas import BlockSum, map_blocks, sum_blocks
from weightsmith.tensors.graph import Statistic, list_statistics
from weightsmith.tensors.products import multiply_elements
from weightsmith.tensors.spectra import Factor, Singular, compute_top_singular
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import concatenate, narrow, reshape

LOW_SHARE = 0.5

Pair = tuple[Tensor, Tensor]  # [outputs, rank] and [rank, inputs]


@dataclass(frozen=True, eq=False)
class Energies(Statistic[tuple[float, float]]):
    """The squared norms of the factors' product and of the whole change."""

    singular_values: Tensor
    whole: BlockSum

    def compute(self, evaluator: Evaluator) -> tuple[float, float]:
        return _sum_squares(self.singular_values.read((), FLOAT64, evaluator)), float(self.whole.evaluate(evaluator))

    def release(self) -> None:
        """Keep the value for the summary, which would otherwise have to repeat the SVD."""


class Factors(NamedTuple):
    up: Tensor  # [rows, rank]
    down: Tensor  # [rank, columns]
    energies: Energies


def factorise(change: Tensor, rank: int) -> Factors:
    """Split a change into two factors that share its singular values, with zeros where the rank is too large."""
    return _share_values(compute_top_singular(change, rank), sum_blocks(_sum_squares, change), rank)


def refactorise(up: Tensor, down: Tensor, rank: int) -> Factors:
    """Do as `factorise` does for `up @ down`, without forming the product."""
    (rows, inner), columns = up.shape, down.shape[1]
    count, solved = min(rows, inner, columns), SingularOfProduct(up, down)
    dtype, shapes = choose_working_dtype(up.dtype, down.dtype), ((rows, count), (count,), (count, columns))
    left, values, right = (Factor(dtype, shape, solved, index) for index, shape in enumerate(shapes))
    kept = min(rank, count)
    top = Singular(narrow(left, 1, 0, kept), narrow(values, 0, 0, kept), narrow(right, 0, 0, kept))
    return _share_values(top, sum_blocks(_sum_squares, values), rank)


@dataclass(frozen=True, eq=False)
class SingularOfProduct(Statistic[tuple[Array, ...]]):
    """The SVD of `up @ down`, from that of the product of their triangular QR factors."""

    up: Tensor
    down: Tensor

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        factors = self.up.read((), FLOAT64, evaluator), self.down.read((), FLOAT64, evaluator).T
        if not all(np.isfinite(factor).all() for factor in factors):
            raise NotFiniteError(self.up.dtype)
        (outputs, upper), (inputs, lower) = map(np.linalg.qr, factors)
        left, values, right = np.linalg.svd(upper @ lower.T, full_matrices=False)
        return outputs @ left, values, right @ inputs.T


def _share_values(singular: Singular, whole: BlockSum, rank: int) -> Factors:
    left, values, right = singular
    energies = Energies(values, whole)
    roots = map_blocks(_take_roots, values, energies)
    up = multiply_elements(left, reshape(roots, (1, roots.size)))
    down = multiply_elements(right, reshape(roots, (roots.size, 1)))
    return Factors(*pad_to_rank(up, down, rank), energies)


def pad_to_rank(up: Tensor, down: Tensor, rank: int) -> Pair:
    spare = rank - down.shape[0]
    return (
        concatenate([up, zeros(up.dtype, (up.shape[0], spare))], 1),
        concatenate([down, zeros(down.dtype, (spare, down.shape[1]))]),
    )


def join_experts(pairs: Sequence[Pair]) -> Pair:
    """Join the experts' factors as PEFT stores them: B is [outputs, rank * experts], A [experts * rank, inputs]."""
    if len(pairs) == 1:
        return pairs[0]
    ups = concatenate([reshape(up, (*up.shape, 1)) for up, _ in pairs], 2)
    downs = concatenate([down for _, down in pairs])
    return reshape(ups, (ups.shape[0], downs.shape[0])), downs


def _sum_squares(values: Array) -> float:
    return float(np.square(values, dtype=FLOAT64).sum())


def _take_roots(values: Array, _energies: object) -> Array:
    """Take square roots. The unused argument gets the energies measured before the SVD is released."""
    return np.sqrt(values)


@dataclass(frozen=True, eq=False)
class Captured(Statistic[tuple[Note, ...]]):
    rank: int
    matrices: tuple[tuple[str, Energies], ...]

    def compute(self, evaluator: Evaluator) -> tuple[Note, ...]:
        measured = []
        for name, energies in self.matrices:
            measured.append((name, *energies.evaluate(evaluator)))
            for statistic in list_statistics(energies):
                statistic.release()
        share = min(1, sum(kept for _, kept, _ in measured) / (sum(whole for _, _, whole in measured) or 1))
        least, name = min((min(1, kept / whole) if whole else 1, name) for name, kept, whole in measured)
        text = (
            f"rank {self.rank} captures {share:.1%} of the squared change in {pluralise(len(measured), 'weight')}; "
            f"the least is {least:.1%}, in {name}"
        )
        return (Note(text, (), warning=share < LOW_SHARE, headline=True),)
