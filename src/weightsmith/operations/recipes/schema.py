"""A recipe as values. The fields are named as the keys of the YAML are."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Literal, TypeVar

Part = TypeVar("Part")


@dataclass(frozen=True)
class ModelReference:
    """`location` or `location+adapter`. Each is a path, a Hub id, or the name of a document or a given model."""

    location: str
    adapter: str | None = None


@dataclass(frozen=True)
class Gradient:
    """A gradient over the layers, for the tensors whose names contain the filter."""

    filter: str | None
    value: tuple[float, ...]


Parameters = Mapping[str, tuple[Gradient, ...]]


@dataclass(frozen=True)
class InputModel:
    model: ModelReference
    layer_range: tuple[int, int] | None = None  # only in a slice
    parameters: Parameters = field(default_factory=dict)


@dataclass(frozen=True)
class OutputSlice:
    sources: tuple[InputModel, ...]
    base_model: ModelReference | None = None
    parameters: Parameters = field(default_factory=dict)


@dataclass(frozen=True)
class Module:
    """It has either models or slices."""

    models: tuple[InputModel, ...]
    slices: tuple[OutputSlice, ...]
    parameters: Parameters


@dataclass(frozen=True)
class TokenSource:
    kind: Literal["model_token", "zero"]
    model: ModelReference | None = None
    token: str | None = None
    token_id: int | None = None


@dataclass(frozen=True)
class TokenRule:
    source: TokenSource
    force: bool


@dataclass(frozen=True)
class Tokenizer:
    source: ModelReference | Literal["union", "base"]
    tokens: Mapping[str, TokenRule] = field(default_factory=dict)
    pad_to_multiple_of: int | None = None


@dataclass(frozen=True)
class Recipe:
    """One YAML document. It has models, slices or modules."""

    name: str | None
    merge_method: str
    base_model: ModelReference | None
    models: tuple[InputModel, ...]
    slices: tuple[OutputSlice, ...]
    modules: Mapping[str, Module]
    parameters: Parameters
    dtype: str | None
    out_dtype: str | None
    tokenizer: Tokenizer | None
    chat_template: str | None


def find_all(kind: type[Part], value: object) -> Iterator[Part]:
    """Yield all the parts of one kind in a recipe, in the order of the fields."""
    if isinstance(value, kind):
        yield value
    elif is_dataclass(value):
        yield from find_all(kind, tuple(getattr(value, entry.name) for entry in fields(value)))
    elif isinstance(value, tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from find_all(kind, item)
