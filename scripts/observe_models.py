"""Build a class of transformers on the meta device, changing one key of its config at a time, and note what it holds.

scripts/generate_parameters.py turns these observations into a table.
"""

import dataclasses
import inspect
import json
import random
import re
import signal
from collections import defaultdict
from contextlib import suppress
from functools import cache, wraps
from pathlib import Path

import transformers

from support.meta_models import (
    NOT_VARIED,
    build_on_meta,
    build_small,
    build_variants,
    copy_json,
    list_swept_classes,
    read_defaults,
)

MOST_SECONDS = 10  # of building, for one class
MOST_SECONDS_IF_SWEPT = 90  # language models matter most
# These decide no parameter, and each would cost several builds.
IRRELEVANT = re.compile(
    r"^_|drop|eps(ilon)?$|initializer|init_(std|range)|theta|token_(ids?|index)$|^output_(hidden_states|attentions)$"
    r"|^(return_dict|use_cache|chunk_size_feed_forward|problem_type|name_or_path|rope_\w+|per_layer_config)$"
    r"|^(quantization|distributed|fusion)_config$|^(gradient_checkpointing|is_causal|torch_dtype)$|_implementation"
)
LOOKED_FOR = ("num_labels", "auto_map", "decoder", "generator", "text_config", "text_encoder")  # by every model
ACTIVATIONS = ("relu", "gelu", "gated-gelu", "swiglu")

read_names, absent_names = set(), set()  # what the model under construction has asked of its configs
without_effect = defaultdict(set)  # by config class: the changes that another class has shown to do nothing


def watch_configs():
    def get_and_note(config, name):
        read_names.add(name)
        try:
            return object.__getattribute__(config, type(config).attribute_map.get(name, name))
        except AttributeError:
            absent_names.add((type(config).model_type, name))
            raise

    start = transformers.PreTrainedModel.__init__

    @wraps(start)
    def start_and_forget(model, config, *args, **kwargs):
        if not vars(config).get("_is_watched"):  # a config reads all its keys as it is made
            read_names.clear()
            absent_names.clear()
        for _, section in list_sections(config):
            vars(section)["_is_watched"] = True
        start(model, config, *args, **kwargs)

    transformers.PreTrainedConfig.__getattribute__ = get_and_note
    transformers.PreTrainedModel.__init__ = start_and_forget
    transformers.PreTrainedConfig.__repr__ = object.__repr__  # slow, and every check of a union type calls it
    transformers.PreTrainedModel.can_generate = classmethod(lambda _: False)  # which would read them all again


def list_sections(config, path=""):
    yield path, config
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from list_sections(value, f"{path}{key}.")


def flatten(settings, path=""):
    flat = {}
    for key, value in settings.items():
        if key not in NOT_VARIED and not IRRELEVANT.search(key):
            is_section = isinstance(value, dict) and value and all(name.isidentifier() for name in value)
            flat |= flatten(value, f"{path}{key}.") if is_section else {path + key: value}
    return flat


def find_section(settings, key):
    *path, name = key.split(".")
    for part in path:
        settings = settings[part]
    return settings, name


def change(settings, key, value, resize_lists=False):
    settings = copy_json(settings)
    section, name = find_section(settings, key)
    if resize_lists:  # those with an entry for each layer
        lists = (other for other, items in section.items() if isinstance(items, list) and len(items) == section[name])
        section |= {other: (section[other] * value)[:value] for other in list(lists)}
    section[name] = value
    return settings


@cache
def read_source(config_class):
    folder = Path(inspect.getfile(config_class)).parent
    return "\n".join(
        path.read_text("utf-8") for kind in ("configuration", "modeling") for path in folder.glob(f"{kind}_*")
    )


@cache
def list_words(config_class, name):
    """List the strings that the code compares with something named like the key."""
    stem = re.escape(name.removesuffix("s").rpartition("_")[2] if "layer" in name else name)
    lines = re.findall(
        rf"{stem}\w*(?:\[\w+\]|\.lower\(\))?(?: [=!]= | (?:not )?in |: Literal)(.*)", read_source(config_class)
    )
    words = [word for line in lines for word in re.findall(r'"([\w-]+)"', line)]
    return list(dict.fromkeys([*words[:8], *(ACTIVATIONS if re.search("act|forward_proj", name) else ["other"])]))


