"""Between a config and GGUF's keys. A setting that llama.cpp would ignore gets a remedy, a warning or a refusal."""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, refuse
from weightsmith.formats.gguf.container import Metadata
from weightsmith.formats.gguf.families import EMBEDDING, FAMILIES, HEAD, REAL_KEYS, Family, find_family
from weightsmith.naming.expected import MOST_LAYERS
from weightsmith.naming.tying import TIE_SETTING
from weightsmith.sidefiles import CONFIG, SideFiles

ARCHITECTURE = "general.architecture"
ORIGINAL_SETTINGS = "weightsmith.settings"  # JSON of those that the other keys cannot give back
LONG_ENOUGH = 2000  # tokens; a difference that begins only past so many gets a warning
FULL, SLIDING = "full_attention", "sliding_attention"
WAY_OUT = "Write a folder instead, and serve it with transformers or vLLM."

_PERIOD = "attention.sliding_window_pattern"
_NO_CAP = 1e4  # Gemma 2 always caps, and this changes nothing
_OPTIONAL = ("sliding_window", "final_logit_softcapping")
QUERY_SETTINGS = ("query_pre_attn_scalar", "scale_attn_weights", "scale_attn_by_inverse_layer_idx")
_SAME_SETTING = {"num_experts": "num_local_experts", "num_local_experts": "num_experts"}


class Settings:
    """A language model's config, with transformers' defaults, and the warnings that it deserves."""

    def __init__(self, files: SideFiles, label: str) -> None:
        if CONFIG not in files:
            raise WeightsmithError(f"GGUF needs a {CONFIG}, and {label} has none. Add it with `config`.")
        stated = files.text_config
        self.files, self.label, self.warnings = files, label, list[str]()
        self.truncates_yarn = True
        self.family = find_family(stated.get("model_type") or files.config.get("model_type"), label)
        aliases = {_SAME_SETTING[key]: value for key, value in stated.items() if key in _SAME_SETTING}
        self.values = values = {**self.family.defaults, **aliases, **stated}
        self.layers, self.hidden, self.heads = map(
            self._count, ("block_count", "embedding_length", "attention.head_count")
        )
        values["num_key_value_heads"] = values.get("num_key_value_heads") or self.heads
        values["head_dim"] = values.get("head_dim") or self.hidden // self.heads
        values["n_inner"] = values.get("n_inner") or 4 * self.hidden
        self.head_size, self.length = int(self.read_number("head_dim", int)), self._count("context_length")
        if str(stated.get("model_type")).startswith("qwen3_vl_moe"):  # which has no such setting
            values["norm_topk_prob"] = True
        if self.family.architecture == "gemma2":
            values |= {key: values[key] or _NO_CAP for key in ("attn_logit_softcapping", "final_logit_softcapping")}

    def _count(self, key: str) -> int:
        return int(self.read_number(self.family.keys[key], int))

    def read_number(self, setting: str, kind: type = float, values: Mapping[str, Any] | None = None) -> float:
        value: Any = (self.values if values is None else values).get(setting)
        if type(value) not in (int, kind) or not 0 < value < 2**31:
            raise WeightsmithError(
                f"The config of {self.label} has {setting} {value!r:.40}, which GGUF cannot hold. Correct it."
            )
        return kind(value)  # type: ignore[no-any-return]

    def describe_unsupported(self, setting: str, value: object) -> str:
        return f"{self.label} has {setting} {value!r:.60}, which llama.cpp's {self.family.architecture} cannot follow."

    def tolerate_past(self, tokens: float, setting: str, value: object) -> None:
        """Warn of a setting that llama.cpp ignores if it matters only in long texts, and otherwise refuse it."""
        if tokens < LONG_ENOUGH:
            raise WeightsmithError(f"{self.describe_unsupported(setting, value)} {WAY_OUT}")
        self.warnings.append(f"llama.cpp ignores {setting} {value}, so its results differ past {tokens:,.0f} tokens")

    @property
    def is_tied(self) -> bool:
        return bool(self.values[TIE_SETTING] or self.files.config.get(TIE_SETTING))

    def has_bias(self, module: str) -> bool:
        return any(module in modules and self.values.get(key, not key) for key, modules in self.family.biases.items())

    @property
    def llama_cpp_attention_size(self) -> float:
        return self.hidden // self.heads if self.layers == self.family.deep_at else self.head_size

    def compute_query_factor(self, layer: int) -> float:
        """Find what a layer's queries need to be multiplied by, where llama.cpp scales attention in another way."""
        if self.family.deep_at:
            return math.sqrt(self.llama_cpp_attention_size / self.read_number("query_pre_attn_scalar"))
        if self.family.architecture != "gpt2":
            return 1
        unscaled = 1 if self.values.get("scale_attn_weights", True) else math.sqrt(self.head_size)
        return unscaled / (layer + 1 if self.values.get("scale_attn_by_inverse_layer_idx") else 1)


