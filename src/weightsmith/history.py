"""Where a checkpoint came from and what was done to it, for the summary and for weightsmith.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.storage.source import Source
from weightsmith.tensors.graph import Statistic, walk
from weightsmith.tensors.tensor import Tensor

# The text of the note that marks such weights, also in records. Its names tell one basis from another.
FOLDED = "the weights have scales or rotations folded into them, so they are not in the original model's basis"
TRAINERS_FORMATS = ("deepspeed", "fsdp")  # whose saves may hold only what was trained


@dataclass(frozen=True)
class Note:
    """One rule that applied, and the tensors, files or tokens it applied to. It gets uploaded, so it names no path."""

    text: str
    names: tuple[str, ...] = ()
    warning: bool = False


@dataclass(frozen=True)
class Renaming(Note):
    """A note on tensors that go by other names from here on."""

    pairs: tuple[tuple[str, str], ...] = ()  # an old name and a new one


@dataclass(frozen=True)
class LedgerEntry:
    """The files and tensors that had one fate, by one rule, in each of these inputs."""

    inputs: tuple[str, ...]
    fate: str
    rule: str | None
    files: tuple[str, ...]
    tensors: tuple[str, ...]


class SaveChecks(NamedTuple):
    """What an operation leaves to `save`, because it takes the finished result."""

    baseline: Mapping[str, Tensor] | None = None  # a result that equals these weights is refused
    baseline_label: str = ""
    findings: tuple[Statistic[tuple[Note, ...]], ...] = ()  # notes that are known only after computing
    unused_tensors: Mapping[str, str] = {}  # by an input's role, why the result may use only some of them
    unused_files: Mapping[str, str] = {}


NO_CHECKS = SaveChecks()


@dataclass(frozen=True, eq=False)
class Origin:
    """An input as it was opened."""

    name: str  # a Hub id, or the last part of a path
    commit: str | None = None
    path: Path | None = None
    weights_by_name: Mapping[str, Source] = field(default_factory=dict)
    side_files_by_name: Mapping[str, Source] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict, repr=False)  # as they are stored
    files_left_out: Mapping[str, str] = field(default_factory=dict)  # each with its rule
    tensors_left_out: Mapping[str, str] = field(default_factory=dict)
    record: Mapping[str, Any] = field(default_factory=dict)  # its own weightsmith.json
    format: str = "huggingface"  # the module of `formats` that read it
    checks = NO_CHECKS

    @property
    def weights(self) -> tuple[Source, ...]:
        return tuple(self.weights_by_name.values())

    @property
    def side_files(self) -> tuple[Source, ...]:
        return tuple(self.side_files_by_name.values())

    @property
    def first_origin(self) -> "Origin":
        return self


@dataclass(frozen=True, eq=False)
class Step:
    """An operation, with JSON parameters and its inputs by role."""

    operation: str
    parameters: Mapping[str, Any]
    inputs: Mapping[str, "Step | Origin"] = field(repr=False)
    checks: SaveChecks = NO_CHECKS
    first_origin: Origin = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "first_origin", next(iter(self.inputs.values())).first_origin)


def walk_history(history: Step | Origin) -> list[Step | Origin]:
    """List each step and input once, after those that it was made from."""
    return walk(history, lambda step: step.inputs.values() if isinstance(step, Step) else ())


def list_origins(history: Step | Origin) -> list[Origin]:
    return [origin for origin in walk_history(history) if isinstance(origin, Origin)]
