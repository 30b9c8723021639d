"""The folder formats, and the one path by which every command opens its inputs."""

import importlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import cast

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.cards.reading import read_card
from weightsmith.formats.embedded_adapters import as_peft_saves_it
from weightsmith.formats.extra_weights import warn_of_unusable
from weightsmith.formats.file_roles import sort_files, to_plain_utf8
from weightsmith.formats.folders import Format, Request
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.quantised import dequantise
from weightsmith.history import TRAINERS_FORMATS, Origin, Step
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.prefixes import without_prefix
from weightsmith.naming.tying import without_shared_head
from weightsmith.notices import notify
from weightsmith.sidefiles import CONFIG, TOKENIZER_CONFIG, SideFiles
from weightsmith.storage.locate import locate
from weightsmith.storage.source import Folder
from weightsmith.tokenizer.vocabulary import VOCABULARY_FILES

Location = str | os.PathLike[str]

# Asked in this order; the last takes whatever is left.
FORMATS = ("delta", "deepspeed", "fsdp", "paddle", "gguf", "mlx_adapter", "huggingface")

_PART = re.compile(r"(?P<path>.+)#(?P<part>\w[\w.-]*)", re.DOTALL)


@dataclass
class _Loan:
    lender: Checkpoint
    is_used: bool = False


_loan: ContextVar[_Loan | None] = ContextVar("loan", default=None)


def import_format(name: str) -> Format:
    return cast(Format, importlib.import_module(f"weightsmith.formats.{name}"))


def open_stored(
    location: Location,
    *,
    adapter: bool = False,
    config: Location | None = None,
    layout: str | None = None,
    stream: bool = False,
) -> Checkpoint:
    """Open a checkpoint with its names, dtypes and side files exactly as they are stored."""
    folder, entry, part = _locate_part(location, stream)
    request = Request(folder, entry, adapter, layout, part)
    request = replace(request, format=next(name for name in FORMATS if import_format(name).recognises(request)))
    read, loan = import_format(request.format).read, _loan.get()
    if config is not None:
        return read(replace(request, lender=open_side_files(config)))
    if loan is None or request.format in ("delta", "gguf"):  # those describe themselves
        return read(request)
    checkpoint = read(replace(request, lender=loan.lender, only_if_needed=True))
    loan.is_used |= isinstance(checkpoint.history, Step)  # borrowing is the only step that opening adds
    return checkpoint


@contextmanager
def lending_config(location: Location | None) -> Iterator[None]:
    """Give this model's config, and its tokenizer if need be, to each model that is opened without a config."""
    loan = None if location is None else _Loan(open_side_files(location))
    if loan and CONFIG not in loan.lender.files:
        raise WeightsmithError(f"{location} has no {CONFIG}. Give `config` the model that was trained.")
    token = _loan.set(loan)
    try:
        yield
    finally:
        _loan.reset(token)
    if loan and not loan.is_used:
        notify("--config had no effect, since no model lacked a config")


def _locate_part(location: Location, stream: bool) -> tuple[Folder, str | None, str | None]:
    """Locate `PATH` or `PATH#NAME`. A path that has a `#` in it wins."""
    try:
        return *locate(location, stream=stream), None
    except WeightsmithError:
        if not (match := _PART.fullmatch(os.fspath(location))):
            raise
    return *locate(match["path"], stream=stream), match["part"].strip(".")


def open_side_files(location: Location) -> Checkpoint:
    """Open a folder's config and tokenizer as a checkpoint with no tensors. Its weights are not fetched."""
    folder, entry = locate(location)
    if entry and is_gguf(entry):
        model = open_stored(location, stream=True)
        origin = replace(model.history.first_origin, weights_by_name={}, tensors={})
        return Checkpoint(model.label, {}, model.files, origin, notes=model.notes)
    if entry not in (None, CONFIG, TOKENIZER_CONFIG, *VOCABULARY_FILES):
        raise WeightsmithError(f"{location} is one file. Give a folder whose files have their usual names.")
    found = sort_files(folder)
    files = to_plain_utf8(SideFiles(found.side_files))
    rules = dict.fromkeys([*found.extra_weights, *found.left_out], "only the config and tokenizer were asked for")
    origin = Origin(
        folder.name, folder.commit, folder.path, side_files_by_name=files, files_left_out=rules, card=read_card(folder)
    )
    return Checkpoint(folder.label, {}, files, origin, notes=tuple(found.notes))


def normalise_checkpoint(stored: Checkpoint) -> Checkpoint:
    """Return the checkpoint as a loader sees it: unwrapped, dequantised, and with a shared head stored once."""
    if stored.kind is Kind.EXACT_DELTA:
        return stored
    if stored.format == "gguf":
        from weightsmith.formats.gguf.reading import to_transformers

        stored = to_transformers(stored)
    checkpoint = without_wrappers(replace(stored, files=to_plain_utf8(stored.files)))
    plain = checkpoint if stored.kind is Kind.ADAPTER else dequantise(checkpoint)
    plain = warn_of_unusable(plain, was_dequantised=plain.tensors.keys() != checkpoint.tensors.keys())
    if stored.kind is Kind.ADAPTER:
        return as_peft_saves_it(plain) if stored.history.first_origin.format in TRAINERS_FORMATS else plain
    return without_shared_head(without_prefix(plain))
