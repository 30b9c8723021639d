"""Finding the model's state dict among all that a trainer saved with it."""

import re
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge, make_choice_error
from weightsmith.formats.containers import pickles
from weightsmith.formats.containers.contents import Contents
from weightsmith.formats.containers.pickles import Blob, Opaque
from weightsmith.storage.source import Source
from weightsmith.tensors.tensor import Tensor

_WRAPPERS = ("state_dict", "model_state_dict", "module", "model")
_TRAINING_STATE = re.compile(r"optim|schedul|scaler|rng|random|loss|callbacks|loops|train_state|data_?loader")
_GATHER = "They are distributed in an unknown way. Gather each with `.full_tensor()`, and save again."


def take_state_dict(value: Any, source: Source, wanted: str | None = None) -> Contents:
    """Take the state dict out of any dicts around it. The keys that `wanted` names stay as a prefix of its names."""
    beside: dict[str, Any] = {}
    prefix, saved = "", value
    for _ in range(limits.PICKLE_NESTING.most):
        choice = (wanted or "").removeprefix(prefix).partition(".")[0] if prefix != f"{wanted}." else ""
        if not (wrapper := isinstance(value, dict) and _choose_wrapper(value, choice, source)):
            break
        others = {key: entry for key, entry in value.items() if key != wrapper and isinstance(key, str)}
        beside |= dict.fromkeys(others) if wrapper == choice else others  # the user knows of these
        prefix += f"{wrapper}." if wrapper == choice else ""
        value = value[wrapper]
    entries: dict[Any, Any] = value if isinstance(value, dict) else {None: value}
    beside |= {key: entry for key, entry in entries.items() if isinstance(entry, dict) and _is_training_state(key)}
    tensors: dict[str, Tensor] = {k: v for k, v in entries.items() if isinstance(k, str) and isinstance(v, Tensor)}
    limits.TENSORS.check(len(tensors), source.label)
    others = {key: entry for key, entry in entries.items() if key not in tensors and beside.get(key, ...) is not entry}
    names = [key for key in others if isinstance(key, str)]
    if _may_hold(others, Tensor | pickles.Persistent, source):
        classes = [inner.name for inner in pickles.walk(others, source) if isinstance(inner, Opaque)]
        is_sharded = any(name.startswith("torch.distributed.") for name in classes)
        raise WeightsmithError(
            f"{source.label} keeps tensors inside other objects ({abridge(names) or _name_type(value)}), "
            f"so it is not a plain state dict. {_GATHER if is_sharded else 'Save `model.state_dict()` instead.'}"
        )
    unread = [key for key, entry in beside.items() if not _is_training_state(key) and _may_hold(entry, Tensor, source)]
    unread += [key for key in names if _may_hold(others[key], Opaque | Blob | float, source)]
    ignored = [key for key in (*beside, *names) if key not in unread]
    named = {prefix + name: tensor for name, tensor in tensors.items()}
    return Contents(named, ignored=ignored, unread=unread, is_nested=value is not saved)


def _choose_wrapper(entries: dict[Any, Any], choice: str, source: Source) -> str | None:
    """Choose the entry that leads to the state dict: the user's, one with a usual name, or the only one that can."""
    if named := next((key for key in (choice, *_WRAPPERS) if key and isinstance(entries.get(key), dict)), None):
        return named
    if any(isinstance(entry, Tensor) and entry.shape for entry in entries.values()):  # more than a step counter
        return None
    nested = {key: entry for key, entry in entries.items() if isinstance(key, str) and isinstance(entry, dict)}
    candidates = {key: entry for key, entry in nested.items() if not _is_training_state(key)}
    limits.MODELS.check(len(candidates), source.label)
    models = [key for key, entry in candidates.items() if _may_hold(entry, Tensor, source)]
    if len(models) > 1:
        raise make_choice_error(source.label, "models", models)
    return models[0] if models else None


def _is_training_state(key: Any) -> bool:
    return isinstance(key, str) and bool(_TRAINING_STATE.search(key))


def _may_hold(value: Any, kind: Any, source: Source) -> bool:
    return any(isinstance(inner, kind) for inner in pickles.walk(value, source))


def _name_type(value: Any) -> str:
    return (isinstance(value, Opaque) and value.name) or type(value).__name__
