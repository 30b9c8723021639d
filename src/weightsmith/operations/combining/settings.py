"""The config, the tokenizer and the other files of a stacked adapter."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.alignment.settings import warn_of_other_config
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.operations.adapters.peft.unsloth import record_peft_layout
from weightsmith.operations.adapters.tokenizers import choose_vocabulary
from weightsmith.operations.combining.loras import MERGE_INSTEAD, Lora
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import have_equal_bytes
from weightsmith.tokenizer.chat import read_named_templates, with_template_of
from weightsmith.tokenizer.vocabulary import read_vocabulary

_TARGETING = ("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "target_parameters")
# These PEFT releases changed what the factors of embeddings and of experts mean.
_SCALES_EMBEDDINGS, _TURNS_EXPERTS = (0, 18), (0, 19, 0)


def with_side_files(result: Checkpoint, loras: Sequence[Lora], rank: int) -> Checkpoint:
    adapters = [lora.adapter for lora in loras]
    _check_weights_files(loras)
    files = {name: file for adapter in reversed(adapters) for name, file in adapter.files.items()}
    result = replace(result, files=SideFiles(files).with_json(ADAPTER_CONFIG, _build_config(loras, rank)))
    configured = [adapter for adapter in adapters if adapter.files.config]
    for other in configured[1:]:
        result = warn_of_other_config(result, configured[0], other)
    bases = {str(lora.config.get("base_model_name_or_path", str, "")).rstrip("/\\") for lora in loras} - {""}
    names = sorted({base.replace("\\", "/").rpartition("/")[2] for base in bases})  # notes name no path
    result = result.with_warning("the adapters name different bases", names if len(names) > 1 else ())
    return _with_tokenizer(result, [lora.adapter for lora in sorted(loras, key=lambda lora: lora.weight < 0)])


def _build_config(loras: Sequence[Lora], rank: int) -> dict[str, Any]:
    """Start from the first adapter's config. The scales are in the factors, so alpha equals the rank."""
    on_experts = [lora for lora in loras if lora.config.is_set("target_parameters")]
    config = record_peft_layout(loras[0].config) if on_experts else dict(loras[0].config.values)
    config |= {"r": rank, "lora_alpha": rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    config["init_lora_weights"] = True  # some ways to start need data, or an even rank
    if any(_read_targeting(lora) != _read_targeting(loras[0]) for lora in loras):
        layouts = {site.module: update.layout for lora in loras for site, update in lora.updates.items()}
        config |= {key: None for key in _TARGETING if key in config}
        config["target_modules"] = [module for module, layout in layouts.items() if not layout.parameters]
        if parameters := [name for layout in layouts.values() for name in layout.parameters]:
            config["target_parameters"] = parameters
    if saved := [name for lora in loras for name in lora.config.names("modules_to_save")]:
        config["modules_to_save"] = list(dict.fromkeys(saved))
    if len({lora.config.get("bias", str, "none") for lora in loras}) > 1:
        config["bias"] = "all"
    if any(lora.config.flag("fan_in_fan_out") for lora in loras):
        config["fan_in_fan_out"] = True
    outside = [lora for lora in loras if lora.touches_embeddings]
    _check_agree("peft_version", outside, lambda lora: lora.config.version >= _SCALES_EMBEDDINGS)
    _check_agree("peft_version", on_experts, lambda lora: lora.config.version >= _TURNS_EXPERTS)
    _check_agree("ensure_weight_tying", outside, lambda lora: lora.config.flag("ensure_weight_tying"))
    deciding = {"peft_version": on_experts or outside, "ensure_weight_tying": outside}
    for key in ("task_type", "trainable_token_indices"):
        deciding[key] = [lora for lora in loras if lora.config.is_set(key)]
        _check_agree(key, deciding[key], lambda lora, key=key: lora.config.values[key])  # type: ignore[misc]
    for key, holders in deciding.items():
        if holders and (value := holders[0].config.values.get(key)) != config.get(key):
            config[key] = value
    return config


def _read_targeting(lora: Lora) -> list[Any]:
    values = (lora.config.values.get(key) for key in _TARGETING)
    return [set(map(str, value)) if isinstance(value, list) else value for value in values]


def _check_agree(key: str, loras: Sequence[Lora], read: Callable[[Lora], object]) -> None:
    if other := next((lora for lora in loras if read(lora) != read(loras[0])), None):
        stated = (f"{lora.config.values.get(key)!r:.60} in {lora.adapter.label}" for lora in (loras[0], other))
        raise WeightsmithError(f"{key} is {' and '.join(stated)}, and one adapter cannot have both. {MERGE_INSTEAD}")


def _check_weights_files(loras: Sequence[Lora]) -> None:
    """Weights beside the adapters can be copied only if all have the same, and together count once."""

    def is_shared(name: str) -> bool:
        first, *others = (lora.adapter.files.get(name) for lora in loras)
        return first is not None and all(other is not None and have_equal_bytes(first, other) for other in others)

    is_mean = abs(sum(lora.weight for lora in loras) - 1) < 1e-9
    for lora in loras:
        names = filter(is_extra_weights, lora.adapter.files)
        if lost := [name for name in names if not (is_mean and is_shared(name))]:
            raise WeightsmithError(f"{lora.adapter.label} has trained weights in {abridge(lost)}. {MERGE_INSTEAD}")


def _with_tokenizer(result: Checkpoint, adapters: Sequence[Checkpoint]) -> Checkpoint:
    """Take the largest vocabulary and the first template, as merging the adapters would."""
    vocabularies = {adapter: vocabulary for adapter in adapters if (vocabulary := read_vocabulary(adapter.files))}
    if vocabularies:
        source, _ = choose_vocabulary(vocabularies)
        files = result.files.without(result.files.tokenizer).with_files(source.files.tokenizer)
        result = replace(result, files=files).with_note(f"tokenizer from {source.name}")
    if templates := {adapter: found for adapter in adapters if (found := read_named_templates(adapter.files))}:
        source, kept = next(iter(templates.items()))
        result = replace(result, files=with_template_of(result.files, source.files))
        differing = (adapter.name for adapter, other in templates.items() if other != kept)
        result = result.with_warning(f"these were trained with another chat template than {source.name}", differing)
    return result
