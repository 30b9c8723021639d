"""The few updates that every kind of adapter lowers to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from weightsmith.alignment.row_map import ABSENT, RowMap, assemble_rows
from weightsmith.checkpoint import Checkpoint
from weightsmith.history import Note
from weightsmith.tensors.products import NormRatios, multiply_elements, multiply_factors
from weightsmith.tensors.spectra import compute_top_singular
from weightsmith.tensors.statistics import Broadcast
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import reshape


@dataclass(frozen=True)
class Edit:
    """What one adapter alone makes of one tensor: `start`, the base's or a replacement, plus the changes."""

    start: Tensor
    changes: tuple[Change, ...] = ()

    @property
    def result(self) -> Tensor:
        return add_changes(self.start, self.changes)

    def add(self, scale: float, update: Tensor) -> "Edit":
        assert update.shape == self.start.shape
        return Edit(self.start, (*self.changes, Change(scale, update)))

    def scale(self, factors: Tensor) -> "Edit":
        """Multiply elementwise. `factors` has length one on the axes that it is constant along."""
        return self.with_result(multiply_elements(self.result, factors))

    def with_result(self, result: Tensor) -> "Edit":
        """Return the edit that makes this of `start`, for an update that is a function of the tensor."""
        assert result.shape == self.start.shape
        return Edit(self.start, (Change(1.0, result, self.start),))

    def with_norms(self, norms: Tensor, measured: Tensor) -> "Edit":
        """Scale by what gives `measured` these norms, which are taken over the axes where `norms` has length one."""
        dtype = choose_working_dtype(self.start.precision)
        return self.scale(Broadcast(dtype, norms.shape, NormRatios(measured, norms)))

    def with_rows(self, indices: Sequence[int], rows: Tensor) -> "Edit":
        sources = np.full(self.start.shape[0], ABSENT)
        sources[list(indices)] = range(len(indices))
        return Edit(assemble_rows([RowMap(sources).pick(rows, 0)], 0, self.result))

    def without_top(self, rank: int) -> "Edit":
        """Subtract the matrix's best approximation of that rank, which leaves what PiSSA keeps in the base."""
        left, values, right = compute_top_singular(self.result, rank)
        return self.add(-1.0, multiply_factors(multiply_elements(left, reshape(values, (1, values.size))), right))

    def view(self, view: Callable[[Tensor], Tensor]) -> "Edit":
        """Return the same edit of a slice, a transpose or another linear view of the tensor."""
        changes = (Change(weight, view(plus), minus and view(minus)) for weight, plus, minus in self.changes)
        return Edit(view(self.start), tuple(changes))


@dataclass(frozen=True)
class Patch:
    """One adapter, lowered. Names and layouts are the base's. A name that the base lacks is a new tensor."""

    edits: Mapping[str, Edit]
    ties: Mapping[str, str] = field(default_factory=dict)  # names that the base does not store, and what serves
    dropped: Sequence[str] = ()  # a head that a new one supersedes
    settings: Mapping[str, Any] = field(default_factory=dict)  # top-level keys of config.json; None removes one
    notes: Sequence[Note] = ()


class Lowered(NamedTuple):
    adapter: Checkpoint
    weight: float
    patch: Patch


def make_zero_alpha_warning(adapter: str, key: str, layers: Iterable[str]) -> Note:
    text = f"{key} is 0 in {adapter}, so these layers get no low-rank update; set it to the value used in training"
    return Note(text, tuple(layers), warning=True)