def describe_settings(settings: Settings) -> Metadata:
    """Give the keys that follow the architecture's name, except RoPE's."""
    family, values = settings.family, settings.values
    refuse(f"{problem} {WAY_OUT}" for problem in _find_unsupported(settings))
    if "gelu" in (values.get(key) for key in family.fixed):
        settings.warnings.append("llama.cpp computes gelu by its tanh approximation, which differs slightly")
    keys: Metadata = {
        key: settings.read_number(setting, float if key.endswith(REAL_KEYS) else int)
        for key, setting in family.keys.items()
        if values.get(setting) is not None or setting not in _OPTIONAL
    }
    window, kinds = values.get("sliding_window"), values.get("layer_types")
    if family.window_period:
        settings.read_number("sliding_window", int)
        return keys | {_PERIOD: _find_period(settings)}
    is_windowed = "sliding_window" in family.keys.values()
    if values.get("use_sliding_window") is True and "use_sliding_window" in family.defaults:
        is_windowed = not isinstance(kinds, list) or SLIDING in kinds
    if is_windowed and window and settings.read_number("sliding_window", int) < settings.length:
        settings.tolerate_past(window, "sliding_window", window)
    return keys


def _find_unsupported(settings: Settings) -> Iterator[str]:
    for setting, allowed in settings.family.fixed.items():
        if (value := settings.values.get(setting, allowed[0])) not in allowed:
            yield settings.describe_unsupported(setting, value)
    if settings.family.needs_full_width and settings.heads * settings.head_size != settings.hidden:
        yield settings.describe_unsupported("head_dim", settings.head_size)


def _list_layer_types(layers: int, period: int) -> list[str]:
    return [SLIDING if (layer + 1) % period else FULL for layer in range(layers)]


def _find_period(settings: Settings) -> int:
    """llama.cpp aborts on a model that lacks one of the two types of layer."""
    usual, stated = settings.family.window_period, "sliding_window_pattern"
    if settings.family.architecture == "gemma3" and stated in settings.values:
        usual = int(settings.read_number(stated, int))
    kinds = settings.values.get("layer_types") or _list_layer_types(min(settings.layers, MOST_LAYERS), usual)
    period = kinds.index(FULL) + 1 if isinstance(kinds, list) and FULL in kinds else 0
    if period < 2 or kinds != _list_layer_types(len(kinds), period) or len(kinds) != settings.layers:
        raise WeightsmithError(f"{settings.describe_unsupported('layer_types', kinds)} {WAY_OUT}")
    return period


def to_python(value: Any) -> Any:
    """Give a float32 its shortest decimal, which is the one that the config had."""
    return (
        float(str(value))
        if isinstance(value, np.floating)
        else value.item()
        if isinstance(value, np.generic)
        else value
    )


def choose_family(architecture: str, keys: Metadata) -> Family | None:
    """Tell Llama, Mistral and Mixtral apart, which GGUF gives one name."""
    families = [family for family in FAMILIES if family.architecture == architecture]
    wanted = [
        key for key in ("expert_count", "attention.sliding_window") if len(families) > 1 and np.any(keys.get(key))
    ]
    return next((family for family in families if family.keys.keys() >= set(wanted)), None)


def list_unused_keys(family: Family, keys: Metadata) -> list[str]:
    used = {*family.keys, _PERIOD, "vocab_size", "attention.key_length", "attention.value_length"}
    return [key for key, value in keys.items() if key not in used and (key != "attention.causal" or value is not True)]


def restore_config(family: Family, keys: Metadata, shapes: Mapping[str, Collection[int]], label: str) -> dict[str, Any]:
    """Make the config under which transformers computes what llama.cpp does, except for RoPE."""
    if odd := [key for key in (*family.keys, _PERIOD) if key in keys and not isinstance(keys[key], np.number)]:
        raise WeightsmithError(f"In {label}, {odd[0]} is not one number. Use the model's safetensors release.")
    config: dict[str, Any] = {"architectures": [family.model_class], "model_type": family.model_type}
    config |= {setting: allowed[0] for setting, allowed in family.fixed.items()}
    config |= {setting: None for setting in family.keys.values() if setting in (*_OPTIONAL, "num_key_value_heads")}
    config |= {setting: to_python(keys[key]) for key, setting in family.keys.items() if key in keys}
    config |= {key: f"blk.0.{modules[0]}.bias" in shapes for key, modules in family.biases.items() if key}
    config |= {"vocab_size": next(iter(shapes.get(f"{EMBEDDING}.weight", ())), None)}
    config[TIE_SETTING] = f"{HEAD}.weight" not in shapes
    if "sliding_window" in config and not family.window_period:
        config["sliding_window"] = config["sliding_window"] or None
    layers, hidden, heads = (
        config.get(family.keys[key], 0) for key in ("block_count", "embedding_length", "attention.head_count")
    )
    if not all(type(count) is int and count > 0 for count in (layers, hidden, heads)) or layers > len(shapes):
        raise WeightsmithError(f"{label} is damaged: it does not state its layers, width and heads. Download it again.")
    if family.architecture != "gpt2":
        config.setdefault("head_dim", hidden // heads)
    if family.window_period:
        config["layer_types"] = _list_layer_types(layers, int(keys.get(_PERIOD, family.window_period)) or layers + 1)
    if family.deep_at:
        config["query_pre_attn_scalar"] = hidden // heads if layers == family.deep_at else config["head_dim"]
    return config
