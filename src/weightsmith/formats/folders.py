"""What all folder formats share: from weights and companions to a checkpoint."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.cards import CARD
from weightsmith.formats.cards.reading import read_card
from weightsmith.formats.extra_weights import read_extra_weights
from weightsmith.formats.file_roles import OTHER_WEIGHTS, TOO_LARGE, UNREADABLE, Rule, SortedFiles
from weightsmith.formats.output import OutputFile
from weightsmith.formats.picking import pick, with_config_of_adapter
from weightsmith.formats.record import RECORD, RECORD_KEY, check_record, read_metadata
from weightsmith.formats.shards import SHARD, WeightFiles
from weightsmith.history import Note, Origin
from weightsmith.naming.peft import holds_base
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.storage.source import Folder, parse_json
from weightsmith.tokenizer.vocabulary import VOCABULARY_FILES

MOST_NAMED = 100  # files of one subfolder that are left out; past it the subfolder is named instead
ALWAYS_COPIED = 64 << 20  # bytes; larger extra weights are copied up to a third of the model's size


@dataclass(frozen=True)
class Request:
    """What to open, and the user's hints on how."""

    folder: Folder
    entry: str | None = None  # one file, if the user named one
    adapter: bool = False  # which to take from a folder that holds a model and an adapter
    layout: str | None = None
    part: str | None = None  # which of several models or adapters that were saved together
    format: str = "huggingface"  # the module of this package that recognised it
    lender: Checkpoint | None = None  # another model, whose config and tokenizer to take
    only_if_needed: bool = False  # whether the lender serves only a model that has no config


class Format(Protocol):
    """A module of this package that `registry.py` lists."""

    def recognises(self, request: Request) -> bool: ...

    def read(self, request: Request) -> Checkpoint:
        """Read the tensors as they are stored, from headers alone."""

    def lay_out(self, checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
        """List every file of the folder but the record."""


def assemble(request: Request, weights: WeightFiles, files: SortedFiles | None, kind: Kind, format: str) -> Checkpoint:
    """Make a checkpoint of the weights and the other files. `files` is None for a weights file that stands alone."""
    folder = request.folder
    label, name, path = folder.label, folder.name, folder.path
    record = _read_record(folder, weights, files is None)
    has_card = files is not None or folder.commit is not None  # a local file may lie beside any README.md
    if files is None:
        assert request.entry
        label, name, path = folder.file(request.entry).label, request.entry, path and path / request.entry
        files = SortedFiles()
    if not weights.tensors:
        raise WeightsmithError(f"{label} holds no tensors. It was probably saved before they were gathered.")
    saved, weights = weights, pick(weights, request.part, label, name) if request.part else weights
    files = with_config_of_adapter(files, folder, saved, weights)
    side_files, left_out = dict(files.side_files), dict(files.left_out)
    for extra in files.extra_weights:
        try:
            if rule := _check_extra_weights(folder, extra, weights, kind):
                left_out[extra] = rule
            else:
                side_files[extra] = folder.file(extra)
        except (WeightsmithError, OSError):
            left_out[extra] = UNREADABLE
    left_out = _collapse_subfolders(left_out)
    origin = Origin(
        name,
        folder.commit,
        path,
        weights.sources,
        side_files,
        weights.tensors,
        {file: rule.text for file, rule in left_out.items()},
        weights.left_out,
        record,
        request.format,
        (has_card and read_card(folder)) or saved.card,
    )
    checkpoint = Checkpoint(
        label,
        weights.tensors,
        SideFiles(side_files),
        origin,
        Kind(record["kind"]) if record and kind is Kind.WEIGHTS else kind,
        format,
        *read_metadata(record),
        (*weights.notes, *files.notes, *_note_left_out(name, left_out, {*weights.sources, *side_files})),
    )
    needs_config = CONFIG not in side_files and (kind is Kind.WEIGHTS or holds_base(weights.tensors))
    if not request.lender or (request.only_if_needed and not needs_config):
        return checkpoint
    # With FSDP, Trainer saves the tokenizer that it trained with, but no config.
    keeps_own = request.only_if_needed or (request.format == "fsdp" and CONFIG not in side_files)
    return _with_lent_files(checkpoint, request.lender, keeps_own)


def _with_lent_files(model: Checkpoint, lender: Checkpoint, keeps_own: bool) -> Checkpoint:
    own, lent = model.files, lender.files
    if keeps_own and any(name in own for name in VOCABULARY_FILES):
        lent = lent.without([*lent.tokenizer, *lent.templates])
    model = replace(model, files=lent.with_files(own) if keeps_own else own.with_files(lent))
    model = model.with_note(f"config{' and tokenizer' if lent.tokenizer else ''} from {lender.name}")
    return model.with_step("open", {}, {"weights": model, "config": lender})


def _read_record(folder: Folder, weights: WeightFiles, stands_alone: bool) -> dict[str, Any]:
    if not stands_alone and RECORD in folder.names:
        return dict(check_record(folder.file(RECORD).json(), folder.file(RECORD).label))
    if RECORD_KEY in weights.metadata:
        where = f"The record in {next(iter(weights.sources.values())).label}"
        return dict(check_record(parse_json(weights.metadata[RECORD_KEY], where), where))
    return {}


def _check_extra_weights(folder: Folder, name: str, weights: WeightFiles, kind: Kind) -> Rule | None:
    """Find a reason to take a weights file for another copy of the model, which would be stale in the result."""
    file = folder.open_in_place(name)
    if kind is not Kind.ADAPTER and file.size > max(ALWAYS_COPIED, sum(s.size for s in weights.sources.values()) / 3):
        return TOO_LARGE
    repeated = weights.tensors.keys() & (read_extra_weights(file) or {}).keys()
    is_copy = bool(repeated) if SHARD.fullmatch(name) else len(repeated) > len(weights.tensors) / 2
    return OTHER_WEIGHTS if is_copy else None


def _collapse_subfolders(left_out: Mapping[str, Rule]) -> dict[str, Rule]:
    counts, collapsed = Counter(map(_name_top, left_out)), {}
    for name, rule in sorted(left_out.items(), key=lambda item: item[1].warning):  # so that a warning wins
        collapsed[_name_top(name) if counts[_name_top(name)] > MOST_NAMED else name] = rule
    return dict(sorted(collapsed.items()))


def _name_top(name: str) -> str:
    return re.sub(r"/.*", "/", name, flags=re.DOTALL)


def _note_left_out(model: str, left_out: Mapping[str, Rule], used: Collection[str]) -> list[Note]:
    """Warn of the files that need attention, and list the other visible entries at the top of the folder."""
    warned = defaultdict(list)
    for name, rule in left_out.items():
        if rule.warning:
            warned[rule.text].append(name)
    quiet = {_name_top(name) for name, rule in left_out.items() if not (rule.warning or name.startswith("."))}
    ignored = Note(f"ignored in {model}", tuple(sorted(quiet - set(map(_name_top, used)) - {RECORD, CARD})))
    notes = [ignored, *(Note(f"left out of {model} ({text})", tuple(names), True) for text, names in warned.items())]
    return [note for note in notes if note.names]
