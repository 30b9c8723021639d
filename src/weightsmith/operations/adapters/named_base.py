"""Whether a base has the weights that an adapter was trained on, from what is on this machine already."""

import os
import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.ancestors import get_ancestors, list_entries
from weightsmith.formats.registry import normalise_checkpoint, open_stored
from weightsmith.history import Note, Origin
from weightsmith.kernels.dtypes import FLOAT64
from weightsmith.naming.matching import match_names
from weightsmith.operations.adapters.dialects import import_dialect
from weightsmith.storage.hub_ids import parse_repository_id
from weightsmith.storage.local import LocalFile
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.tensor import Tensor

SAMPLE_SIZE = 1024  # values of each tensor

_KEEP_WEIGHTS = ("convert", "resize-vocab", "open")  # operations
_TUNED = {"instruct", "chat", "it"}
# What mirrors and quantised copies add to a model's name, and the words for one that is not tuned.
_IDLE_WORD = re.compile(r"hf|meta|unsloth|bnb|[48]bit|(b|f|fp|bf|nf|int)(4|8|16|32)|sharded|safetensors|base|pt")


def compare_with_named_base(base: Checkpoint, adapter: Checkpoint) -> Note | None:
    """Return a warning if the adapter names another model, or a routine note if there is no telling."""
    unchecked = Note(f"not checked that {base.name} has the weights that {adapter.name} was trained on")
    try:
        named = import_dialect(adapter).find_base_name(adapter)
    except WeightsmithError:  # it is not on this machine
        return unchecked
    if not named:
        return None
    is_same = None
    if isinstance(base.history, Origin):  # sampling a computed model could take as long as saving it
        is_same = _compare_weights(base, base.history, named)
        if is_same is None:
            is_same = _compare_names(base.history, named)
    if is_same:
        return None
    shown = (named if parse_repository_id(named) else PureWindowsPath(named).name,)  # notes name no path
    if _is_folded(named, base) != bool(base.basis):
        text = (
            f"only one of {base.name} and the base that {adapter.name} names has folded scales, as AWQ leaves them, "
            "so the adapter's effect will be off; merge it into the model that it was trained on"
        )
        return Note(text, shown, warning=True)
    if is_same is None:
        return Note(f"{unchecked.text}; it names", shown)
    return Note(f"{base.name} is another model than the base that {adapter.name} names", shown, warning=True)


def _is_folded(named: str, base: Checkpoint) -> bool:
    """Look at the model if it is on this machine, or else at its name. With no sign, take it to be as the base."""
    with suppress(WeightsmithError, OSError, ValueError):
        if path := _find_locally(named):
            return bool(normalise_checkpoint(open_stored(path)).basis)
    is_another_release = parse_repository_id(named) and not named.partition("@")[0].endswith(base.name)
    return "awq" in re.split(r"[\W_]", PureWindowsPath(named).name.lower()) or (
        bool(base.basis) and not is_another_release
    )


def _compare_weights(base: Checkpoint, origin: Origin, named: str) -> bool | None:
    """Compare a sample of each tensor, if both models are on this machine. For quantised ones, go by the record."""
    with suppress(WeightsmithError, OSError, ValueError):  # the name may lead to anything
        if not (path := _find_locally(named)):
            return None
        if path.resolve() == origin.path:
            return True
        other = match_names(normalise_checkpoint(open_stored(path)).expect(Kind.WEIGHTS), base)
        pairs = [(tensor, other.tensors[name]) for name, tensor in base.tensors.items() if name in other.tensors]
        if comparable := [pair for pair in pairs if all(map(_is_stored_locally, pair))]:
            rest_differs = len(comparable) < len(pairs) and _was_computed_from(origin, named)
            return not rest_differs and all(_start_alike(*pair) for pair in comparable)
    return None


def _find_locally(named: str) -> Path | None:
    if os.path.exists(path := os.path.expanduser(named)):
        return Path(path)
    if hub_id := parse_repository_id(named):
        from weightsmith.storage.hub import find_in_cache

        return find_in_cache(hub_id.repository, hub_id.revision)
    return None


def _is_stored_locally(tensor: Tensor) -> bool:
    return isinstance(tensor, Stored) and isinstance(tensor.source, LocalFile) and tensor.is_float


def _start_alike(first: Tensor, second: Tensor) -> bool:
    """Compare the start of the first row, which resizing a vocabulary leaves as it is."""
    if len(first.shape) != len(second.shape):
        return False
    lengths = [min(*sizes, SAMPLE_SIZE) for sizes in zip(first.shape, second.shape, strict=True)]
    box = (*(slice(0, min(length, 1)) for length in lengths[:-1]), *(slice(0, length) for length in lengths[-1:]))
    samples = first.read(box, FLOAT64), second.read(box, FLOAT64)
    if first.dtype == second.dtype:
        return np.array_equal(*samples, equal_nan=True)
    return np.allclose(*samples, rtol=2**-7, atol=2**-24, equal_nan=True)  # the rounding of bfloat16 and float16


def _compare_names(base: Origin, named: str) -> bool | None:
    """Judge by the names and commits of the base and of the models in its record."""
    named, _, revision = named.partition("@")
    copies, _ = _split_lineage(base)
    repositories = {name.lower(): commit for name, commit in copies.items() if commit}
    if commit := repositories.get(named.lower()):
        return True if commit.startswith(revision) else None  # most commits leave the weights alone
    wanted, spellings = _split_name(named), list(map(_split_name, copies))
    if wanted in spellings:
        return None
    is_other_repository = bool(repositories and parse_repository_id(named))
    is_other_variant = any(words ^ wanted <= _TUNED for words in spellings)
    return False if _was_computed_from(base, named) or is_other_repository or is_other_variant else None


def _was_computed_from(base: Origin, named: str) -> bool:
    wanted, (copies, ancestors) = _split_name(named.partition("@")[0]), _split_lineage(base)
    return wanted in map(_split_name, ancestors) and wanted not in map(_split_name, copies)


def _split_lineage(base: Origin) -> tuple[dict[str, str], dict[str, str]]:
    """Return the commits, by name, of the models that have the base's weights, and of those it was computed from."""
    copies: dict[str, str] = {base.name: base.commit or ""}
    ancestors: dict[str, str] = {}
    models = copies
    for entry in reversed(list_entries(base.record.get("history"), get_ancestors(base.record))):
        if not isinstance(entry, dict):
            continue
        if "operation" in entry and entry["operation"] not in _KEEP_WEIGHTS:
            models = ancestors
        elif "name" in entry and not models.get(name := str(entry["name"])):
            models[name] = str(entry.get("commit") or "")
    return copies, ancestors


def _split_name(name: str) -> set[str]:
    words = re.split(r"[-_ ]+", PureWindowsPath(name).name.lower())  # either slash may end a folder
    return {word for word in words if not _IDLE_WORD.fullmatch(word)}
