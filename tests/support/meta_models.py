"""Any of transformers' classes on the meta device, under a small config and under random changes to it."""

import json
from contextlib import suppress
from functools import cache

import torch
import transformers

from support.architectures import KINDS, RECIPES, shrunk

NOT_VARIED = ("model_type", "architectures", "transformers_version", "dtype", "id2label", "label2id")
_NEEDED = {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}, "prediction_length": 4, "context_length": 4}
_ROPE_BY_LAYER = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_INDEXER = {f"indexer_{key}": size for key, size in (("n_heads", 2), ("kv_heads", 1), ("head_dim", 8), ("budget", 8))}
_INDEXER |= {"indexer_compress_ratio": 2, "partial_rotary_factor": 1 / 32}
# By the start of a class's name: what its defaults lack to give a model, or what shrinking them would break.
_SETTINGS = {
    "Apertus1p5For": {"audio_config": {"codebook_dim": 32, "hidden_size": 32}, "vision_config": {"num_res_blocks": 1}},
    "CohereCompassForConditionalGeneration": {"text_config": _ROPE_BY_LAYER},
    "CohereCompass": _ROPE_BY_LAYER,
    "Dbrx": {"attn_config": {"rope_theta": 1e4}},
    "DeepseekOcr2For": {"text_config": {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]}},
    "Gemma4Assistant": {
        "text_config": {
            "model_type": "gemma4_text",
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
    },
    "Granite4VisionFor": {"downsample_rate": "1/2", "deepstack_layer_map": [[0, 0], [1, 1]]},
    "Lfm2Moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "Molmo2For": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "Molmo3For": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "Phi4MultimodalFor": {"audio_config": {"num_blocks": 2}},
    "Qwen4ExpForConditionalGeneration": {"text_config": _INDEXER},
    "Qwen4ExpForCausalLM": _INDEXER,
    "ReformerModelWithLMHead": {"is_decoder": True},
    "ZambaFor": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "Zaya": {"num_experts_per_tok": 1},
}


def list_model_classes():
    """List the public classes that are models, without importing them."""
    modules = transformers._class_to_module
    names = (name for name, module in modules.items() if module.startswith("models.") and ".modeling_" in module)
    return sorted(name for name in names if "pretrained" not in name.lower() and "modeling_auto" not in modules[name])


@cache
def list_swept_classes():
    """List the classes of the architecture sweep."""
    mappings = (getattr(transformers, kind)._model_mapping._model_mapping for kind in KINDS.values())
    return sorted({name for mapping in mappings for name in mapping.values()})


def skip_initialisation():
    """Stop torch from filling new layers, which is most of the time of building them even on the meta device."""
    for fill in ("kaiming_uniform_", "uniform_", "normal_", "ones_", "zeros_"):
        setattr(torch.nn.init, fill, lambda tensor, *_, **__: tensor)
    for layer in (torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm, torch.nn.modules.conv._ConvNd):
        layer.reset_parameters = lambda _: None


def copy_json(settings):
    return json.loads(json.dumps(settings))


def build_on_meta(name, settings):
    model_class = getattr(transformers, name)
    with torch.device("meta"):
        return model_class(model_class.config_class(**copy_json(settings)))


def _find_settings(name):
    return copy_json(next((settings for start, settings in _SETTINGS.items() if name.startswith(start)), {}))


def _overlay(settings, changes):
    inner = {key: _overlay(settings[key], value) for key, value in changes.items() if isinstance(value, dict)}
    return settings | changes | inner


def _drop_layer_overrides(settings):
    """They name layers that a small model lacks, and its config derives new ones."""
    kept = {key: value for key, value in settings.items() if key != "per_layer_config"}
    return {key: _drop_layer_overrides(value) if isinstance(value, dict) else value for key, value in kept.items()}


def read_defaults(name):
    defaults = copy_json(getattr(transformers, name).config_class(**_find_settings(name)).to_dict())
    needed = {key: value for key, value in _NEEDED.items() if key in defaults and defaults[key] is None}
    return defaults | needed | {"architectures": [name]}


def build_small(name):
    """Return the smallest config.json of the class that builds, and its model."""
    defaults = read_defaults(name)
    for recipe in RECIPES:
        for start in (defaults, _drop_layer_overrides(defaults)):
            with suppress(Exception):
                settings = _overlay(copy_json(shrunk(start, **recipe)), _find_settings(name))
                return settings, build_on_meta(name, settings)
    return defaults, build_on_meta(name, defaults)


def build_variants(name, settings, count, generator):
    for _ in range(count):
        for share in (0.4, 0.2, 0.1, 0.05):  # many changes give a config that transformers rejects
            varied = _vary(settings, generator, share)
            try:
                model = build_on_meta(name, varied)
            except Exception:
                continue
            yield varied, model
            break


def _vary(settings, generator, share):
    """Flip switches, change sizes and leave keys out."""
    varied = {}
    for key, value in settings.items():
        if key in NOT_VARIED:
            varied[key] = value
        elif isinstance(value, dict) and "model_type" in value:
            varied[key] = _vary(value, generator, share)
        elif isinstance(value, bool) and generator.random() < 2 * share:
            varied[key] = not value
        elif generator.random() > share:
            varied[key] = value
        elif type(value) is int and generator.random() < 0.7:
            varied[key] = generator.choice([2 * value, 2 * value, value // 2, value + 1, None])
        elif isinstance(value, list) and generator.random() < 0.5:
            varied[key] = value[::-1]
    return varied
