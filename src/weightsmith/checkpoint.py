"""The value that formats read, operations transform and the engine writes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.history import FOLDED, NO_CHECKS, Note, Origin, Renaming, SaveChecks, Step, walk_history
from weightsmith.sidefiles import SideFiles
from weightsmith.tensors.tensor import Tensor


class Kind(Enum):
    WEIGHTS = "weights"
    DELTA = "delta"
    EXACT_DELTA = "exact delta"
    ADAPTER = "adapter"


_DESCRIPTIONS = {
    Kind.WEIGHTS: ("a model", "Give it as the base or the subject, or combine models with `weightsmith calc`."),
    Kind.DELTA: ("a delta", "Add it to its base with `weightsmith delta apply` or `weightsmith calc`."),
    Kind.EXACT_DELTA: ("an exact delta", "Restore the model with `weightsmith delta apply`."),
    Kind.ADAPTER: ("an adapter", "Merge it into its base with `weightsmith merge-adapter`."),
}


@dataclass(frozen=True)
class DeltaInfo:
    """What it takes to apply a delta. docs/formats.md describes each field; None is one that is not stored."""

    whole_tensors: Sequence[str] | None = None
    whole_rows: Sequence[int] | None = None
    rows_by_position: bool | None = None
    vocabulary: str | None = None
    hashes: Any = None  # JSON, or a statistic that computes it when the record is written
    base: str | None = None
    layout: str | None = None


@dataclass(frozen=True)
class PipelineInfo:
    """How a model was, or will be, stored as a DeepSpeed pipeline. Only one that will be has the degrees."""

    layout: Any = None  # a built-in layout's name, or the whole of another
    pp: int | None = None
    tp: int | None = None


@dataclass(frozen=True, eq=False)
class Checkpoint:
    label: str  # as the user wrote it, for errors; notes use `name`
    tensors: Mapping[str, Tensor]
    files: SideFiles
    history: Step | Origin
    kind: Kind = Kind.WEIGHTS
    format: str = "huggingface"  # the module of `formats` that will lay it out
    delta: DeltaInfo | None = None
    pipeline: PipelineInfo | None = None
    notes: tuple[Note, ...] = ()
    verbatim: bool = False  # the side files must be written as they are, even where they look stale

    @property
    def name(self) -> str:
        return self.history.first_origin.name

    @property
    def basis(self) -> frozenset[str]:
        """What has been folded into the weights, as AWQ does. It is empty for those in the original's basis."""
        return frozenset(name for note in self.notes if note.text == FOLDED for name in note.names)

    def __getstate__(self) -> dict[str, Any]:
        """Pickle the steps from the oldest on, so that a long history needs no deep recursion."""
        return {"_steps": walk_history(self.history), **vars(self)}

    def expect(self, *kinds: Kind) -> "Checkpoint":
        if self.kind not in kinds:
            (actual, advice), (wanted, _) = _DESCRIPTIONS[self.kind], _DESCRIPTIONS[kinds[0]]
            raise WeightsmithError(f"{self.label} is {actual}, but {wanted} is needed here. {advice}")
        return self

    def with_note(
        self, text: str, names: Iterable[str] | None = None, *, warning: bool = False, headline: bool = False
    ) -> "Checkpoint":
        """Add a line to the summary, unless the list of names is empty."""
        listed = tuple(names or ())
        if names is not None and not listed:
            return self
        return replace(self, notes=(*self.notes, Note(text, listed, warning, headline=headline)))

    def with_warning(self, text: str, names: Iterable[str] | None = None) -> "Checkpoint":
        return self.with_note(text, names, warning=True)

    def with_headline(self, text: str, names: Iterable[str] | None = None) -> "Checkpoint":
        return self.with_note(text, names, headline=True)

    def with_renaming(self, text: str, pairs: Iterable[tuple[str, str]]) -> "Checkpoint":
        """Note that tensors have new names, by which the ledger finds the rules that name them later."""
        listed = tuple(pairs)
        note = Renaming(text, tuple(dict.fromkeys(old for old, _ in listed)), pairs=listed)
        return replace(self, notes=(*self.notes, note)) if listed else self

    def with_step(
        self,
        operation: str,
        parameters: Mapping[str, Any],
        inputs: Mapping[str, "Checkpoint"],
        checks: SaveChecks = NO_CHECKS,
    ) -> "Checkpoint":
        """Record the operation that made this checkpoint, and gather the notes of its inputs."""
        inherited = (note for source in inputs.values() for note in source.notes)
        step = Step(operation, parameters, {role: source.history for role, source in inputs.items()}, checks)
        return replace(self, history=step, notes=tuple(dict.fromkeys((*inherited, *self.notes))))
