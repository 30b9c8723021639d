"""Setting values in the configs, the special tokens and the chat template."""

import difflib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.rope import read_rope, with_rope
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import TIE_SETTING, resolve_weight_tying, untie
from weightsmith.operations.editing.choices import check_choices
from weightsmith.operations.editing.contradictions import check_settings
from weightsmith.operations.recipes.templates import NAMED_TEMPLATES, set_template, with_stop_tokens
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG, TEXT_SECTIONS, TOKENIZER_CONFIG, SideFiles
from weightsmith.storage.local import open_local_file
from weightsmith.tokenizer.chat import with_stop_ids
from weightsmith.tokenizer.editing import read_special_token, with_special_token, with_token_id
from weightsmith.tokenizer.vocabulary import read_vocabulary

CHAT_TEMPLATE, STOP_TOKENS = "chat_template", "stop_tokens"
SPECIAL_TOKENS = ("bos_token", "eos_token", "pad_token")

_FILES = {"generation_config": GENERATION_CONFIG, "tokenizer_config": TOKENIZER_CONFIG}
# With a value of the right type, for a file that has none.
_FOR_GENERATION: dict[str, Any] = {"do_sample": False, "top_k": 50, "max_new_tokens": 20}
_FOR_GENERATION |= dict.fromkeys(("temperature", "top_p", "min_p", "repetition_penalty"), 1.0)
_ROPE = {"rope_theta": 1.0, "rope_scaling": {}}
_COUNT = re.compile(r"(num|n)_\w+|\w+_(size|dim|embeddings|positions|length|window|tokens)|top_k")
_HEAD_COUNT = re.compile(r"(.*\.)?(num|n)_(\w+_)?heads?")
# Whether a key of the config may be null is up to the model's class. Those in neither list get a warning.
_NEVER_NULL = re.compile(
    r"(vocab|hidden|intermediate)_size|num_(hidden_layers|attention_heads)|max_position_embeddings|model_type|use_cache"
    r"|n_(embd|layer|head|positions)|hidden_act(ivation)?|activation_function|(attention|mlp)_bias|rope_theta"
    r"|\w*norm_eps(ilon)?|initializer_range"
)
_OFTEN_NULL = re.compile(r"rope_scaling|sliding_window|\w+_(token_id|softcapping)|_name_or_path|auto_map")
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*(?:end)?)generation\b")
_OF_WHOLE_MODEL = ("architectures", "model_type")
_FOLLOW_TENSORS = {"dtype": "`dtype`", "torch_dtype": "`dtype`", "quantization_config": "`quantize`"}


def apply_settings(model: Checkpoint, settings: Mapping[str, Any]) -> Checkpoint:
    settings = {_shorten(model.files, key): value for key, value in settings.items()}
    if TIE_SETTING in settings:
        model = _with_tying(model, settings[TIE_SETTING])
    result = _with_chat_template(model, settings[CHAT_TEMPLATE]) if CHAT_TEMPLATE in settings else model
    alone = {}
    for key, value in settings.items():
        if key not in (CHAT_TEMPLATE, TIE_SETTING):
            alone[key] = replace(model, files=_with_value(model, key, value))
            result = _warn_if_new(replace(result, files=_with_value(result, key, value)), model.files, key)
    check_settings(model, result, alone, settings)
    result = check_choices(result, model.files)
    heads = (key for key in settings if _HEAD_COUNT.fullmatch(key) and alone[key].files != model.files)
    result = result.with_warning("the shapes allow these, but the weights work only with the heads of training", heads)
    nulls = (key for key in alone if settings[key] is None and alone[key].files.config != model.files.config)
    unusual = (key for key in nulls if not _OFTEN_NULL.fullmatch(key.rpartition(".")[2]))
    result = result.with_warning("not every model takes null for these, so check that the result loads", unusual)
    return result.with_note(
        "set", (f"{key}={json.dumps(v, ensure_ascii=False)}" for key, v in settings.items() if key != CHAT_TEMPLATE)
    )


def _shorten(files: SideFiles, key: str) -> str:
    """Drop the section from a key that takes effect only together with others, or in another spelling."""
    section, _, name = key.partition(".")
    is_for_text = section in TEXT_SECTIONS and section in files.config and name in (*_ROPE, TIE_SETTING)
    is_for_tokenizer = section == "tokenizer_config" and name in (CHAT_TEMPLATE, *SPECIAL_TOKENS)
    return name if is_for_text or is_for_tokenizer else key


