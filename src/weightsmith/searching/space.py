"""The numbers that a search varies, and the values that each may take."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.limits import Limit
from weightsmith.operations.arithmetic.expression import LAYER_GROUPS, NAME

TRIALS = Limit(100_000, "trials")
DIGITS = 4  # of a range's width that a value keeps, so that it can be written down exactly

Point = Mapping[str, float]  # by axis: `s`, or `s[0]` and so on for groups of layers
Values = Mapping[str, float | Sequence[float]]  # by variable, with a list for groups of layers
Range = str | tuple[float, float] | Iterable[float]


@dataclass(frozen=True)
class Variable:
    name: str
    low: float
    high: float
    choices: tuple[float, ...] = ()  # ascending; none means any value in the range
    groups: int = 1  # of layers, each with a value of its own

    @property
    def axes(self) -> list[str]:
        return [self.name] if self.groups == 1 else [f"{self.name}[{group}]" for group in range(self.groups)]

    @property
    def typical(self) -> float:
        """A value that is unlikely to cancel anything, as 0, 0.5 or 1 may."""
        if self.choices:
            return max(reversed(self.choices), key=abs)
        return self.round(self.low + 0.618 * (self.high - self.low))

    @property
    def alternative(self) -> float:
        """A second such value, for where the first does cancel something."""
        others = [choice for choice in self.choices if choice != self.typical]
        return others[len(others) // 2] if others else self.round(self.low + 0.382 * (self.high - self.low))

    def round(self, value: float) -> float:
        digits = DIGITS - 1 - math.floor(math.log10(self.high - self.low))
        return min(max(round(value, digits), self.low), self.high) + 0.0  # which turns -0.0 into 0.0

    def spread(self, count: int) -> Sequence[float]:
        steps = (self.low + (self.high - self.low) * index / (count - 1) for index in range(count))
        return self.choices or list(dict.fromkeys(map(self.round, steps)))


@dataclass(frozen=True)
class Space:
    variables: tuple[Variable, ...]
    start: Point | None = None  # the first trial, unless the search is a grid

    @property
    def axes(self) -> dict[str, Variable]:
        return {axis: variable for variable in self.variables for axis in variable.axes}

    @property
    def typical(self) -> Point:
        return {axis: variable.typical for axis, variable in self.axes.items()}

    def gather(self, point: Point) -> Values:
        return {v.name: point[v.name] if v.groups == 1 else [point[axis] for axis in v.axes] for v in self.variables}

    def list_grid(self, trials: int, is_limit: bool) -> list[Point]:
        """List every combination, with as many evenly spaced values of each range as the trials allow."""
        listed = math.prod(len(variable.choices) or 1 for variable in self.axes.values())
        ranges, count = sum(not variable.choices for variable in self.axes.values()), 2
        while ranges and listed * (count + 1) ** ranges <= trials:
            count += 1
        TRIALS.check(size := listed * count**ranges, "The grid")
        if is_limit and size > trials:
            raise WeightsmithError(f"The grid has {size:,} points. Give `trials={size}`, or `sampler='gp'`.")
        combinations = itertools.product(*(variable.spread(count) for variable in self.axes.values()))
        return [dict(zip(self.axes, values, strict=True)) for values in combinations]


def parse_space(vary: Mapping[str, Range], layer_groups: int | Mapping[str, int]) -> Space:
    if not vary:
        raise WeightsmithError("Give `vary` a name and a range, such as s=0:1.5, so that there is something to search.")
    groups = layer_groups if isinstance(layer_groups, Mapping) else dict.fromkeys(vary, layer_groups)
    refuse(f"`layer_groups` names {name}, but `vary` only {abridge(vary)}." for name in groups if name not in vary)
    if min(groups.values(), default=1) < 1:
        raise WeightsmithError("`layer_groups` must be at least 1.")
    LAYER_GROUPS.check(max(groups.values(), default=1), "`layer_groups`")
    return Space(tuple(replace(parse_variable(name, vary[name]), groups=groups.get(name, 1)) for name in vary))


def parse_variable(name: str, given: Range) -> Variable:
    """Read LOW:HIGH, LOW:HIGH:STEP or A,B,C. From Python, a pair is a range, and any other collection a list."""
    if not NAME.fullmatch(name):
        raise WeightsmithError(f"{name!r} cannot be varied. A name has letters, digits and underscores.")
    is_range = ":" in given if isinstance(given, str) else isinstance(given, tuple) and len(given) == 2
    numbers = _parse_numbers(name, given.split(":" if is_range else ",") if isinstance(given, str) else given, given)
    if is_range and (len(numbers) > 3 or numbers[0] > numbers[1] or (len(numbers) == 3 and numbers[2] <= 0)):
        raise WeightsmithError(f"Cannot read {name}={given}. Write LOW:HIGH or LOW:HIGH:STEP, going upwards.")
    is_continuous = is_range and len(numbers) == 2
    values = sorted(set(_step(*numbers) if is_range and not is_continuous else numbers))
    if len(values) < 2:
        raise WeightsmithError(f"{name}={given} varies nothing. Give a range such as 0:1.5, or values such as 0,0.5,1.")
    return Variable(name, values[0], values[-1], () if is_continuous else tuple(values))


def format_number(value: float) -> str:
    """Write a number exactly, and without a needless .0."""
    return repr(value).removesuffix(".0")


def format_values(values: Values) -> dict[str, str]:
    return {
        name: f"[{', '.join(map(format_number, value))}]" if isinstance(value, Sequence) else format_number(value)
        for name, value in values.items()
    }


def _parse_numbers(name: str, items: Any, given: Range) -> list[float]:
    try:
        numbers = [float(item) for item in items]
    except (TypeError, ValueError):
        numbers = [math.nan]
    if not all(abs(number) < 1e15 for number in numbers):
        raise WeightsmithError(f"Cannot read {name}={given}. Write numbers as in 0:1.5, 0:1.5:0.25 or 0,0.5,1.")
    return numbers


def _step(low: float, high: float, step: float) -> Iterator[float]:
    TRIALS.check(count := math.floor(min((high - low) / step, 1e9) + 1e-9) + 1, "The number of steps")
    return (round(low + index * step, 9 - math.floor(math.log10(step))) + 0.0 for index in range(count))
