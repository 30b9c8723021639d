"""The best factors of a given rank for a change, and the share of it that they capture."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsmith.errors import pluralise
from weightsmith.history import Note
from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.formulas import BlockSum, map_blocks, sum_blocks
from weightsmith.tensors.graph import Statistic, list_statistics
from weightsmith.tensors.products import multiply_elements
from weightsmith.tensors.spectra import compute_top_singular
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, reshape

LOW_SHARE = 0.5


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
    left, values, right = compute_top_singular(change, rank)
    energies = Energies(values, sum_blocks(_sum_squares, change))
    roots, spare = map_blocks(_take_roots, values, energies), rank - values.size
    up = concatenate(
        [multiply_elements(left, reshape(roots, (1, roots.size))), zeros(left.dtype, (left.shape[0], spare))], 1
    )
    down = concatenate(
        [multiply_elements(right, reshape(roots, (roots.size, 1))), zeros(left.dtype, (spare, right.shape[1]))]
    )
    return Factors(up, down, energies)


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
        return (Note(text, (), warning=share < LOW_SHARE),)
