"""What any container holds, and the checks that all of them need."""

import math
from dataclasses import dataclass, field
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.storage.source import Source
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor


@dataclass
class Contents:
    tensors: dict[str, Tensor]
    metadata: dict[str, str] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)  # entries that are not weights
    unread: list[str] = field(default_factory=list)  # entries that are not plain tensors, but may hold weights
    is_nested: bool = False  # whether the tensors lay inside other dicts


def make_damage_error(source: Source, problem: str) -> WeightsmithError:
    return WeightsmithError(f"{source.label} is damaged: {problem}. Download or save it again.")


def make_length_error(source: Source, expected: int) -> WeightsmithError:
    return WeightsmithError(
        f"{source.label} is cut short: it should have at least {expected:,} bytes and has {source.size:,}. "
        "Download or copy it again."
    )


def are_counts(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(type(n) is int and 0 <= n < 2**63 for n in values)


def check_shape(shape: Any, source: Source) -> Shape:
    if not are_counts(shape):
        raise make_damage_error(source, "a tensor's shape is not a list of sizes")
    limits.AXES.check(len(shape), source.label)
    limits.ELEMENTS.check(math.prod(size or 1 for size in shape), source.label)
    return tuple(shape)
