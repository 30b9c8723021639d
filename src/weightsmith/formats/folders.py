"""What all folder formats share: from weights and companions to a checkpoint."""

from dataclasses import dataclass
from typing import Protocol

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.file_roles import list_unused
from weightsmith.formats.output import OutputFile
from weightsmith.formats.record import RECORD, RECORD_KEY, check_record, read_metadata
from weightsmith.formats.shards import WeightFiles
from weightsmith.history import Origin
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import Folder, parse_json


@dataclass(frozen=True)
class Request:
    """What to open, and the user's hints on how."""

    folder: Folder
    entry: str | None = None  # one file, if the user named one
    adapter: bool = False  # which to take from a folder that holds a model and an adapter
    config: SideFiles | None = None  # config and tokenizer, for formats that do not store them
    layout: str | None = None


class Format(Protocol):
    """A module of this package that `registry.py` lists."""

    def recognises(self, request: Request) -> bool: ...

    def read(self, request: Request) -> Checkpoint:
        """Read the tensors as they are stored, from headers alone."""

    def lay_out(self, checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
        """List every file of the folder but the record."""


def assemble(request: Request, weights: WeightFiles, files: SideFiles | None, kind: Kind, format: str) -> Checkpoint:
    """Make a checkpoint of the weights and side files. `files` is None for a weights file that stands alone."""
    folder = request.folder
    label, name, path = folder.label, folder.name, folder.path
    if files is None:
        assert request.entry
        label, name, path = folder.file(request.entry).label, request.entry, path and path / request.entry
    if not weights.tensors:
        raise WeightsmithError(f"{label} holds no tensors. It was probably saved before they were gathered.")
    record = {}
    if files is not None and RECORD in folder.names:
        record = dict(check_record(folder.file(RECORD).json(), folder.file(RECORD).label))
    elif RECORD_KEY in weights.metadata:
        where = f"The record in {label}"
        record = dict(check_record(parse_json(weights.metadata[RECORD_KEY], where), where))
    side_files = SideFiles() if files is None else files
    checkpoint = Checkpoint(
        label,
        weights.tensors,
        side_files.with_files(request.config or {}),
        Origin(name, folder.commit, path, tuple(weights.sources.values()), tuple(side_files.values()), record),
        Kind(record["kind"]) if record and kind is Kind.WEIGHTS else kind,
        format,
        *read_metadata(record),
        tuple(weights.notes),
    )
    ignored = [] if files is None else list_unused(folder, {*weights.sources, *files})
    return checkpoint.with_note(f"ignored in {name}", ignored)
