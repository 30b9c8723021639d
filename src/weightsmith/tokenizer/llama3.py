"""A tokenizer.json from Llama 3's list of ranked byte strings, which is all that PaddleNLP saves of it."""

import base64
from collections.abc import Mapping
from typing import Any

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.sidefiles import TOKENIZER
from weightsmith.storage.source import Source, memory_file

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
SPECIAL_COUNT = 256
LONGEST_TOKEN = 1024  # bytes; the merges of a token take the square of its length to find

_NAMED = {0: "begin_of_text", 1: "end_of_text", 6: "start_header_id", 7: "end_header_id", 9: "eot_id"}
_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
# Byte-level vocabularies spell each invisible byte as a letter from 256 up.
_LETTERS = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}


def build_llama3_tokenizer(ranks: Source, settings: Mapping[str, Any]) -> Source:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

    vocab = _read_ranks(ranks)
    halves = ((word[:cut], word[cut:]) for word in vocab for cut in range(1, len(word)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True))
    tokenizer.normalizer = normalizers.NFC()
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(WORDS), "isolated"), to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    special = _list_special_tokens(len(vocab), settings.get("added_tokens_decoder"))
    tokenizer.add_special_tokens(special)
    before = special[:1] if settings.get("add_bos_token", True) else []
    after = special[1:2] if settings.get("add_eos_token") else []
    tokenizer.post_processor = processors.TemplateProcessing(
        single=[*before, "$A", *after],
        pair=[*before, "$A", *after, *before, "$B", *after],
        special_tokens=[(text, len(vocab) + index) for index, text in enumerate(special[:2])],
    )
    return memory_file(TOKENIZER, tokenizer.to_str().encode())


def _read_ranks(ranks: Source) -> dict[str, int]:
    limits.JSON_FILE.check(ranks.size, ranks.label)
    try:
        lines = sorted(
            (int(rank), word) for word, rank in map(bytes.split, filter(None, ranks.contents().splitlines()))
        )
        vocab = {base64.b64decode(word).decode("latin-1").translate(_LETTERS): rank for rank, word in lines}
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
