"""The same tensor under different names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DATA_PARALLEL = "module."
_MOST_PREFIXES = 16  # to try, which keeps a flat namespace from costing its square
_OLD_NORM_NAMES = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}


def without_wrappers(checkpoint: Checkpoint) -> Checkpoint:
    names = {name: _WRAPPERS.sub("", name) if "_mod" in name else name for name in checkpoint.tensors}
    while all(name.startswith(_DATA_PARALLEL) for name in names.values()):
        names = {old: new.removeprefix(_DATA_PARALLEL) for old, new in names.items()}
    return rename_tensors(checkpoint, names, f"wrapper prefixes removed in {checkpoint.name}")


def rename_tensors(checkpoint: Checkpoint, names: Mapping[str, str], rule: str) -> Checkpoint:
    changed = [old for old, new in names.items() if old != new]
    if not changed:
        return checkpoint
    tensors = {names.get(name, name): tensor for name, tensor in checkpoint.tensors.items()}
    if len(tensors) < len(checkpoint.tensors):
        counts = Counter(names.get(name, name) for name in checkpoint.tensors)
        twice = abridge(name for name, count in counts.items() if count > 1)
        raise WeightsmithError(f"{checkpoint.label} holds two tensors for each of these names: {twice}.")
    return replace(checkpoint, tensors=tensors).with_note(rule, changed)


def match_names(checkpoint: Checkpoint, model: Checkpoint) -> Checkpoint:
    """Take the model's spelling where the two differ by the base-model prefix or by old LayerNorm names."""
    strays = checkpoint.tensors.keys() - model.tensors.keys()
    vacant = {_modernise(name): name for name in model.tensors.keys() - checkpoint.tensors.keys()}
    if not strays or not vacant:
        return checkpoint

    def matches(remove: str, add: str) -> dict[str, str]:
        moved = {name: add + _modernise(name).removeprefix(remove) for name in strays if name.startswith(remove)}
        return {name: vacant[new] for name, new in moved.items() if new in vacant}

    best = matches("", "")
    moves = [*((prefix, "") for prefix in _list_prefixes(strays)), *(("", prefix) for prefix in _list_prefixes(vacant))]
    # A prefix is only believed when it alone explains most of a model.
    most = min(len(checkpoint.tensors), len(model.tensors)) / 2
    if len(believed := [found for move in moves if len(found := matches(*move)) > most]) == 1:
        best |= believed[0]
    return rename_tensors(checkpoint, dict(sorted(best.items())), f"names in {checkpoint.name} matched to {model.name}")


def _modernise(name: str) -> str:
    for old, new in _OLD_NORM_NAMES.items():
        if name.endswith(old):
            return name.removesuffix(old) + new
    return name


def _list_prefixes(names: Collection[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in sorted(names))
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]
