"""From GGUF's keys to the files with which transformers tokenises as llama.cpp does."""

import json
from typing import Any

import numpy as np

from weightsmith.formats.gguf.container import Metadata
from weightsmith.formats.gguf.tokenizer import keys
from weightsmith.formats.gguf.tokenizer.pre_tokenizers import OTHER_NAMES, PRE_TOKENIZERS, build_stage
from weightsmith.sidefiles import TOKENIZER, TOKENIZER_CONFIG
from weightsmith.storage.source import Source, json_file, memory_file

_ADD_BOS_BY_DEFAULT = ("llama-bpe", "tekken")


def restore_token_ids(metadata: Metadata) -> dict[str, Any]:
    """Give the ids that a config and a generation config state."""
    ids = {key.removeprefix(keys.PREFIX): int(id) for key, id in metadata.items() if isinstance(id, np.integer)}
    stops = list(dict.fromkeys(ids[key] for key in keys.STOP_KEYS if key in ids))
    found = {"bos_token_id": ids.get("bos_token_id"), "pad_token_id": ids.get("padding_token_id")}
    return found | {"eos_token_id": stops if len(stops) > 1 else next(iter(stops), None)}


def restore_tokenizer(metadata: Metadata) -> dict[str, Source]:
    """Give the files, or none if the tokenizer is absent, damaged, or of a kind that weightsmith does not know."""
    found = {key.removeprefix(keys.PREFIX): value for key, value in metadata.items() if key.startswith(keys.PREFIX)}
    try:
        contents, roles = _build_tokenizer(found, bool(keys.PHI3.search(str(metadata.get("general.name")))))
    except (LookupError, TypeError, ValueError, AttributeError):
        return {}
    templates = {key: text for key, text in metadata.items() if key.startswith(keys.TEMPLATE) and isinstance(text, str)}
    named = [{"name": key[len(keys.TEMPLATE) + 1 :] or "default", "template": text} for key, text in templates.items()]
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "clean_up_tokenization_spaces": False, **roles}
    if templates:
        settings["chat_template"] = templates[keys.TEMPLATE] if list(templates) == [keys.TEMPLATE] else named
    return {
        TOKENIZER: memory_file(TOKENIZER, json.dumps(contents, ensure_ascii=False).encode()),
        TOKENIZER_CONFIG: json_file(TOKENIZER_CONFIG, settings),
    }


def _build_tokenizer(found: Metadata, is_phi3: bool) -> tuple[dict[str, Any], dict[str, str]]:
    is_byte_level = {keys.BYTE_LEVEL: True, keys.SENTENCEPIECE: False}[found["model"]]
    tokens: list[str] = [
        text if is_byte_level or text.strip(" ") else keys.SPACE * len(text) for text in found["tokens"]
    ]
    types = found["token_type"].tolist() if "token_type" in found else [keys.NORMAL] * len(tokens)
    id_keys = keys.ROLE_KEYS | {"eos_token": keys.STOP_KEYS[0]}
    roles = {role: tokens[found[key]] for role, key in id_keys.items() if key in found}
    while tokens[-1] == keys.name_gap(len(tokens) - 1):
        tokens.pop()
    flags = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
    added = [
        {"id": id, "content": text, **flags, "special": types[id] != keys.ADDED}
        | {"rstrip": is_phi3 and text not in keys.PHI3_KEEPS_SPACES}
        for id, text in enumerate(tokens)
        if types[id] in (keys.UNKNOWN, keys.SPECIAL, keys.ADDED)
    ]
    vocab = {text: id for id, text in enumerate(tokens)}
    stages = _build_byte_level(found) if is_byte_level else _build_sentencepiece(found, vocab, types, roles)
    stages["model"] |= {"type": "BPE", "vocab": vocab}
    adds_bos = found.get("add_bos_token", not is_byte_level or found.get("pre") in _ADD_BOS_BY_DEFAULT)
    ends = [
        roles.get("bos_token") if adds_bos else None,
        roles.get("eos_token") if found.get("add_eos_token") else None,
    ]
    return {"version": "1.0", "added_tokens": added, "post_processor": _build_template(ends, vocab), **stages}, roles


def _build_byte_level(found: Metadata) -> dict[str, Any]:
    known = PRE_TOKENIZERS[OTHER_NAMES.get(found["pre"]) or found["pre"]]
    return {
        "pre_tokenizer": (stage := build_stage(known)),
        "decoder": stage["pretokenizers"][-1],
        "model": {"ignore_merges": known.ignores_merges, "merges": [merge.split(" ") for merge in found["merges"]]},
    }


def _build_sentencepiece(
    found: Metadata, vocab: dict[str, int], types: list[int], roles: dict[str, str]
) -> dict[str, Any]:
    """Make a merge of each way to join two tokens into a third, in the order of the third's score."""
    scores, adds_space = found["scores"].tolist(), bool(found.get("add_space_prefix", True))
    pieces = (text for text, id in vocab.items() if types[id] in (keys.NORMAL, keys.ADDED))
    merges = [
        [text[:cut], text[cut:]]
        for text in sorted(pieces, key=lambda text: -scores[vocab[text]])
        for cut in range(1, len(text))
        if text[:cut] in vocab and text[cut:] in vocab
    ]
    marking = [{"type": "Prepend", "prepend": keys.SPACE}] * adds_space + [_replace(" ", keys.SPACE)]
    unmarking = [_replace(keys.SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}]
    unmarking += [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * adds_space
    return {
        "normalizer": {"type": "Sequence", "normalizers": marking},
        "decoder": {"type": "Sequence", "decoders": unmarking},
        "model": {"unk_token": roles.get("unk_token"), "fuse_unk": True, "byte_fallback": True, "merges": merges},
    }


def _replace(old: str, new: str) -> dict[str, Any]:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _build_template(ends: list[str | None], vocab: dict[str, int]) -> dict[str, Any]:
    def surround(sequence: str, type_id: int) -> list[Any]:
        first, last = ([{"SpecialToken": {"id": end, "type_id": type_id}}] if end else [] for end in ends)
        return [*first, {"Sequence": {"id": sequence, "type_id": type_id}}, *last]

    return {
        "type": "TemplateProcessing",
        "single": surround("A", 0),
        "pair": [*surround("A", 0), *surround("B", 1)],
        "special_tokens": {end: {"id": end, "ids": [vocab[end]], "tokens": [end]} for end in ends if end},
    }
