"""Reading the Python values that the public functions are given."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from fractions import Fraction
from numbers import Real
from typing import Any, TypeVar, cast

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import Location
from weightsmith.tensors.sums import to_fraction

Item = TypeVar("Item")


def to_location(value: object) -> Location:
    if isinstance(value, str | os.PathLike):
        return value
    advice = ""
    if isinstance(value, list | tuple):
        advice = " Put a * before a list, if the function takes several models."
    elif hasattr(value, "state_dict") and hasattr(value, "named_parameters"):
        advice = " For a torch module, use ws.from_tensors(module.state_dict(), config=module.config)."
    raise WeightsmithError(f"Expected a model's path or Hub id, not {type(value).__name__}.{advice}")


def as_list(values: Iterable[Item] | None) -> list[Item]:
    """Make a list, taking a lone string or path as one item and None as none."""
    if isinstance(values, str | os.PathLike):
        return [cast(Item, os.fspath(values))]
    if not isinstance(values, Iterable | None):
        raise WeightsmithError(f"Expected a list, not {values!r:.60}.")
    return [] if values is None else list(values)


def as_dict(values: Mapping[str, Item] | None) -> dict[str, Item]:
    if not isinstance(values, Mapping | None):
        raise WeightsmithError(f"Expected a dict with names as its keys, not {values!r:.60}.")
    return dict(values or {})


def is_number(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def to_integer(value: Any) -> int:
    """Read a whole number as Python's own, since NumPy's and torch's cannot go into the record."""
    with suppress(ValueError, OverflowError):
        if is_number(value) and int(value) == value:
            return int(value)
    raise WeightsmithError(f"Expected a whole number, not {value!r:.60}.")


def to_float(value: Any) -> float:
    """Read a number of Python, NumPy or torch. NumPy's float32 0.1 is taken as the 0.1 that was written."""
    if not is_number(value):
        raise WeightsmithError(f"Expected a number, not {value!r:.60}.")
    return float(str(value)) if isinstance(value, np.floating) else float(value)


def to_coefficient(value: Any) -> Fraction:
    if not math.isfinite(number := to_float(value)):
        raise WeightsmithError(f"A model cannot be multiplied by {value}.")
    return value if isinstance(value, Fraction) else to_fraction(number)
