"""Checking that the experts' models fit the base."""

from collections.abc import Collection

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import LineUp
from weightsmith.alignment.side_files import warn_of_other_settings
from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.layers import find_position
from weightsmith.naming.structure import Structure
from weightsmith.tokenizer.vocabulary import Vocabulary, is_reserved, read_vocabulary


def check_sources(result: Checkpoint, line_up: LineUp, mlp_names: Collection[str]) -> Checkpoint:
    """Refuse models whose layers or vocabulary are not the base's, and note the differences that do no harm."""
    fates, base = Fates(), line_up.primary
    for index, model in enumerate(line_up.models[1:], 1):
        other = model.checkpoint
        _check_layers(line_up, index, fates)
        _check_vocabulary(base, model, fates)
        ours, theirs = (side.files.setting("hidden_act") or "silu" for side in (base, other))
        if other.files.config and ours != theirs:
            fates.reject(f"{other.label} has another hidden_act than the base", str(theirs))
        before = other.history.checks.baseline or {}  # of a model that an adapter was merged into, for example
        rule = f"an expert gives only its MLPs, so its changes to these in {other.name} are lost"
        for name in (
            n for n, tensor in other.tensors.items() if n not in mlp_names and before.get(n, tensor) != tensor
        ):
            fates.record(rule, name, warning=True)
        result = warn_of_other_settings(result, base.checkpoint, other)
    return fates.close(result, "Each expert must be a fine-tune of the base_model, or of the model that it came from.")


def _check_layers(line_up: LineUp, index: int, fates: Fates) -> None:
    label = line_up.models[index].checkpoint.label
    for name, column in line_up.columns.items():
        ours, theirs = column.tensors[0], column.tensors[index]
        if not find_position(name) or is_stale_buffer(name, column.present[0]):
            continue
        if ours and theirs and ours.shape != theirs.shape:
            shapes = f"{name} {list(theirs.shape)} instead of {list(ours.shape)}"
            fates.reject(f"{label} has other shapes than the base", shapes)
        elif ours and not theirs:
            fates.reject(f"{label} lacks tensors of the base", name)
        elif theirs and not ours:
            fates.reject(f"The base lacks tensors of {label}", name)


def _check_vocabulary(base: Structure, model: Structure, fates: Fates) -> None:
    """Let added tokens and padding differ, since an MLP sees no token."""
    label, ours, theirs = model.checkpoint.label, read_vocabulary(base.files), read_vocabulary(model.files)
    if not (ours and theirs):
        if model.roles.rows not in (0, base.roles.rows):
            sizes = f"{model.roles.rows:,} rows instead of {base.roles.rows:,}, and no tokenizer to compare by"
            fates.reject(f"{label} has another vocabulary than the base", sizes)
    elif ours is not theirs:
        for text in (*_list_own_tokens(theirs, ours), *_list_own_tokens(ours, theirs)):
            if text not in ours.added and text not in theirs.added:
                fates.reject(f"{label} has another vocabulary than the base; only one of them has", repr(text))
            elif text in theirs.ids:
                fates.record(f"tokens that {model.checkpoint.name} added, and the result lacks", text, warning=True)


def _list_own_tokens(vocabulary: Vocabulary, other: Vocabulary) -> list[str]:
    return [text for text in vocabulary.ids if text not in other.ids and not is_reserved(text)]
