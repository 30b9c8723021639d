"""What a method is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import xxhash

from weightsmith.tensors.mixtures import subtract
from weightsmith.tensors.tensor import Tensor


@dataclass(frozen=True)
class Blend:
    """One tensor of each model, all of one shape and dtype, with the parameters that apply to it."""

    name: str
    base: Tensor | None
    models: Sequence[Tensor]  # without the base, where the method sets it apart
    per_model: Mapping[str, Sequence[float]]  # parameters with a value for each model
    shared: Mapping[str, float]  # parameters of the whole method
    key: str  # what random draws for this tensor depend on

    @property
    def origin(self) -> Tensor:
        """The base, for a method that requires one."""
        assert self.base
        return self.base

    @cached_property
    def deltas(self) -> tuple[Tensor, ...]:
        return tuple(subtract(model, self.origin) for model in self.models)

    def derive_seed(self, model: int) -> int:
        return xxhash.xxh3_64_intdigest(f"{self.key} {model}".encode()) >> 1
