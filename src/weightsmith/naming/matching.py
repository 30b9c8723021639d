"""Finding the same tensor under different names."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from itertools import product

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.experts import find_experts, find_orientations
from weightsmith.naming.key_mapping import KeyMapping, list_key_mappings, may_store_transposed
from weightsmith.naming.layers import find_position
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import Structure
from weightsmith.tensors.products import swap_last_axes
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
    changed = [(old, new) for old, new in names.items() if old != new]
    if not changed:
        return checkpoint
    tensors = {names.get(name, name): tensor for name, tensor in checkpoint.tensors.items()}
    if len(tensors) < len(checkpoint.tensors):
        counts = Counter(names.get(name, name) for name in checkpoint.tensors)
        twice = abridge(name for name, count in counts.items() if count > 1)
        raise WeightsmithError(f"{checkpoint.label} holds two tensors for each of these names: {twice}.")
    return replace(checkpoint, tensors=tensors).with_renaming(rule, changed)


def take_out_model(checkpoint: Checkpoint, names: Mapping[str, str], rule: str) -> Checkpoint:
    """Rename these tensors, and leave out the others, which belong to what was wrapped around them."""
    inner = rename_tensors(
        replace(checkpoint, tensors={n: checkpoint.tensors[n] for n in names}), names, "taken out of a wrapper"
    )
    inner = inner if inner.tensors.keys() <= checkpoint.tensors.keys() else inner.with_headline(rule)
    outside = [name for name in checkpoint.tensors if name not in names]
    return inner.with_warning(f"left out of {checkpoint.name}, since they lie outside the model", outside)


def find_prefix_change(old: str, new: str) -> PrefixChange | None:
    """Find the change that turns one module's name into another's by only adding, removing or reordering wrappers."""
    before, after = (module.split(".") if module else [] for module in (old, new))
    if not (set(before) <= set(after) or set(after) <= set(before)):
        return None
    while before and after and before[-1] == after[-1]:
        before, after = before[:-1], after[:-1]
    return "".join(f"{part}." for part in before), "".join(f"{part}." for part in after)


def match_names(model: Checkpoint, reference: Checkpoint) -> Checkpoint:
    """Store the model's tensors as the reference stores them: under its names, with experts laid out alike.

    Tensors are paired by their stored names, then by their names in transformers, and heads by their role.
    """
    tensors, wanted = dict(model.tensors), reference.tensors
    renamed: list[tuple[str, str]] = []
    may_transpose = any(may_store_transposed(Architecture(side.files.config)) for side in (model, reference))
    is_transposed = find_orientations(tensors) if may_transpose else {}
    for model_config, reference_config in (({}, {}), (model.files.config, reference.files.config)):
        if tensors.keys() <= wanted.keys() or wanted.keys() <= tensors.keys():
            break
        sources = _list_views({n: t for n, t in tensors.items() if n not in wanted}, Architecture(model_config))
        targets = _list_views({n: t for n, t in wanted.items() if n not in tensors}, Architecture(reference_config))
        for name, target_name in _pair_names(sources, targets, model, reference).items():
            source, target = sources[name], targets[target_name]
            if all(n in tensors for n in source.names) and not any(n in tensors for n in target.names):
                tensor = source.gather(tensors)
                if target.stacked and is_transposed.get(source.names[0]):
                    tensor = swap_last_axes(tensor)
                if len(target.names) == 1 or tensor.shape == target.gather(wanted).shape:
                    tensors |= {stored: share(tensor) for stored, share in target.scatter(wanted)}
                    renamed += product(source.names, target.names)
                    for stored in source.names:
                        del tensors[stored]
    unmatched = {name: tensors[name] for name in tensors.keys() - wanted.keys()}
    if find_roles(unmatched).head and (head := Structure(model).ties.head) and head in unmatched:
        structure = Structure(reference)
        loaded = structure.loaded_tensors if structure.architecture.is_known else wanted
        if (name := Structure(replace(reference, tensors=loaded)).ties.head or head) not in tensors:
            tensors[name] = tensors.pop(head)
            renamed.append((head, name))
    found, needed = (find_orientations(side) if may_transpose else {} for side in (tensors, wanted))
    turned = {name: swap_last_axes(tensors[name]) for name in found if found[name] != needed.get(name, found[name])}
    matched = sorted(pair for pair in renamed if pair[0] not in tensors)
    result = replace(model, tensors=tensors | turned)
    result = result.with_renaming(f"names in {model.name} matched to {reference.name}", matched)
    return result.with_note(f"experts in {model.name} transposed to match {reference.name}", turned)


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
    believed = {change: pairs for change in changes if len(pairs := pair(change)) > most}
    equal = pair(("", ""))
    if len(believed) > 1:  # towers of one design, of which only the config can name the right one
        named = [(old, new) for old, new in believed if _is_named_by(new, model) or _is_named_by(old, reference)]
        return equal | believed[named[0]] if len(named) == 1 else equal
    if believed or _list_places(sources).isdisjoint(_list_places(targets)):
        return equal | next(iter(believed.values()), {})
    main_change, other_changes = _list_stack_changes(Structure(model), Structure(reference))
    pairs = pair(main_change) if main_change else {}
    return equal if any(len(pair(change)) > len(pairs) / 2 for change in other_changes) else equal | pairs


def _is_named_by(prefix: str, model: Checkpoint) -> bool:
    """Tell whether the prefix is the model's own, as `vision_model.` is that of the type `clip_vision_model`."""
    architecture = Architecture(model.files.config)
    return bool(prefix) and (prefix == f"{architecture.prefix}." or f"{architecture.model_type}.".endswith(prefix))


def _list_places(names: Collection[str]) -> set[tuple[int, str]]:
    """List where the names lie within their stacks, which no change of prefix alters."""
    return {(position.layer, position.rest) for position in map(find_position, names) if position}


def _list_stack_changes(model: Structure, reference: Structure) -> tuple[PrefixChange | None, list[PrefixChange]]:
    """Find the change between the main stacks, and those that would pair either of them with another stack."""
    old, new = model.find_main_stack(), reference.find_main_stack()
    if not (old and new):
        return None, []
    others = [find_prefix_change(old, stack) for stack in reference.stacks if stack != new]
    others += [find_prefix_change(stack, new) for stack in model.stacks if stack != old]
    return find_prefix_change(old, new), [change for change in others if change][:_MOST_PREFIXES]


def _list_prefixes(names: Collection[str]) -> list[str]:
    counts = Counter(name.partition(".")[0] + "." for name in sorted(names))
    return [prefix for prefix, _ in counts.most_common(_MOST_PREFIXES)]
