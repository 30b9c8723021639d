"""A tokenizer.json from Llama 3's list of ranked byte strings, which is all that PaddleNLP saves of it."""

import base64
import json
from collections.abc import Mapping
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.sidefiles import TOKENIZER
from weightsmith.storage.source import Source, memory_file
from weightsmith.tokenizer.token_bytes import BYTE_LETTERS

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SPECIAL_COUNT = 256
LONGEST_TOKEN = 1024  # bytes; the merges of a token take the square of its length to find

_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}


def build_llama3_tokenizer(ranks: Source, settings: Mapping[str, Any]) -> Source:
    """Write the JSON directly: the file's format is stable, unlike the classes of the tokenizers library."""
    vocab = _read_ranks(ranks)
    halves = ((word[:cut], word[cut:]) for word in vocab for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    special = _list_special_tokens(len(vocab), settings.get("added_tokens_decoder"))
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    to_words = {"type": "Split", "pattern": {"Regex": WORDS}, "behavior": "Isolated", "invert": False}
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    unused = dict.fromkeys(("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix"))
    options = {"fuse_unk": False, "byte_fallback": False, "ignore_merges": True}
    tokenizer = {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [{"id": id, "content": text, **flags} for id, text in enumerate(special, len(vocab))],
        "normalizer": {"type": "NFC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [to_words, to_bytes]},
        "post_processor": _build_post_processor(special[0], special[1], len(vocab), settings),
        "decoder": to_bytes | {"add_prefix_space": True, "use_regex": True},
        "model": {"type": "BPE", **unused, **options, "vocab": vocab, "merges": merges},
    }
    text = json.dumps(tokenizer, ensure_ascii=False, separators=(",", ":"))
    return memory_file(TOKENIZER, text.encode(errors="backslashreplace"))


def _build_post_processor(bos: str, eos: str, bos_id: int, settings: Mapping[str, Any]) -> dict[str, Any]:
    before = [{"SpecialToken": {"id": bos, "type_id": 0}}] if settings.get("add_bos_token", True) else []
    after = [{"SpecialToken": {"id": eos, "type_id": 0}}] if settings.get("add_eos_token") else []
    first, second = ([*before, {"Sequence": {"id": name, "type_id": 0}}, *after] for name in "AB")
    tokens = {text: {"id": text, "ids": [id], "tokens": [text]} for id, text in enumerate((bos, eos), bos_id)}
    return {"type": "TemplateProcessing", "single": first, "pair": first + second, "special_tokens": tokens}


def _read_ranks(ranks: Source) -> dict[str, int]:
    limits.JSON_FILE.check(ranks.size, ranks.label)
    try:
        lines = sorted(
            (int(rank), word) for word, rank in map(bytes.split, filter(None, ranks.contents().splitlines()))
        )
        vocab = {base64.b64decode(word).decode("latin-1").translate(BYTE_LETTERS): rank for rank, word in lines}
        if list(vocab.values()) != list(range(len(lines))) or max(map(len, vocab)) > LONGEST_TOKEN:
            raise ValueError
    except ValueError:
        raise WeightsmithError(f"{ranks.label} is not Llama 3's list of tokens. Download it again.") from None
    return vocab


def _list_special_tokens(first_id: int, listed: Any) -> list[str]:
    """List Llama 3's special tokens, renamed where the tokenizer's settings rename them."""
    reserved = (f"reserved_special_token_{number}" for number in range(SPECIAL_COUNT))
    usual = [f"<|{_NAMED.get(index) or next(reserved)}|>" for index in range(SPECIAL_COUNT)]
    given = (listed.get(str(first_id + index)) if isinstance(listed, dict) else None for index in range(SPECIAL_COUNT))
    names = [
        str(token.get("content")) if isinstance(token, dict) else name for token, name in zip(given, usual, strict=True)
    ]
    return names if len(set(names)) == SPECIAL_COUNT else usual
