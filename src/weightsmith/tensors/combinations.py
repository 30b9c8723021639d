"""Linear combinations that are built in constant time for each step, and multiplied out once."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, Generic, TypeVar

from weightsmith.tensors.graph import walk

Leaf = TypeVar("Leaf")

LONGEST_DENOMINATOR = 256  # bits; past it a coefficient is rounded, or its digits would grow with every step
SLACK = 1e-12  # by which coefficients that were floats may miss the total that was meant


@dataclass(frozen=True, eq=False, repr=False)
class Combination(Generic[Leaf]):
    """Compares by identity and pickles flat, so it may be nested to any depth."""

    parts: "tuple[tuple[Fraction, Leaf | Combination[Leaf]], ...]"

    def multiply_out(self) -> dict[Leaf, Fraction]:
        """Return each leaf's coefficient, in the order in which the leaves are first named."""
        order: list[Any] = walk(self, _list_parts)
        weights: dict[Any, Fraction] = defaultdict(Fraction, {self: Fraction(1)})
        for item in reversed(order):
            if isinstance(item, Combination):
                factor = weights.pop(item)
                if factor.denominator.bit_length() > LONGEST_DENOMINATOR:
                    factor = Fraction(float(factor))
                for weight, part in item.parts:
                    weights[part] += factor * weight
        return {leaf: weights[leaf] for leaf in order if not isinstance(leaf, Combination)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Combination, (tuple((weight, leaf) for leaf, weight in self.multiply_out().items()),)


def _list_parts(item: Any) -> list[Any]:
    return [part for _, part in item.parts] if isinstance(item, Combination) else []


def correct_total(weights: dict[Leaf, Fraction], counts: Callable[[Leaf], bool]) -> dict[Leaf, Fraction]:
    """Make the coefficients that count sum to exactly 1 or 0 if they nearly do, as 1/7 and 1 - 1/7 do in floats."""
    counted = {leaf: weight for leaf, weight in weights.items() if counts(leaf)}
    if not counted:
        return weights
    total, largest = sum(counted.values(), Fraction()), max(counted, key=lambda leaf: abs(counted[leaf]))
    if abs(total - 1) < SLACK:
        return weights | {largest: counted[largest] + 1 - total}
    if abs(total) < SLACK * min(Fraction(1), abs(counted[largest])):
        return weights | {largest: counted[largest] - total}
    return weights
