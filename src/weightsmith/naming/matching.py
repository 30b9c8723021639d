"""Finding the same tensor under different names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.experts import find_experts
from weightsmith.naming.key_mapping import KeyMapping, list_key_mappings
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import Structure
from weightsmith.tensors.tensor import Tensor

# What torch.compile, FSDP and activation checkpointing put anywhere in a name.
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_DATA_PARALLEL = "module."
_MOST_PREFIXES = 16  # to try, which keeps a flat namespace from costing its square

PrefixChange = tuple[str, str]  # the prefix to remove, and the one to add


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


def find_prefix_change(old: str, new: str) -> PrefixChange | None:
    """Find the change that turns one module's name into another's by only adding, removing or reordering wrappers."""
    before, after = (module.split(".") if module else [] for module in (old, new))
    if not (set(before) <= set(after) or set(after) <= set(before)):
        return None
    while before and after and before[-1] == after[-1]:
        before, after = before[:-1], after[:-1]
    return "".join(f"{part}." for part in before), "".join(f"{part}." for part in after)


def match_names(model: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """Store the model's tensors as the reference stores them: under its names, with experts fused or separate.

    Tensors are paired by their stored names, then by their names in transformers, and heads by their role.
    """
    tensors, wanted = dict(model.tensors), reference.tensors
    for model_config, reference_config in (({}, {}), (model.files.config, reference.files.config)):
        if tensors.keys() <= wanted.keys() or wanted.keys() <= tensors.keys():
            break
        sources = _list_views({n: t for n, t in tensors.items() if n not in wanted}, Architecture(model_config))
        targets = _list_views({n: t for n, t in wanted.items() if n not in tensors}, Architecture(reference_config))
        for name, target_name in _pair_names(sources, targets, model, reference).items():
            source, target = sources[name], targets[target_name]
            if all(n in tensors for n in source.names) and not any(n in tensors for n in target.names):
                tensor = source.gather(tensors)
                if len(target.names) == 1 or tensor.shape == target.gather(wanted).shape:
                    tensors |= {stored: share(tensor) for stored, share in target.scatter(wanted)}
                    for stored in source.names:
                        del tensors[stored]
    if not tensors.keys() <= wanted.keys() and (head := find_roles(tensors).head) and head not in wanted:
        structure = Structure(reference)
        loaded = structure.loaded_tensors if structure.architecture.is_known else wanted
        if (name := find_roles(loaded).head or head) not in tensors:
            tensors[name] = tensors.pop(head)
    matched = sorted(model.tensors.keys() - tensors.keys())
    return replace(model, tensors=tensors).with_note(f"names in {model.name} matched to {reference.name}", matched)


def _list_views(tensors: Mapping[str, Tensor], architecture: Architecture) -> KeyMapping:
    """Map the tensors to parameters. Fused experts come last, so that separate ones pair with each other first."""
    views = next(list_key_mappings(tensors, architecture, None)) | find_experts(tensors)
    return {name: view for name, view in views.items() if not (view.unsupported or view.chunk) and view.fits(tensors)}


def _pair_names(
    sources: Collection[str], targets: Collection[str], model: Checkpoint, reference: Checkpoint
) -> dict[str, str]:
    """Pair equal names, and those that differ by the base model's prefix or by where the language model lies."""

    def pair(change: PrefixChange) -> dict[str, str]:
        moved = {name: change[1] + name.removeprefix(change[0]) for name in sources if name.startswith(change[0])}
        return {name: new for name, new in moved.items() if new in targets}

    changes = [*((prefix, "") for prefix in _list_prefixes(sources)), *(("", p) for p in _list_prefixes(targets))]
    # A prefix is only believed when it alone explains most of a model.
    most = min(len(model.tensors), len(reference.tensors)) / 2
    if len(believed := [pairs for pairs in map(pair, changes) if len(pairs) > most]) == 1:
        return pair(("", "")) | believed[0]
    old, new = Structure(model).find_main_stack(), Structure(reference).find_main_stack()
    change = find_prefix_change(old, new) if old and new else None
    return pair(("", "")) | (pair(change) if change else {})


def _list_prefixes(names: Collection[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in sorted(names))
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]
