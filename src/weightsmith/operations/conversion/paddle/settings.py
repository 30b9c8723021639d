"""The two configs. A setting that one library obeys and the other ignores is translated or refused."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.naming.paddle import FUSIONS, count_heads
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG

Settings = dict[str, Any]

CLASSES = {"llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM", "qwen2": "Qwen2ForCausalLM"}
DEFAULT_THETA = 10000.0

_SIZES = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
_SCALINGS = {"linear": "linear", "dynamic_ntk": "dynamic"}  # PaddleNLP's name, and transformers'
# Only one of the libraries acts on these, so they must have the value that changes nothing.
_SWITCHES = ("alibi", "use_long_sequence_strategies", "attention_bias", "mlp_bias", "rope_interleaved")
_NEUTRAL = {**dict.fromkeys(_SWITCHES, False), "partial_rotary_factor": 1}
_ONLY_IN_PADDLE = (
    *(fusion.setting for fusion in FUSIONS),
    *("alibi", "dpo_config", "paddlenlp_version", "seq_length", "tensor_parallel_degree", "quantization_config"),
    *("rope_scaling_type", "rope_scaling_factor", "use_long_sequence_strategies", "long_sequence_init_args"),
    *("long_sequence_strategy_name", "long_sequence_strategy_type", "immediate_clear_past_key_value"),
    *("use_flash_attention_for_generation", "use_last_token_for_generation", "torch_dtype"),
)
_ONLY_IN_TRANSFORMERS = ("transformers_version", "rope_parameters", "rope_scaling", "torch_dtype")


def from_paddle(model: Checkpoint) -> Checkpoint:
    config = _translate(model, _rope_from_paddle, _ONLY_IN_PADDLE)
    generation = model.files.json(GENERATION_CONFIG)
    changes = {"do_sample": True} if generation.get("decode_strategy") == "sampling" else {}
    if generation.get("max_length") and not generation.get("max_new_tokens"):  # PaddleNLP counts new tokens in both
        changes["max_new_tokens"] = generation["max_length"]
    files = model.files.patch(GENERATION_CONFIG, changes, ("decode_strategy", "max_length", "paddlenlp_version"))
    return _warn_of_window(replace(model, files=files.with_json(CONFIG, config)))


def to_paddle(model: Checkpoint) -> Checkpoint:
    config = _translate(model, _rope_to_paddle, _ONLY_IN_TRANSFORMERS)
    return _warn_of_window(replace(model, files=model.files.with_json(CONFIG, config)))


class _Untranslatable(Exception):
    """The argument is the setting, as the config has it."""


def _translate(model: Checkpoint, rope: Callable[[Settings], Settings], dropped: tuple[str, ...]) -> Settings:
    config = model.files.json(CONFIG)
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in CLASSES:
        found = f"is a {kind} model" if kind else f"has no {CONFIG} that gives its model_type"
        raise WeightsmithError(
            f"{model.label} {found}. Only {', '.join(CLASSES)} convert between PaddleNLP and transformers."
        )
    odd = [key for key in _SIZES if type(config.get(key)) is not int or config[key] <= 0]
    refuse(f"The {CONFIG} of {model.label} needs a positive whole number for {key}." for key in odd)
    unmatched = [f"{key} = {config[key]}" for key in _find_untranslatable(config)]
    try:
        translated = rope(config)
    except _Untranslatable as setting:
        unmatched.append(str(setting))
    refuse(
        f"The {CONFIG} of {model.label} has {setting}, which PaddleNLP and transformers do not treat alike for "
        f"{kind} models. The converted model would compute something else."
        for setting in unmatched
    )
    stated = config.get("torch_dtype") or config.get("dtype") or "float32"  # corrected when the weights are saved
    derived = {"architectures": [CLASSES[kind]], "num_key_value_heads": count_heads(model)[1], "dtype": stated}
    return {key: value for key, value in config.items() if key not in dropped} | derived | translated


def _find_untranslatable(config: Settings) -> Iterator[str]:
    neutral = _NEUTRAL | {"head_dim": config["hidden_size"] // config["num_attention_heads"]}
    if config["model_type"] == "llama":  # PaddleNLP's Llama has its activation built in
        neutral["hidden_act"] = "silu"
    yield from (key for key, value in neutral.items() if config.get(key) not in (None, value))
    if isinstance(quantised := config.get("quantization_config"), dict) and (
        quantised.get("weight_quantize_algo") or quantised.get("quant_type")
    ):
        yield "quantization_config"


def _rope_from_paddle(config: Settings) -> Settings:
    if config.get("rope_parameters"):
        raise _Untranslatable(f"rope_parameters = {config['rope_parameters']}")
    if scaling := config.get("rope_scaling"):
        if not _is_llama3_rope(config, scaling):
            raise _Untranslatable(f"rope_scaling = {scaling}")
        return {}
    if (kind := config.get("rope_scaling_type")) is None:
        return {}
    factor = config.get("rope_scaling_factor", 1.0)
    theta, width = config.get("rope_theta", DEFAULT_THETA), config["hidden_size"] // config["num_attention_heads"]
    if config["model_type"] == "llama" and _are_positive(factor, theta, width - 2):
        if kind == "ntk":  # only a larger base
            return {"rope_theta": theta * factor ** (width / (width - 2))}
        if isinstance(kind, str) and kind in _SCALINGS:
            return {"rope_scaling": {"rope_type": _SCALINGS[kind], "factor": float(factor)}}
    raise _Untranslatable(f"rope_scaling_type = {kind} with rope_scaling_factor = {factor}")


def _rope_to_paddle(config: Settings) -> Settings:
    """Translate the RoPE settings. PaddleNLP would not find the base in transformers 5's `rope_parameters`."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = config.get(key) or {}
    if isinstance(rope, dict) and rope.get("partial_rotary_factor", 1) == 1:
        kind = rope.get("rope_type") or rope.get("type") or "default"
        theta = rope.get("rope_theta") or config.get("rope_theta") or DEFAULT_THETA
        plain = {"rope_theta": theta, **({"rope_scaling_type": None} if "rope_scaling_type" in config else {})}
        if kind == "default":
            return plain
        if _is_llama3_rope(config, rope):
            return plain | {"rope_scaling": {name: rope[name] for name in ("rope_type", *_LLAMA3_ROPE)}}
        for in_paddle, in_transformers in _SCALINGS.items():
            if kind == in_transformers and config["model_type"] == "llama" and _are_positive(rope.get("factor")):
                return plain | {"rope_scaling_type": in_paddle, "rope_scaling_factor": rope["factor"]}
    raise _Untranslatable(f"{key} = {rope}")


def _is_llama3_rope(config: Settings, rope: Any) -> bool:
    named = isinstance(rope, Mapping) and (config["model_type"], rope.get("rope_type")) == ("llama", "llama3")
    return named and _are_positive(*map(rope.get, _LLAMA3_ROPE))


def _are_positive(*values: Any) -> bool:
    return all(type(value) in (int, float) and 0 < value < 1e30 for value in values)


def _warn_of_window(model: Checkpoint) -> Checkpoint:
    config = model.files.config
    window = config.get("sliding_window", 4096)
    if window and (config["model_type"] == "mistral" or config.get("use_sliding_window")):
        text = f"PaddleNLP ignores sliding_window and transformers obeys it, so they differ past {window} tokens"
        return model.with_warning(text)
    return model
