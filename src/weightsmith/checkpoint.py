"""The value that formats read, operations transform and the engine writes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.history import Note, Origin, Step, list_origins
from weightsmith.sidefiles import SideFiles
from weightsmith.tensors.graph import Statistic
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


@dataclass(frozen=True, eq=False)
class Checkpoint:
    label: str  # as the user wrote it, for errors; notes use `name`
    tensors: Mapping[str, Tensor]
    files: SideFiles
    history: Step | Origin
    kind: Kind = Kind.WEIGHTS
    format: str = "huggingface"  # the module of `formats` that will lay it out
    metadata: Mapping[str, Any] = field(default_factory=dict)  # JSON, kept in the record
    notes: tuple[Note, ...] = ()
    findings: tuple[Statistic[tuple[Note, ...]], ...] = ()  # notes that are known only after computing
    baseline: "Checkpoint | None" = None  # saving is refused if the weights come out equal to these
    verbatim: bool = False  # the side files must be written as they are, even where they look stale

    @property
    def name(self) -> str:
        return list_origins(self.history)[0].name

    def expect(self, *kinds: Kind) -> "Checkpoint":
        if self.kind not in kinds:
            (actual, advice), (wanted, _) = _DESCRIPTIONS[self.kind], _DESCRIPTIONS[kinds[0]]
            raise WeightsmithError(f"{self.label} is {actual}, but {wanted} is needed here. {advice}")
        return self

    def with_note(self, text: str, names: Iterable[str] | None = None, *, warning: bool = False) -> "Checkpoint":
        """Add a line to the summary. With an empty list of names there is nothing to say."""
        listed = tuple(names or ())
        if names is not None and not listed:
            return self
        return replace(self, notes=(*self.notes, Note(text, listed, warning)))

    def with_step(
        self, operation: str, parameters: Mapping[str, Any], inputs: Mapping[str, "Checkpoint"]
    ) -> "Checkpoint":
        """Close an operation: record it, and gather the notes of all its inputs."""
        inherited = (note for source in inputs.values() for note in source.notes)
        step = Step(operation, parameters, {role: source.history for role, source in inputs.items()})
        return replace(self, history=step, notes=tuple(dict.fromkeys((*inherited, *self.notes))))
