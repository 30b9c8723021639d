"""Where a checkpoint came from and what was done to it: the stuff of the summary and of weightsmith.json."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightsmith.storage.source import Source


@dataclass(frozen=True)
class Note:
    """One rule that applied, and the tensors, files or tokens it applied to. It is uploaded: name no path."""

    text: str
    names: tuple[str, ...] = ()
    warning: bool = False


@dataclass(frozen=True, eq=False)
class Origin:
    """An input as it was opened."""

    name: str  # a Hub id, or the last part of a path
    commit: str | None = None
    path: Path | None = None
    weights: tuple[Source, ...] = ()
    side_files: tuple[Source, ...] = ()
    record: Mapping[str, Any] = field(default_factory=dict)  # its own weightsmith.json
    format: str = "huggingface"  # the module of `formats` that read it


@dataclass(frozen=True, eq=False)
class Step:
    """An operation, with JSON parameters and its inputs by role."""

    operation: str
    parameters: Mapping[str, Any]
    inputs: Mapping[str, "Step | Origin"]


def list_origins(history: Step | Origin) -> list[Origin]:
    if isinstance(history, Origin):
        return [history]
    return list(dict.fromkeys(origin for source in history.inputs.values() for origin in list_origins(source)))