def list_values(value, words):
    """List other values that a key might have."""
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int):
        return [2 * value, value + 1, 1, 0, None] if value > 0 else [1, 48, None]
    if isinstance(value, float):
        return [2 * value or 0.5, 0.0, None]
    if isinstance(value, str):
        return [*words, None]
    if value is None:
        return [48, 1, True, 0.5, [1], *words]
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return [*([word] * len(value) for word in dict.fromkeys([*value, *words])), None]
    if isinstance(value, list) and all(isinstance(item, int | float) for item in value):
        flipped = [not item if isinstance(item, bool) else 2 * item + (item == 0) for item in value]
        return [flipped, [type(item)(0) for item in value], value[:-1], [*value, *(value[-1:] or [0])], None]
    return [value[:-1], None] if isinstance(value, list) else [None]


def list_comparisons(keys):
    """List the pairs of sizes that the code compares, and that differ."""
    sizes = {key: config_class for key, (value, config_class) in keys.items() if type(value) is int}
    for key, config_class in sizes.items():
        path, dot, name = key.rpartition(".")
        for other in sorted(set(re.findall(rf"config\.{name} [!=]= config\.(\w+)", read_source(config_class)))):
            if (other := path + dot + other) in sizes and keys[other][0] != keys[key][0]:
                yield key, other


def describe(model):
    """Note the shapes, and the names that transformers fills from another or does not miss."""
    state = model.state_dict(keep_vars=True)
    first_names = {}
    ties = {name: first for name, t in state.items() if (first := first_names.setdefault(id(t), name)) != name}
    ignored = [name for pattern in model._keys_to_ignore_on_load_missing for name in state if re.search(pattern, name)]
    if model.config.extra_files:  # these hold its head
        ignored += [name for name in state if not name.startswith(f"{model.base_model_prefix}.")]
    ties = {name: source for name, source in ties.items() if name not in model.all_tied_weights_keys.values()}
    shapes = {name: tuple(tensor.shape) for name, tensor in state.items()}
    return {"shapes": shapes, "ties": ties | model.all_tied_weights_keys, "ignored": set(ignored)}


def list_keys(settings, config):
    """List each key with its value and its config's class, also those that the code only looks for."""
    sections = dict(list_sections(config))
    keys = flatten(settings)
    for path, section in sections.items():
        optional = {name for model_type, name in absent_names if model_type == section.model_type}
        optional |= set(re.findall(r'kwargs\.(?:pop|get)\(\s*"(\w+)"', inspect.getsource(type(section))))
        for name in sorted(optional - section.attribute_map.keys() - {*NOT_VARIED, *LOOKED_FOR}):
            if not IRRELEVANT.search(name) and not any(f"{key}.".startswith(f"{path}{name}.") for key in keys):
                keys[path + name] = None
    paths = {key: max((path for path in sections if key.startswith(path)), key=len) for key in keys}
    return {key: (value, type(sections[paths[key]])) for key, value in keys.items()}


@cache
def resolve(config_class, text):
    """Return the keys of a config once it has filled in the derived ones, or None if it is rejected."""
    with suppress(Exception):
        return flatten(config_class(**json.loads(text)).to_dict())


class TooSlow(BaseException):
    """Not an Exception, so that it passes the handlers that skip a rejected config."""


def give_up(*_):
    raise TooSlow


def observe(name):
    """Say why and return None if its defaults give no model, it needs another library, or it takes too long."""
    signal.signal(signal.SIGVTALRM, give_up)
    try:
        getattr(transformers, name)  # importing it is not timed
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS_IF_SWEPT if name in list_swept_classes() else MOST_SECONDS)
        return observe_changes(name)
    except (Exception, TooSlow) as error:
        print(f"{name} was not observed: {error!r:.200}")
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


def find_derived_switches(config_class, settings):
    """Find the flags that a config works out and saves, such as T5's `is_gated_act`. They would hide their causes."""
    fields, resolved = (
        {field.name for field in dataclasses.fields(config_class)},
        resolve(config_class, json.dumps(settings)),
    )
    flags = [
        key for key, value in settings.items() if isinstance(value, bool) and key not in fields and key in resolved
    ]
    return [
        flag
        for flag in flags
        if resolve(config_class, json.dumps({key: settings[key] for key in settings if key != flag})) == resolved
    ]


