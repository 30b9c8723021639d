"""Figures with their standard errors."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Metric:
    value: float
    stderr: float | None = None
    higher_is_better: bool = False
    # Each example's share of the error. With these, two models are compared example by example.
    residuals: Sequence[float] = field(default=(), repr=False)
    tokens: int | None = None  # that it is a mean of

    def to_dict(self) -> dict[str, Any]:
        numbers = {"value": finite_or_none(self.value), "stderr": finite_or_none(self.stderr)}
        return numbers | {"higher_is_better": self.higher_is_better}

    def __str__(self) -> str:
        """Give the value to the third digit of its error, since models differ by far less on the same examples."""
        if not self.stderr or not math.isfinite(self.value + self.stderr):
            return f"{self.value:.4g}"
        digits = 2 - math.floor(math.log10(self.stderr))
        if digits > 7 or abs(self.value) >= 1e6:
            return f"{self.value:.3g} ± {self.stderr:.2g}"
        return f"{self.value:.{max(digits, 0)}f} ± {self.stderr:.{max(digits, 0)}f}"


Scores = Mapping[str, Metric]  # by names such as text.loss and arc_easy.acc


def finite_or_none(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def estimate_ratio(amounts: Sequence[float], counts: Sequence[int], higher_is_better: bool = False) -> Metric:
    """Divide one total by another. The error treats each example as one draw, since its tokens are not independent."""
    total = sum(counts)
    ratio = sum(amounts) / total
    residuals = [(amount - ratio * count) / total for amount, count in zip(amounts, counts, strict=True)]
    return Metric(ratio, _estimate_error(residuals), higher_is_better, residuals)


def subtract(first: Metric, second: Metric) -> Metric:
    """Subtract two models' figures for the same data. Where they can be paired, an example's difficulty cancels."""
    if first.residuals and len(first.residuals) == len(second.residuals):
        error = _estimate_error([a - b for a, b in zip(first.residuals, second.residuals, strict=True)])
    else:
        error = add_errors([first.stderr, second.stderr])
    return Metric(first.value - second.value, error, first.higher_is_better)


def add_errors(errors: Sequence[float | None]) -> float | None:
    known = [error for error in errors if error is not None]
    return math.hypot(*known) if len(known) == len(errors) else None


def list_incomparable(scores: Sequence[Scores]) -> list[str]:
    """List the means over tokens for which the models did not all count the same tokens."""
    names = dict.fromkeys(name for one in scores for name in one)
    return [name for name in names if len({one[name].tokens for one in scores if name in one}) > 1]


def _estimate_error(residuals: Sequence[float]) -> float | None:
    count = len(residuals)
    return math.hypot(*residuals) * math.sqrt(count / (count - 1)) if count > 1 else None
