"""The folder formats, and the one path by which every command opens its inputs."""

import importlib
import os
from dataclasses import replace
from typing import cast

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.extra_weights import warn_of_unusable
from weightsmith.formats.file_roles import sort_files, to_plain_utf8
from weightsmith.formats.folders import Format, Request
from weightsmith.formats.gguf import is_gguf
from weightsmith.formats.quantised import dequantise
from weightsmith.history import Origin, list_origins
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.tying import without_shared_head
from weightsmith.sidefiles import CONFIG, TOKENIZER_CONFIG, SideFiles
from weightsmith.storage.locate import locate
from weightsmith.tokenizer.vocabulary import VOCABULARY_FILES

Location = str | os.PathLike[str]

# Asked in this order; the last takes whatever is left.
FORMATS = ("delta", "deepspeed", "paddle", "gguf", "huggingface")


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
    folder, entry = locate(location, stream=stream)
    lent = None if config is None else open_side_files(config)
    request = Request(folder, entry, adapter, lent.files if lent else None, layout)
    format = next(name for name in FORMATS if import_format(name).recognises(request))
    checkpoint = import_format(format).read(request)
    checkpoint = replace(checkpoint, history=replace(list_origins(checkpoint.history)[0], format=format))
    if lent is None:
        return checkpoint
    inputs = {"weights": checkpoint, "config": lent}
    return checkpoint.with_note(f"config and tokenizer from {lent.name}").with_step("open", {}, inputs)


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
    origin = Origin(folder.name, folder.commit, folder.path, side_files_by_name=files, files_left_out=rules)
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
    return plain if stored.kind is Kind.ADAPTER else without_shared_head(plain)
