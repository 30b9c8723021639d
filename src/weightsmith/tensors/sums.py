"""Weighted sums, computed differences first."""

from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import NamedTuple

from weightsmith.kernels.dtypes import Array, DType
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError, Rounding
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Arithmetic, Tensor
from weightsmith.tensors.views import cast

Weight = Fraction | float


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

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        operands = {id(operand): operand for operand in self.operands}  # the anchor is often a subtrahend too
        values = {key: operand.fetch_exact(box, evaluator) for key, operand in operands.items()}
        differences = [(weight, values[id(plus)], values.get(id(minus))) for weight, plus, minus in self.changes]
        out, bad, *sums = evaluator.kernels.combine(
            values.get(id(self.anchor)), differences, self.precision, self.precision if dtype is None else dtype
        )
        if dtype is not None:
            if bad:
                raise NotFiniteError(dtype)
            if self.anchor and evaluator.rounding:
                evaluator.rounding.add(Rounding(*map(float, sums)))
        return out


def add_changes(anchor: Tensor, changes: Iterable[Change]) -> Tensor:
    """Add the changes to the anchor, in the anchor's dtype."""
    if not (changes := tuple(change for change in changes if change.weight)):
        return anchor
    assert all(change.plus.shape == anchor.shape for change in changes)
    if isinstance(anchor, WeightedSum):
        return WeightedSum(anchor.dtype, anchor.shape, anchor.anchor, anchor.changes + changes)
    return WeightedSum(anchor.dtype, anchor.shape, anchor, changes)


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
    return WeightedSum(dtype, shape, None, changes) if changes else zeros(dtype, shape)


def to_fraction(weight: Weight) -> Fraction:
    """Take the decimal that was written, so that 0.1 + 0.2 + 0.7 is 1."""
    return Fraction(str(weight))


@lru_cache(maxsize=256)
def _regroup(weights: tuple[Weight, ...]) -> tuple[int | None, list[tuple[float, int, int | None]]]:
    """Take the total out of one weight, then pair what is positive with what is negative."""
    left = [to_fraction(weight) for weight in weights]
    total = sum(left, Fraction())
    main = left.index(total) if total in left else next(i for i, weight in enumerate(left) if weight)
    left[main] -= total
    pairs: list[tuple[float, int, int | None]] = []
    while any(left):
        plus = next(i for i, weight in enumerate(left) if weight > 0)
        minus = next(i for i, weight in enumerate(left) if weight < 0)
        shared = min(left[plus], -left[minus])
        pairs.append((float(shared), plus, minus))
        left[plus] -= shared
        left[minus] += shared
    if total == 1:
        return main, pairs
    return None, [*pairs, (float(total), main, None)] if total else pairs