def _with_value(model: Checkpoint, key: str, value: Any) -> SideFiles:
    files, (first, *rest) = model.files, key.split(".")
    if not all((first, *rest)):
        raise WeightsmithError(f"{key!r} is no key of a config. Give one such as rope_theta or text_config.rope_theta.")
    if key in _FOLLOW_TENSORS:
        raise WeightsmithError(f"{key} has to describe the tensors, so it cannot be set. Use {_FOLLOW_TENSORS[key]}.")
    if key == STOP_TOKENS or key in SPECIAL_TOKENS:
        return _with_tokens(model, key, value)
    if key.rpartition(".")[2].removesuffix("_id") in SPECIAL_TOKENS:
        _check_ids(model, key, value)
        if isinstance(value, list) and not (value and key.endswith("eos_token_id")):
            raise WeightsmithError(f"{key} takes an id, and not {value!r:.60}.")
    if first in _FILES and rest:
        return _with_nested(files, _FILES[first], rest, value)
    if CONFIG not in files:
        raise WeightsmithError(
            f"{model.label} has no {CONFIG} to set {key} in. Add one with `weightsmith convert --config`."
        )
    if key.removesuffix("_id") in SPECIAL_TOKENS:
        return with_token_id(files, key, value)
    if key in _FOR_GENERATION or (key in files.json(GENERATION_CONFIG) and files.setting(key) is None):
        return _with_nested(files, GENERATION_CONFIG, [key], value)
    if value is None and _NEVER_NULL.fullmatch(key.rpartition(".")[2]):
        raise WeightsmithError(f"{key} cannot be null, since transformers needs a value for it. Give one.")
    if rest or key in _OF_WHOLE_MODEL:
        return _with_nested(files, CONFIG, [first, *rest], value)
    value = _fit_type(key, _ROPE.get(key, files.setting(key)), value)
    if key in _ROPE and files.setting("rope_parameters"):  # transformers 5's spelling
        rope = read_rope(files) | {key: value}
        return with_rope(files, rope.get("rope_theta"), rope.get("rope_scaling"))
    return files.with_setting(key, value)


def _with_nested(files: SideFiles, name: str, path: list[str], value: Any) -> SideFiles:
    contents = files.json(name)
    section: Any = contents
    if name == GENERATION_CONFIG:
        if name not in files:  # once there is such a file, transformers no longer takes these from the config
            ids = {f"{token}_id": files.setting(f"{token}_id") for token in SPECIAL_TOKENS}
            contents |= {key: id for key, id in ids.items() if id is not None}
        contents.pop("_from_model_config", None)  # transformers may rebuild a file that is marked so
    for depth, key in enumerate(path[:-1], 1):
        if not isinstance(section := section.get(key), dict):
            raise WeightsmithError(f"{name} has no section {'.'.join(path[:depth])} to set {path[-1]} in.")
    section[path[-1]] = _fit_type(path[-1], section.get(path[-1], _FOR_GENERATION.get(path[-1])), value)
    return files.with_json(name, contents)


def _fit_type(key: str, old: Any, new: Any) -> Any:
    """Give a value the type of the old one, as transformers demands. Refuse what a mistyped value becomes."""
    kinds = {bool: "true or false", int: "a number", float: "a number", list: "a list", dict: "an object", str: "text"}
    was, now = kinds.get(type(old)), kinds.get(type(new))
    if was and now and was != now and key != "eos_token_id":
        raise WeightsmithError(f"{key} takes {was}, written as in JSON, and not {new!r:.60}.")
    if type(new) is float and type(old) is not float and _COUNT.fullmatch(key):
        if not new.is_integer():
            raise WeightsmithError(f"{key} takes a whole number, and not {new}.")
        return int(new)
    return float(new) if type(new) is int and type(old) is float and abs(new) < 2**53 else new


