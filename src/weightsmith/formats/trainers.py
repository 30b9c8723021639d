"""What the saves of parallel trainers share: the files around them, and what they may lack."""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.contents import Contents
from weightsmith.formats.file_roles import TRAINING_STATE, sort_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.shards import WeightFiles
from weightsmith.naming.peft import ADAPTER_CONFIG, holds_adapter, holds_base
from weightsmith.naming.roles import find_roles
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import Folder

_GATHERED = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def has_gathered_weights(folder: Folder) -> bool:
    return any(map(_GATHERED.fullmatch, folder.names))


def make_missing_error(label: str, names: list[str]) -> WeightsmithError:
    return WeightsmithError(
        f"{label} lacks {abridge(names)}. If the job ran on several machines, copy in the files of each."
    )


def check_ranks_alike(label: str, names: Sequence[str], ranks: Sequence[Contents]) -> None:
    """Refuse the files of tensor-parallel ranks unless each has the same keys, shapes and dtypes."""
    outlines = [{(key, t.dtype, t.shape) for key, t in contents.tensors.items()} for contents in ranks]
    for name, outline in zip(names, outlines, strict=True):
        if differing := sorted({key for key, _, _ in outline ^ outlines[0]}):
            raise WeightsmithError(
                f"In {label}, {name} and {names[0]} differ in their keys, shapes or dtypes: "
                f"{abridge(differing)}. Are they from different saves?"
            )


def assemble_save(request: Request, weights: WeightFiles, state: Collection[str], is_inside: bool) -> Checkpoint:
    """Make an ordinary checkpoint, with the config and tokenizer that lie beside the save.

    `state` names further files of training state. `is_inside` says that the user named a folder within the trainer's.
    """
    folder = request.folder
    has_adapter = holds_adapter(weights.tensors) or (
        ADAPTER_CONFIG in folder.names and all(name.startswith("base_model.") for name in weights.tensors)
    )
    also = [ADAPTER_CONFIG] if has_adapter else []
    files = sort_files(folder, {*weights.sources, *state}, also)
    files.left_out |= {name: TRAINING_STATE for name in state if name not in weights.sources}
    if is_inside and folder.path:
        files.side_files |= sort_files(LocalFolder(folder.path.parent), also=also).side_files
    kind = Kind.ADAPTER if has_adapter and not holds_base(weights.tensors) else Kind.WEIGHTS
    return assemble(request, weights, files, kind, "huggingface")


def with_rows_stated(model: Checkpoint, rows: int | None = None) -> Checkpoint:
    """Raise vocab_size to the saved rows, since the config is often from before training added tokens."""
    stated, rows = model.files.setting("vocab_size"), find_roles(model.tensors).rows if rows is None else rows
    if not isinstance(stated, int) or stated >= rows:
        return model
    text = f"vocab_size is now {rows:,}, as in the save, instead of {stated:,}; check that the tokenizer fits"
    return replace(model, files=model.files.with_vocab_size(stated, rows)).with_warning(text)
