"""Weighted sums whose weights depend on the lengths of the terms and the angles between them."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import FLOAT64, Array, DType
from weightsmith.tensors.boxes import Box, Grid, along, extent, whole
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.formulas import choose_block_size
from weightsmith.tensors.graph import Node, Reduction
from weightsmith.tensors.sums import Change, WeightedSum
from weightsmith.tensors.tensor import TILE, Arithmetic, Computed, Tensor
from weightsmith.tensors.views import Slice

# From Gram matrices [n, n, ...] and further arguments to weights [n, ...].
WeightRule = Callable[..., Array]


@dataclass(frozen=True, eq=False)
class MixtureWeights(Reduction[Array]):
    """The rule's weights for whole tensors, or for each line along `axis`, which stays with length one."""

    terms: tuple[Tensor, ...]
    axis: int | None
    rule: WeightRule
    arguments: tuple[Any, ...]

    @property
    def grid(self) -> Grid:
        return Grid(self.terms[0].shape, choose_block_size(len(self.terms)))

    def _locate(self, box: Box) -> Box:
        return whole((len(self.terms),) * 2) + (() if self.axis is None else along(box, self.axis, 0, 1))

    def start(self) -> Array:
        return np.zeros(extent(self._locate(self.terms[0].bounds)))

    def add(self, total: Array, box: Box, part: Array) -> None:
        total[self._locate(box)] += part

    def finish(self, total: Array, evaluator: Evaluator) -> Array:
        # Terms with NaN or Inf have no angle. Taken as parallel, they are averaged, which keeps a shared mask of -inf.
        return self.rule(np.where(np.isfinite(total).all((0, 1)), total, 1), *self.arguments)

    def measure(self, box: Box, evaluator: Evaluator) -> Array:
        """Compute the block's Gram matrix."""
        from weightsmith.kernels.floats import flatten
        from weightsmith.kernels.merge_methods import compute_dots

        if self.axis is not None:
            lines = np.array(
                [np.moveaxis(term.fetch_as(box, FLOAT64, evaluator), self.axis, -1) for term in self.terms]
            )
            return np.expand_dims(np.einsum("i...k,j...k->ij...", lines, lines), self.axis + 2)
        blocks = [flatten(term.fetch_exact(box, evaluator)) for term in self.terms]
        gram = np.empty((len(blocks), len(blocks)))
        for i, j in itertools.combinations(range(len(blocks)), 2) if len(blocks) > 1 else [(0, 0)]:
            gram[i, i], gram[i, j], gram[j, j] = compute_dots(blocks[i], blocks[j])
            gram[j, i] = gram[i, j]
        return gram


@dataclass(frozen=True)
class Mixture(Arithmetic):
    """`origin + sum(weights * (points - origin))`, with one weight for each point. No origin is zero."""

    origin: Tensor | None
    points: tuple[Tensor, ...]
    weights: MixtureWeights

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        weights, anchor = self.weights.evaluate(evaluator).tolist(), self.origin or self.points[0]
        changes = [Change(w, point, anchor) for w, point in zip(weights, self.points, strict=True)]
        if self.origin is None:
            del changes[0]  # the first point is the anchor, so its change is zero
            if abs(excess := sum(weights) - 1) > 1e-12:
                changes.append(Change(excess, anchor))
        return WeightedSum(self.precision, self.shape, anchor, tuple(changes)).fetch(box, dtype, evaluator)


@dataclass(frozen=True)
class LineMixture(Computed):
    """`sum(weights * terms)`, with weights for each line along an axis."""

    weights: MixtureWeights
    kept: bool  # the weights of all lines are few enough to keep; otherwise each tile finds its own

    @property
    def inputs(self) -> tuple[Node, ...]:
        return (*self.weights.terms, self.weights) if self.kept else self.weights.terms

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        terms, axis = self.weights.terms, self.weights.axis
        assert axis is not None
        if self.kept:
            weights = self.weights.evaluate(evaluator)[(slice(None), *along(box, axis, 0, 1))]
        else:
            lines = along(box, axis, 0, self.shape[axis])
            parts = tuple(Slice(term.dtype, extent(lines), term, tuple(a.start for a in lines)) for term in terms)
            weights = MixtureWeights(parts, axis, self.weights.rule, self.weights.arguments).compute(evaluator)
        result = np.zeros(extent(box), self.precision)
        for weight, term in zip(weights.astype(self.precision), terms, strict=True):
            result += weight * term.fetch_as(box, self.precision, evaluator)
        return result


def subtract(model: Tensor, base: Tensor) -> Tensor:
    return WeightedSum(base.dtype, base.shape, None, (Change(1.0, model, base),))


def mix(points: Sequence[Tensor], origin: Tensor | None, axis: int | None, rule: WeightRule, *arguments: Any) -> Tensor:
    """Sum the points, as seen from the origin, with the weights that the rule gives for their Gram matrix."""
    first = origin or points[0]
    terms = tuple(subtract(point, origin) if origin else point for point in points)
    if axis is None or len(first.shape) == 1:
        return Mixture(first.dtype, first.shape, origin, tuple(points), MixtureWeights(terms, None, rule, arguments))
    axis %= len(first.shape)
    kept = axis < len(first.shape) - 1 and first.size // first.shape[axis] <= TILE
    mixed = LineMixture(first.dtype, first.shape, MixtureWeights(terms, axis, rule, arguments), kept)
    return WeightedSum(first.dtype, first.shape, origin, (Change(1.0, mixed),)) if origin else mixed
