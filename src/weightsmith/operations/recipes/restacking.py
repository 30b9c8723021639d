"""Making the config describe layers that were restacked."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.layers import TEXT, Position
from weightsmith.naming.structure import LAYER_COUNTS, Structure
from weightsmith.sidefiles import CONFIG, TEXT_SECTIONS, SideFiles

LayerSources = Sequence[tuple[Structure, int]]  # for each new layer, the model and the layer that it is like

_SECTIONS = {TEXT: TEXT_SECTIONS, "vision_tower": ("vision_config",), "audio_tower": ("audio_config",)}
_NUMBER_LISTS = re.compile(r"(mlp_only|cross_attention|moe|full_attn)_layers|\w*(_idxs|_indices|_indexes|layer_ids)")
_NOT_PER_LAYER = re.compile(r"token|architectures|section|image_|suppress|limit|range")
_PERIODS = re.compile(r"\w*(layer|attn|attention|sparse)\w*_(period|interval|freq|step|every_n_layers)")
_LISTED_AS = {
    **dict.fromkeys(("full_attention_interval", "global_attn_every_n_layers"), "layer_types"),
    "no_rope_layer_interval": "no_rope_layers",
    "interleave_moe_layer_step": "moe_layers",
}
DENSE_COUNTS = ("first_k_dense_replace", "num_dense_layers", "moe_layer_start_index")
_TIED_TO_NUMBERS = ("is_encoder_decoder", "num_kv_shared_layers", "hidden_size_per_layer_input")
_USUAL_PERIODS = {"gemma2": 2, "gemma3_text": 6, "cohere2": 4}  # of full attention, where the config is silent


def update_layer_settings(result: Checkpoint, primary: Structure, module: str, sources: LayerSources) -> Checkpoint:
    stack = primary.find_main_stack(module)
    assert stack
    count = primary.depths[stack]
    rearranged = _find_rearranged(Structure(result), primary, stack, len(sources))
    is_in_place = [number for _, number in sources] == list(range(count))
    if CONFIG not in result.files or (is_in_place and all(model is primary for model, _ in sources)):
        return result
    config = result.files.json(CONFIG)
    section = _find_section(config, module)
    settings = {m: _read_settings(m.files, module, m.depths[stack]) for m in {primary, *dict(sources)}}
    _check_numbers_can_change({**config, **settings[primary]}, sources, primary.checkpoint.label)
    changes = dict.fromkeys(
        [key for key in LAYER_COUNTS if section.get(key) == count] or LAYER_COUNTS[:1], len(sources)
    )
    changed: dict[str, Any] = {
        key: new
        for key, old in settings[primary].items()
        if (new := _move_setting(key, old, count, [(settings[m].get(key, old), n) for m, n in sources])) is not None
    }
    if rearranged and not changed and not any(map(_PERIODS.fullmatch, section)):
        raise WeightsmithError(
            f"{primary.checkpoint.label} has layers of several kinds, and weightsmith finds no setting that says "
            f"which is which. The new order puts another kind at layer {rearranged[0]}."
        )
    changed = {key: value for key, value in (changes | changed).items() if value != section.get(key)}
    section |= changed
    result = replace(result, files=result.files.with_json(CONFIG, config))
    return result.with_note(f"{stack} now has {len(sources)} layers; set in {CONFIG}", changed)


def _check_numbers_can_change(settings: Mapping[str, Any], sources: LayerSources, label: str) -> None:
    """Refuse to move layers whose kind the config ties to their number, as a period without `layer_types` does."""
    shifts = {new - old for new, (_, old) in enumerate(sources)} - {0}
    for key, value in settings.items() if shifts else ():
        if key in _TIED_TO_NUMBERS and value:
            raise WeightsmithError(f"The layers of {label} cannot be restacked: its config sets {key}.")
        is_period = (
            _PERIODS.fullmatch(key) and type(value) is int and value > 1 and not settings.get(_LISTED_AS.get(key, ""))
        )
        if is_period and any(shift % value for shift in shifts):
            raise WeightsmithError(f"{label} sets {key}, so its layers can move only by multiples of {value}.")


def _find_section(config: dict[str, Any], module: str) -> dict[str, Any]:
    inner = next((config[key] for key in _SECTIONS.get(module, ()) if isinstance(config.get(key), dict)), None)
    if inner is None and module != TEXT:
        return {}
    return config if inner is None else _find_section(inner, module) if module == TEXT else inner


def _read_settings(files: SideFiles, module: str, count: int) -> Mapping[str, Any]:
    """Read a module's settings, with `layer_types` spelt out where an older config leaves it to a rule."""
    section = _find_section(files.json(CONFIG), module)
    period = section.get("sliding_window_pattern") or _USUAL_PERIODS.get(section.get("model_type", ""))
    other = "sliding_attention"
    if "full_attention_interval" in section:
        period, other = section["full_attention_interval"], "linear_attention"
    if section.get("layer_types"):
        return section
    if isinstance(period, int):
        section["layer_types"] = [other if (number + 1) % period else "full_attention" for number in range(count)]
    elif section.get("use_sliding_window") and isinstance(full := section.get("max_window_layers"), int):
        section["layer_types"] = ["full_attention" if number < full else other for number in range(count)]
    return section


def _move_setting(key: str, old: Any, count: int, sources: Sequence[tuple[Any, int]]) -> Any:
    """Compute a setting from each new layer's old value and number, or return None if it is not about layers."""
    if isinstance(old, list) and _NUMBER_LISTS.fullmatch(key):
        return [new for new, (listed, number) in enumerate(sources) if number in (listed or ())]
    if key == "moe_layer_end_index" and old == count - 1:
        return len(sources) - 1
    if key in DENSE_COUNTS and isinstance(old, int):
        dense = [number < first_sparse for first_sparse, number in sources]
        if dense != sorted(dense, reverse=True):
            raise WeightsmithError(
                f"The new order puts a dense layer after one with experts, which {key} cannot express."
            )
        return sum(dense)
    is_pattern = isinstance(old, str) and key.endswith("_pattern")
    if (is_pattern or isinstance(old, list)) and len(old) == count and not _NOT_PER_LAYER.search(key):
        if not all(isinstance(values, type(old)) and number < len(values) for values, number in sources):
            raise WeightsmithError(f"The models' configs do not all have an entry of {key} for each layer.")
        picked = [values[number] for values, number in sources]
        return "".join(picked) if is_pattern else picked
    return None


def _find_rearranged(result: Structure, primary: Structure, stack: str, count: int) -> list[int]:
    """Find the layers that are unlike the primary model's of the same number. Each must be like some layer of it."""

    def shapes(model: Structure, number: int) -> frozenset[tuple[str, tuple[int, ...]]]:
        names = {rest: str(Position(stack, number, rest)) for rest in model.stacks.get(stack, {}).get(number, ())}
        tensors = {rest: model.tensors[name] for rest, name in names.items()}
        return frozenset((rest, t.shape) for rest, t in tensors.items() if not is_stale_buffer(names[rest], t))

    known = [shapes(primary, number) for number in range(primary.depths[stack])]
    layers = [shapes(result, number) for number in range(count)]
    for number, layer in enumerate(layers):
        if layer not in known:
            odd = sorted({rest for rest, _ in min((layer ^ other for other in known), key=len)})
            raise WeightsmithError(
                f"Layer {number} of the result is unlike every layer of {primary.checkpoint.label}, whose config it "
                f"would have. These tensors are missing, extra or of another shape: {abridge(odd)}."
            )
    return [number for number, layer in enumerate(layers) if layer != known[min(number, len(known) - 1)]]
