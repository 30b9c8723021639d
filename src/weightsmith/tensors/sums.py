"""Weighted sums, computed differences first."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import Array, DType
from weightsmith.tensors.boxes import Box, Shape
from weightsmith.tensors.combinations import Combination, correct_total
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError, Rounding
from weightsmith.tensors.stored import constant, zeros
from weightsmith.tensors.tensor import Arithmetic, Tensor
from weightsmith.tensors.views import Cast, cast, without_casts

Weight = Fraction | float

LONG_SUM = 32  # reads and additions; a longer sum is multiplied out if it is used again


class Change(NamedTuple):
    """`weight * (plus - minus)`, or `weight * plus`."""

    weight: float
    plus: Tensor
    minus: Tensor | None = None


@dataclass(frozen=True)
class WeightedSum(Arithmetic):
    """`anchor + sum(changes)`. The changes are summed first, so that small ones are not lost one by one."""

    anchor: Tensor | None
    changes: tuple[Change, ...]

    @cached_property
    def cost(self) -> float:
        operands = {id(operand): operand for operand in self.operands}
        return len(self.changes) + sum(map(_estimate_cost, operands.values()))

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        """Read each operand when its turn comes, so that memory does not grow with their number."""
        uncounted, held = evaluator.uncounted, dict[int, Array]()
        uses = Counter(map(id, self.operands))  # the anchor is often a subtrahend too

        def read(operand: Tensor) -> Array:
            if (key := id(operand)) not in held:
                held[key] = uncounted.fetch(operand, box, None)
            uses[key] -= 1
            return held[key] if uses[key] else held.pop(key)

        anchor = read(self.anchor) if self.anchor else None
        differences = ((weight, read(plus), read(minus) if minus else None) for weight, plus, minus in self.changes)
        work = self.precision
        out, bad, *sums = evaluator.kernels.combine(anchor, differences, work, work if dtype is None else dtype)
        if dtype is not None:
            if bad:
                raise NotFiniteError(dtype)
            if self.anchor and evaluator.rounding:
                evaluator.rounding.add(Rounding(*map(float, sums)))
        return out


@dataclass(frozen=True)
class ChainedSum(Arithmetic):
    """A sum of long sums, as a loop builds. It is multiplied out when it is first read, so each input is read once.

    A `Change` among the leaves is a delta, which is added as it is, and never paired with a model.
    """

    parts: tuple[tuple[Fraction, Any], ...]  # as in a `Combination`

    @cached_property
    def combination(self) -> Combination[Tensor | Change]:
        return Combination(self.parts)

    @cached_property
    def flat(self) -> Tensor:
        weights = correct_total(self.combination.multiply_out(), lambda leaf: isinstance(leaf, Tensor))
        models = [(weight, leaf) for leaf, weight in weights.items() if isinstance(leaf, Tensor)]
        deltas = [Change(float(weight), leaf.plus) for leaf, weight in weights.items() if isinstance(leaf, Change)]
        total = sum_weighted(models, self.dtype) if models else zeros(self.dtype, self.shape)
        changes = tuple(delta for delta in deltas if delta.weight)
        return WeightedSum(self.dtype, self.shape, total, changes) if changes else total

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self.flat,)

    @property
    def precision(self) -> DType:
        return self.flat.precision

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return self.flat.fetch(box, dtype, evaluator)

    def __reduce__(self) -> tuple[Any, ...]:
        return cast, (self.flat, self.dtype)


def _find_sum(tensor: Tensor) -> WeightedSum | ChainedSum | None:
    tensor = without_casts(tensor)
    return tensor if isinstance(tensor, WeightedSum | ChainedSum) else None


def _estimate_cost(tensor: Tensor) -> float:
    found = _find_sum(tensor)
    return math.inf if isinstance(found, ChainedSum) else found.cost if found else 1


def _list_parts(total: WeightedSum) -> tuple[tuple[Fraction, Any], ...]:
    def expand(tensor: Tensor) -> Any:
        found = _find_sum(tensor)
        if isinstance(found, WeightedSum):
            return Combination(_list_parts(found))
        return found.combination if found else tensor

    has_model = total.anchor and total.anchor != zeros(total.anchor.dtype, total.shape)  # a sum of deltas has none
    parts = [(Fraction(1), expand(total.anchor))] if total.anchor and has_model else []
    for weight, plus, minus in total.changes:
        is_delta = total.anchor and not minus and not _find_sum(plus)
        parts.append((to_fraction(weight), Change(1, plus) if is_delta else expand(plus)))
        if minus:
            parts.append((-to_fraction(weight), expand(minus)))
    return tuple(parts)


def _make_sum(dtype: DType, shape: Shape, anchor: Tensor | None, changes: tuple[Change, ...]) -> Tensor:
    operands = [anchor, *(tensor for change in changes for tensor in change[1:])]
    if any(_estimate_cost(operand) > LONG_SUM for operand in operands if isinstance(operand, (Cast, Arithmetic))):
        return ChainedSum(dtype, shape, _list_parts(WeightedSum(dtype, shape, anchor, changes)))
    if isinstance(anchor, WeightedSum):
        return WeightedSum(dtype, shape, anchor.anchor, anchor.changes + changes)
    return WeightedSum(dtype, shape, anchor, changes)


def add_changes(anchor: Tensor, changes: Iterable[Change]) -> Tensor:
    """Add the changes to the anchor, in the anchor's dtype."""
    if not (changes := tuple(change for change in changes if change.weight)):
        return anchor
    assert all(change.plus.shape == anchor.shape for change in changes)
    return _make_sum(anchor.dtype, anchor.shape, anchor, changes)


