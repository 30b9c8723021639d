"""Any of transformers' classes on the meta device, under a small config and under random changes to it."""

import json
from contextlib import suppress

import torch
import transformers

from support.architectures import RECIPES, shrunk

NOT_VARIED = ("model_type", "architectures", "transformers_version", "dtype", "id2label", "label2id")
_NEEDED = {"vocabulary_map": {"<image>": 1, "<|extra_200|>": 2}, "prediction_length": 4, "context_length": 4}


def list_model_classes():
    """List the public classes that are models, without importing them."""
    modules = transformers._class_to_module
    names = (name for name, module in modules.items() if module.startswith("models.") and ".modeling_" in module)
    return sorted(name for name in names if "pretrained" not in name.lower() and "modeling_auto" not in modules[name])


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


def read_defaults(name):
    defaults = copy_json(getattr(transformers, name).config_class().to_dict())
    needed = {key: value for key, value in _NEEDED.items() if key in defaults and defaults[key] is None}
    return defaults | needed | {"architectures": [name]}


def build_small(name):
    """Return the smallest config.json of the class that builds, and its model."""
    defaults = read_defaults(name)
    for recipe in RECIPES:
        with suppress(Exception):
            settings = copy_json(shrunk(defaults, **recipe))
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
