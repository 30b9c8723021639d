"""The formulas of a layout: sums of products of whole numbers and config keys."""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.sidefiles import CONFIG, SideFiles

_NAME = r"[A-Za-z_][A-Za-z0-9_.]*"
_FACTOR = rf"(?:[0-9]+|{_NAME})"
FORMULA = rf"^ *{_FACTOR}(?: *[+*/] *{_FACTOR})* *$"
_LARGEST = 2**40


def split_terms(formula: str) -> list[str]:
    return [term.strip() for term in formula.split("+")]


def find_unit(section: str) -> str:
    """Return the first factor, which counts the things, such as heads, that a split must leave whole."""
    return re.split("[*/]", section)[0].strip()


def list_names(formula: str) -> list[str]:
    return re.findall(_NAME, formula)


class Sizes:
    """Gives formulas their values for one model."""

    def __init__(self, definitions: Mapping[str, Sequence[str]], files: SideFiles, label: str) -> None:
        self.files, self.label = files, label
        self._defined: dict[str, Fraction] = {}
        for name, choices in definitions.items() if CONFIG in files else ():
            usable = (choice for choice in choices if None not in map(self._look_up, list_names(choice)))
            if choice := next(usable, None):
                self._defined[name] = Fraction(self(choice))

    def __call__(self, formula: str, **given: int) -> int:
        value = Fraction()
        for section in split_terms(formula):
            product = Fraction(1)
            for operator, factor in re.findall(rf"([*/]?) *({_FACTOR})", section):
                number = Fraction(given[factor]) if factor in given else self._evaluate(factor)
                if operator == "/" and not number:
                    raise WeightsmithError(f"The layout divides by {factor}, which is 0 for {self.label}.")
                product = product / number if operator == "/" else product * number
            value += product
        if value > _LARGEST:
            raise WeightsmithError(f"The layout's size {formula} is impossibly large for {self.label}.")
        return int(value)

    def _evaluate(self, factor: str) -> Fraction:
        value = Fraction(factor) if factor.isdigit() else self._look_up(factor)
        if value is not None:
            return value
        if CONFIG in self.files:
            raise WeightsmithError(f"The layout needs {factor}, but the {CONFIG} of {self.label} has no such number.")
        raise WeightsmithError(f"The layout needs {factor}, but {self.label} has no {CONFIG}. Give `config=MODEL`.")

    def _look_up(self, name: str) -> Fraction | None:
        if name in self._defined:
            return self._defined[name]
        first, *inner = name.split(".")
        value: Any = self.files.setting(first)
        for key in inner:
            value = value.get(key) if isinstance(value, dict) else None
        is_size = isinstance(value, int | float) and 0 <= value < math.inf
        return Fraction(str(+value)) if is_size else None
