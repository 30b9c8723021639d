"""Embeddings that scale their own output. PEFT left an adapter's share unscaled before 0.18."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from weightsmith.operations.adapters.peft.config import PeftConfig

# As in transformers 4, which those releases of PEFT need. Other models, Gemma 2 among them, scaled outside the module.
_ALWAYS_SCALED = ("gemma3", "gemma3_text", "gemma3n", "gemma3n_text")
_SCALED_BY_SETTING = (
    *("bart", "bigbird_pegasus", "biogpt", "blenderbot", "m2m_100", "mbart", "nllb-moe", "pegasus_x", "plbart"),
    *("seamless_m4t", "seamless_m4t_v2", "trocr", "xglm"),
)

# Those that transformers 5 added, beside all with "gemma" in their names.
_ALSO_SCALED = ("minicpm3", "pp_formulanet")


def scales_embedding(model_config: Mapping[str, Any]) -> bool:
    """Tell whether the model's embedding may scale its own output, in any release of transformers."""
    types = [str(section.get("model_type")) for section in _list_sections(model_config)]
    is_listed = any("gemma" in model_type or model_type in _ALSO_SCALED for model_type in types)
    return is_listed or any(map(_is_scaled, _list_sections(model_config)))


def find_omitted_scale(config: PeftConfig, model_config: Mapping[str, Any], module: str, width: int) -> float:
    """Find the scale that this embedding applied in training and PEFT did not, or return 1."""
    name = module.rpartition(".")[2]
    if config.version[:2] >= (0, 18) or name not in ("embed_tokens", "embed_tokens_per_layer"):
        return 1.0
    sections = list(_list_sections(model_config))
    if not any(map(_is_scaled, sections)):
        return 1.0
    if name == "embed_tokens_per_layer":  # holds a vector for each layer
        sizes = (section.get("hidden_size_per_layer_input") for section in sections)
        width = next((size for size in sizes if type(size) is int and size > 0), 256)  # transformers' default
    return math.sqrt(width)


def _is_scaled(section: Mapping[str, Any]) -> bool:
    model_type = section.get("model_type")
    return model_type in _ALWAYS_SCALED or (model_type in _SCALED_BY_SETTING and bool(section.get("scale_embedding")))


def _list_sections(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    yield from (section for section in config.values() if isinstance(section, dict))
