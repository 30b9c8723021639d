"""Finding the settings that contradict a model's tensors."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.expected import read_entry
from weightsmith.naming.loading import LoadingInfo, predict_loading
from weightsmith.naming.structure import LAYER_COUNTS, Structure
from weightsmith.operations.recipes.restacking import DENSE_COUNTS

_SIZES = ("_size", "_dim", "n_embd", "d_model")  # endings of keys
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


def check_settings(
    before: Checkpoint, after: Checkpoint, alone: Mapping[str, Checkpoint], settings: Mapping[str, Any]
) -> None:
    """Refuse settings that bring new faults. `alone` has the model with each setting by itself, to tell which did."""
    known = set(_list_faults(before, before))

    def list_new_faults(model: Checkpoint) -> list[str]:
        return [fault for fault in _list_faults(model, before) if fault not in known]

    if faults := list_new_faults(after):
        keys = [key for key, model in alone.items() if list_new_faults(model)] or list(alone)
        stated = abridge(f"{key}={json.dumps(settings[key]):.60}" for key in keys)
        counts_layers = any(key.rpartition(".")[2] in LAYER_COUNTS for key in keys)
        advice = "Choose layers with `layers`." if counts_layers else "Leave it out, or give a value that fits."
        advice = "`weightsmith resize-vocab` changes the vocabulary." if "vocab_size" in keys else advice
        raise WeightsmithError(f"{stated} contradicts the tensors of {before.label}: {abridge(faults, 3)}. {advice}")


def _predict(model: Checkpoint) -> LoadingInfo | None:
    """Spell out the usual head_dim, without which the table gives attention no shapes.

    Where the default is another, this finds the same faults before and after a harmless setting, and they cancel.
    """
    files = model.files
    width, heads = files.setting("hidden_size"), files.setting("num_attention_heads")
    if files.setting("head_dim") is None and isinstance(width, int) and isinstance(heads, int) and heads:
        files = files.with_setting("head_dim", width // heads)
    return predict_loading({name: tensor.shape for name, tensor in model.tensors.items()}, files.config)


def _list_faults(model: Checkpoint, before: Checkpoint) -> Iterator[str]:
    if info := _predict(model):
        yield from map(str, info.mismatched_keys)
        yield from (f"{name} would be missing" for name in info.missing_keys)
    named = Structure(model).architecture
    if named.is_known and (entry := read_entry(named.model_class or "")) and entry["types"][""] != named.model_type:
        yield f"they are those of {named.model_class}, which is no class of {named.model_type}"
    yield from _compare_sections(model, before.files.config, model.files.config, guess_sizes=not info)
    yield from _compare_experts(model)
    if info:
        yield from (f"{name} would not be loaded" for name in info.unexpected_keys)
        yield from _list_lost(info, before)


def _list_lost(info: LoadingInfo, before: Checkpoint) -> Iterator[str]:
    """List the parameters that a setting switches off, such as biases, or leaves without a size."""
    if (earlier := _predict(before)) and earlier.model.model_class == info.model.model_class:
        for name, shape in earlier.shapes.items():
            if name in earlier.loaded and name not in info.shapes:
                yield f"{name} would not be loaded"
            elif shape and (now := info.shapes.get(name)) and now.count(None) > shape.count(None):
                yield f"the config would not give the size of {name}"


def _compare_experts(model: Checkpoint) -> Iterator[str]:
    """Check which layers have experts, and how many a token uses. The table leaves both to the tensors."""

    def read_number(*keys: str) -> int:
        return next((value for value in map(model.files.setting, keys) if type(value) is int), 0)

    if 0 < (count := read_number(*_EXPERT_COUNTS)) < read_number("num_experts_per_tok"):
        yield f"a layer has only {count} experts"
    structure, listed = Structure(model), model.files.setting("mlp_only_layers")
    stack, step = structure.find_main_stack(), read_number("decoder_sparse_step") or 1
    for number, names in structure.stacks[stack].items() if stack and count else ():
        is_dense = number < read_number(*DENSE_COUNTS) or (isinstance(listed, list) and number in listed)
        has_experts = any("experts." in name for name in names)
        if has_experts == bool(is_dense or (number + 1) % step):
            yield f"layer {number} has {'experts' if has_experts else 'no experts'}"


def _compare_sections(
    model: Checkpoint, old: Mapping[str, Any], new: Mapping[str, Any], guess_sizes: bool
) -> Iterator[str]:
    """Look at what needs no knowledge of the architecture: counts of layers, and sizes that the tensors showed."""
    sizes = list({size for tensor in model.tensors.values() for size in tensor.shape})
    for key, value in new.items():
        was = old.get(key)
        if isinstance(value, dict) and isinstance(was, dict):
            yield from _compare_sections(model, was, value, guess_sizes)
        elif value != was and key in LAYER_COUNTS:
            counts = [len(layers) for layers in Structure(model).stacks.values()]
            if was in counts and value not in counts:
                yield f"they have {was} layers"
        elif guess_sizes and key.endswith(_SIZES) and was in sizes and value not in sizes:
            yield f"they have axes of {was}, and none of {value}"
    types, count = new.get("layer_types"), new.get(LAYER_COUNTS[0])
    if isinstance(types, list) and count is not None and len(types) != count:
        yield f"layer_types has {len(types)} entries for {count} layers"
    if isinstance(types, list) and "sliding_attention" in types and new.get("sliding_window", 0) is None:
        yield "layer_types has sliding_attention, which needs a window"
