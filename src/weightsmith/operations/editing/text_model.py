"""Taking the language model out of one that also reads images or sound."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.experts import find_orientations
from weightsmith.naming.layers import TEXT, find_part
from weightsmith.naming.loading import predict_loading
from weightsmith.naming.matching import rename_tensors
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import TIE_SETTING, USUAL_HEAD, may_tie, resolve_weight_tying
from weightsmith.operations.adapters.tokenizers import PROCESSOR_FILES
from weightsmith.sidefiles import CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, SideFiles
from weightsmith.storage.source import memory_file
from weightsmith.tensors.products import swap_last_axes
from weightsmith.tokenizer.chat import read_chat_template


class Twin(NamedTuple):
    """The type that computes the same on text, where a language model's own type has no class with a head."""

    model_type: str
    rope_theta: float  # if the config is silent
    defaults: Mapping[str, Any]  # those that differ between the two types, and that no shape would reveal


# These have RoPE over time, height and width. On text all three are the token's position, which is ordinary RoPE.
_TWINS = {
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl"), Twin("qwen2", 1e6, {"rms_norm_eps": 1e-5})),
    "qwen3_vl": Twin("qwen3", 5e5, {}),
    "qwen3_vl_moe": Twin("qwen3_moe", 5e5, {"head_dim": 128, "num_experts_per_tok": 4, "norm_topk_prob": True}),
}
# Settings that these whole models do not apply to their logits, and their text models would.
_NOT_APPLIED: Mapping[str, Mapping[str, Any]] = {
    "cohere2_vision": {"logit_scale": 1.0},
    "gemma3": {"final_logit_softcapping": None},
}
_KEEP_WHOLE = "Keep the model whole; it takes text without images too."
_INHERITED = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "transformers_version")
_OTHER_SENSES = ("vision_", "image_", "video_", "audio_")  # prefixes of keys
_PROCESSOR_TEMPLATE = "chat_template.json"


def extract_text_model(model: Checkpoint) -> Checkpoint:
    model = resolve_weight_tying(model)
    structure = Structure(model)
    is_composite = structure.parts != [TEXT] or model.files.text_config is not model.files.config
    if not (stack := structure.find_main_stack()) or not is_composite or CONFIG not in model.files:
        raise WeightsmithError(f"{model.label} has no {CONFIG} with a text model beside other parts. Leave out `part`.")
    names = _name_text_tensors(structure, stack)
    config = _build_config(model, is_tied=USUAL_HEAD not in names.values() and may_tie(model))
    if structure.roles.embedding not in names:
        raise WeightsmithError(f"weightsmith finds no embedding beside {stack} in {model.label}. {_KEEP_WHOLE}")
    neutral = _NOT_APPLIED.get(structure.architecture.model_type, {})
    unapplied = {key: value for key, value in neutral.items() if config.get(key) != value}
    model = model.with_warning("turned off, since transformers did not apply them in the whole model", unapplied)
    config |= unapplied
    tensors = {name: model.tensors[name] for name in names}
    if str(model.files.text_config.get("model_type")).removesuffix("_text") in _TWINS:
        tensors |= {name: swap_last_axes(tensors[name]) for name, turn in find_orientations(tensors).items() if turn}
    others = [name for name in model.tensors if name not in names]
    result = replace(model, tensors=tensors, files=model.files.with_json(CONFIG, config))
    result = rename_tensors(result.with_note("left out, since they are not the text model's", others), names, "renamed")
    _check_loads(result)
    return _without_processor(result).with_headline("the model's class is now", config["architectures"])


def _name_text_tensors(structure: Structure, stack: str) -> dict[str, str]:
    """Map the language model's names to those that it has alone."""
    root = stack.removesuffix("decoder.layers") if stack.endswith(".decoder.layers") else stack[: stack.rfind(".") + 1]
    inside = (name for name in structure.tensors if name.startswith(root) and find_part(name) == TEXT)
    names = {name: f"model.{name.removeprefix(root)}" for name in inside}
    if head := structure.roles.head:
        stored = (head, head.removesuffix("weight") + "bias")
        names |= {name: f"lm_head.{name.rpartition('.')[2]}" for name in stored if name in structure.tensors}
    return names


def _build_config(model: Checkpoint, is_tied: bool) -> dict[str, Any]:
    whole, section = model.files.config, model.files.text_config
    config = {key: value for key, value in section.items() if not key.startswith((*_OTHER_SENSES, "_"))}
    config |= {key: whole[key] for key in _INHERITED if whole.get(key) is not None}
    model_type = str(config.setdefault("model_type", f"{whole.get('model_type')}_text"))
    if twin := _TWINS.get(model_type.removesuffix("_text")):
        config = {**twin.defaults, **_with_plain_rope(config, twin), "model_type": twin.model_type}
    architecture = Architecture(config)
    model_class = architecture.classes.get("CAUSAL_LM") if architecture.is_known else None
    if not model_class or (section is whole and not twin) or model.files.setting("is_encoder_decoder"):
        raise WeightsmithError(
            f'transformers has no class that runs the text model of {model.label}, of type "{model_type}", alone. '
            f"{_KEEP_WHOLE}"
        )
    return config | {"architectures": [model_class], TIE_SETTING: is_tied}


def _with_plain_rope(config: Mapping[str, Any], twin: Twin) -> dict[str, Any]:
    """Drop the sections of multimodal RoPE, in whichever spelling the config has."""
    plain = dict(config)
    for key in ("rope_scaling", "rope_parameters"):
        if isinstance(given := config.get(key), dict):
            kept = {
                name: "default" if value == "mrope" else value for name, value in given.items() if "mrope" not in name
            }
            plain[key] = None if all(value == "default" for value in kept.values()) else kept
    if "rope_theta" not in (plain.get("rope_parameters") or {}):
        plain.setdefault("rope_theta", twin.rope_theta)
    return plain


def _check_loads(model: Checkpoint) -> None:
    """Refuse tensors that the class would not find under these names."""
    info = predict_loading({name: tensor.shape for name, tensor in model.tensors.items()}, model.files.config)
    if info and (odd := [*info.missing_keys, *map(str, info.mismatched_keys)]):
        raise WeightsmithError(
            f"The text model of {model.label} does not fit {info.model.model_class}, in which these would be missing "
            f"or misshapen: {abridge(odd)}. {_KEEP_WHOLE}"
        )


def _without_processor(model: Checkpoint) -> Checkpoint:
    """Leave out what only a processor reads, and hand its chat template to the tokenizer."""
    template, unread = read_chat_template(model.files), (*PROCESSOR_FILES, _PROCESSOR_TEMPLATE)
    files: SideFiles = model.files.without(unread).patch(TOKENIZER_CONFIG, {}, remove=["processor_class"])
    if template and not read_chat_template(files):
        files = files.with_files({TEMPLATE_FILE: memory_file(TEMPLATE_FILE, template.encode(errors="replace"))})
    result = replace(model, files=files)
    result = result.with_note("left out, since a text model has no processor", (n for n in unread if n in model.files))
    if template and "image" in template and "is string" not in template:
        return result.with_warning(
            "the chat template takes each message as a list of parts, and may leave out one that is plain text; "
            "--set chat_template=... gives it another"
        )
    return result