def observe_changes(name):
    config_class = getattr(transformers, name).config_class
    settings, _ = build_small(name)
    labels = len(settings.pop("id2label", None) or "ab")
    settings = {key: value for key, value in settings.items() if key != "label2id"} | {"num_labels": labels + 1}
    derived = find_derived_switches(config_class, settings)
    settings = {key: value for key, value in settings.items() if key not in derived}
    model = build_on_meta(name, settings)
    used, keys = set(read_names), list_keys(settings, model.config) | dict.fromkeys(derived, (None, config_class))
    sections = dict(list_sections(model.config))
    used |= {section.attribute_map.get(key, key) for section in sections.values() for key in used}
    base, changes, values = describe(model), [], {}
    resolved = resolve(config_class, json.dumps(settings))
    for key, (value, section_class) in keys.items():
        words = list_words(section_class, key.rpartition(".")[2])
        for other in [True, False] if key in derived else list_values(value, words):
            if other == value and type(other) is type(value):
                continue
            changed = change(settings, key, other)
            after = resolve(config_class, json.dumps(changed))
            if after is None and type(value) is int and other:
                changed = change(settings, key, other, resize_lists=True)
                after = resolve(config_class, json.dumps(changed))
            affected = {key, *(k for k in after or () if after[k] != resolved.get(k))}
            if not any(
                used.intersection(k.split(".")[-2:]) - set(dict.fromkeys(p[:-1] for p in sections)) for k in affected
            ):
                continue
            values[key] = value
            if (signature := (key, repr(value), repr(other))) in without_effect[config_class]:
                changes.append((key, other, None, {}))
            elif after is not None and (other is not None or after.get(key) is None):  # else derived from other keys
                with suppress(Exception):
                    seen = describe(build_on_meta(name, changed))
                    newly_read = {k: v for k, (v, _) in keys.items() if k.rpartition(".")[2] in read_names - used}
                    changes.append((key, other, None if seen == base else seen, newly_read))
                    if seen == base and not isinstance(other, bool):
                        without_effect[config_class].add(signature)
    defaults = list_defaults(config_class, settings, {key: keys[key] for key in values})
    for key, other in list_comparisons(keys):
        with suppress(Exception):
            seen = describe(build_on_meta(name, change(settings, key, keys[other][0])))
            if seen["shapes"].keys() != base["shapes"].keys():
                values[f"{key}=={other}"] = False
                changes.append((f"{key}=={other}", True, seen, {}))
    full_size = read_defaults(name)
    trials = list(build_variants(name, settings, 3, random.Random(f"table {name}")))
    with suppress(Exception):
        trials.append((full_size, build_on_meta(name, full_size)))
    paths = {id(section): path for path, section in sections.items()}
    return {
        "base": base,
        "values": values,
        "changes": changes,
        "trials": [(trial, describe(built)) for trial, built in trials],
        "defaults": defaults,
        "unshrunk": {key for key, value in flatten(full_size).items() if values.get(key, ...) == value},
        "aliases": {
            p + alias: p + key for p, section in sections.items() for alias, key in section.attribute_map.items()
        },
        "types": {path: section.model_type for path, section in sections.items()},
        "submodels": [
            (path, type(part).__name__, part.config.model_type, paths.get(id(part.config)))
            for path, part in model.named_modules()
            if isinstance(part, transformers.PreTrainedModel)
        ],
        "prefix": model.base_model_prefix,
        "float32": [sorted(model._keep_in_fp32_modules), sorted(model._keep_in_fp32_modules_strict)],
    }


def list_defaults(config_class, settings, keys):
    """List what each key is when it is left out. One that then takes some other value is not listed."""
    defaults = {}
    for key, (_, section_class) in keys.items():
        section, name = find_section(without := copy_json(settings), key)
        field = next((field for field in dataclasses.fields(section_class) if field.name == name), None)
        if name not in section:
            defaults[key] = None
        elif field and field.default is not dataclasses.MISSING:
            del section[name]
            after = resolve(config_class, json.dumps(without)) or {key: ...}
            with suppress(TypeError):
                if copy_json(field.default) == after.get(key):
                    defaults[key] = copy_json(field.default)
    return defaults