def add_number(tensor: Tensor, number: float, dtype: DType) -> Tensor:
    """With no anchor, the sum does not count as an update that rounding may lose."""
    ones = constant(np.ones(tensor.shape, np.float32))
    return WeightedSum(dtype, tensor.shape, None, (Change(1, tensor), Change(number, ones)))


def sum_weighted(terms: Iterable[tuple[Weight, Tensor]], dtype: DType) -> Tensor:
    """Build `sum(weight * tensor)`, regrouped into one anchor and differences between the tensors."""
    weights: dict[Tensor, Weight] = {}
    for weight, tensor in terms:
        count, known = len(weights), weights.setdefault(tensor, weight)
        if len(weights) == count:
            weights[tensor] = to_fraction(known) + to_fraction(weight)
    tensors = list(weights)
    shape = tensors[0].shape
    assert all(tensor.shape == shape for tensor in tensors)
    anchor, pairs = _regroup(tuple(weights.values()))
    changes = tuple(Change(w, tensors[plus], None if minus is None else tensors[minus]) for w, plus, minus in pairs)
    if anchor is not None:
        return cast(add_changes(tensors[anchor], changes), dtype)
    return _make_sum(dtype, shape, None, changes) if changes else zeros(dtype, shape)


def to_fraction(weight: Weight) -> Fraction:
    """Take the decimal that was written, so that 0.1 + 0.2 + 0.7 is 1."""
    return weight if isinstance(weight, Fraction) else Fraction(str(weight))


@lru_cache(maxsize=256)
def _regroup(weights: tuple[Weight, ...]) -> tuple[int | None, list[tuple[float, int, int | None]]]:
    """Take the total out of one weight, then pair what is positive with what is negative."""
    left = [to_fraction(weight) for weight in weights]
    total = sum(left, Fraction())
    main = left.index(total) if total in left else next(i for i, weight in enumerate(left) if weight)
    left[main] -= total
    pairs: list[tuple[float, int, int | None]] = []
    positive, negative = ([i for i, weight in enumerate(left) if sign * weight > 0][::-1] for sign in (1, -1))
    while positive:
        plus, minus = positive[-1], negative[-1]
        shared = min(left[plus], -left[minus])
        pairs.append((float(shared), plus, minus))
        left[plus] -= shared
        left[minus] += shared
        for indices in (positive, negative):
            if not left[indices[-1]]:
                indices.pop()
    if total == 1:
        return main, pairs
    return None, [*pairs, (float(total), main, None)] if total else pairs