def _warn_if_new(result: Checkpoint, before: SideFiles, key: str) -> Checkpoint:
    """Warn of a key that the config did not have, since a loader ignores one that is misspelt."""
    known = {*before.config, *before.text_config, *before.json(GENERATION_CONFIG), *_FOR_GENERATION, *SPECIAL_TOKENS}
    known |= {STOP_TOKENS, CHAT_TEMPLATE, *_ROPE, *(f"{token}_id" for token in SPECIAL_TOKENS)}
    *path, name = key.split(".")
    if path and path[0] not in _FILES:
        known = set(reduce(lambda section, inner: section.get(inner) or {}, path, before.config))
    if name in known or (path and path[0] in _FILES):
        return result
    close = difflib.get_close_matches(name, known, n=1, cutoff=0.8)
    close = [f"tokenizer_config.{key}"] if key in before.json(TOKENIZER_CONFIG) else close
    return result.with_warning(f"{key} is new in {CONFIG}" + (f"; did you mean {close[0]}?" if close else ""))


def _with_tokens(model: Checkpoint, key: str, value: Any) -> SideFiles:
    """Set special tokens by their text, in the tokenizer and as ids in both configs."""
    texts = value if isinstance(value, list) and key == STOP_TOKENS else [value]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise WeightsmithError(
            f"{key} takes a token's text, not {value!r:.60}. For an id, set eos_token_id or the like."
        )
    files, vocabulary = model.files, read_vocabulary(model.files)
    known = vocabulary.ids if vocabulary else {}
    if absent := [text for text in texts if text not in known]:
        raise WeightsmithError(
            f"{key}: {model.label} has no token {absent[0]}. "
            "Add it with `weightsmith resize-vocab --add-special-token`."
        )
    ids = _check_ids(model, key, [known[text] for text in texts])
    if key != STOP_TOKENS:
        return with_token_id(with_special_token(files, key, value), f"{key}_id", ids[0])
    if read_special_token(files, "eos_token") not in texts:  # servers stop at it too
        files = with_special_token(files, "eos_token", texts[0])
    return with_stop_ids(files, ids)


def _check_ids(model: Checkpoint, key: str, value: Any) -> Any:
    rows = Structure(model).roles.rows
    for id in value if isinstance(value, list) else [] if value is None else [value]:
        if type(id) is not int or id < 0 or 0 < rows <= id:
            raise WeightsmithError(f"{key}: {id!r:.40} is not the id of one of the {rows:,} rows of the embedding.")
    return value


def _with_tying(model: Checkpoint, is_tied: Any) -> Checkpoint:
    """Untying stores the head, which was the embedding. Tying needs a head that equals it, or none."""
    _fit_type(TIE_SETTING, True, "null" if is_tied is None else is_tied)
    if not is_tied:
        return untie(replace(model, tensors=Structure(model).loaded_tensors))
    tied = resolve_weight_tying(replace(model, files=model.files.with_setting(TIE_SETTING, True, everywhere=True)))
    if not tied.files.setting(TIE_SETTING):
        head = Structure(model).roles.head
        raise WeightsmithError(
            f"{TIE_SETTING}=true contradicts the tensors of {model.label}: {head} differs from the embedding. To tie "
            f"them all the same, add `drop={head!r}`."
        )
    return tied


def _with_chat_template(model: Checkpoint, given: Any) -> Checkpoint:
    if isinstance(given, str) and given not in NAMED_TEMPLATES and os.path.isfile(path := os.path.expanduser(given)):
        file = open_local_file(path)
        given = file.json().get(CHAT_TEMPLATE) if path.endswith(".json") else _read_text(file.contents(), given)
    if not isinstance(given, str) or not (given in NAMED_TEMPLATES or "{{" in given or "{%" in given):
        raise WeightsmithError(
            f"{CHAT_TEMPLATE} takes {', '.join(NAMED_TEMPLATES)}, Jinja text, or a file that holds such text, and not "
            f"{given!r:.60}."
        )
    from jinja2 import Environment, TemplateSyntaxError

    try:
        # transformers adds the loop controls, and a block of its own that parses as `with` does.
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub(r"\1with", given))
    except TemplateSyntaxError as error:
        raise WeightsmithError(f"The {CHAT_TEMPLATE} is not valid Jinja, at line {error.lineno}: {error}") from None
    except RecursionError:
        raise WeightsmithError(f"The {CHAT_TEMPLATE} is nested too deeply for Jinja. Simplify it.") from None
    lacking = "the chat template needs tokens that the tokenizer lacks; resize-vocab --add-special-token adds them"
    result, stops = set_template(model, given, lacking)
    return with_stop_tokens(result.with_note("chat template set, as asked"), stops)


def _read_text(data: bytes, label: str) -> str:
    try:
        return data.decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise WeightsmithError(f"{label} is not text in UTF-8. Save the template as UTF-8.") from None
