"""The bytes that tokens stand for, which can be compared between tokenizers that spell them differently."""

import re
from collections.abc import Callable
from enum import Enum
from typing import NamedTuple

from weightsmith.sidefiles import TOKENIZER, SideFiles
from weightsmith.tokenizer.roles import read_roles
from weightsmith.tokenizer.splitting import list_steps
from weightsmith.tokenizer.vocabulary import SENTENCEPIECE_FILES, VOCABULARY_FILES, Vocabulary

_VISIBLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
# Byte-level vocabularies spell each invisible byte as a letter from 256 up.
BYTE_LETTERS = {byte: 256 + index for index, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}

_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}
_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class TokenKind(Enum):
    TEXT = "text"
    FALLBACK = "fallback"  # SentencePiece's token for one byte of a character that has no token
    SPECIAL = "special"


class TokenBytes(NamedTuple):
    data: bytes
    kind: TokenKind = TokenKind.TEXT


def read_token_bytes(files: SideFiles, vocabulary: Vocabulary) -> dict[int, TokenBytes]:
    """Give each id's bytes. A token that starts a word starts with a space, however the tokenizer marks that."""
    decode = _choose_decoding(files)
    special = {text for text, flags in vocabulary.added.items() if flags["special"]}
    special |= set(read_roles(files, vocabulary).values())

    def read(text: str) -> TokenBytes:
        if text in special:
            return TokenBytes(_encode(text), TokenKind.SPECIAL)
        is_literal = text in vocabulary.added and decode is not _decode_piece
        return TokenBytes(_encode(text)) if is_literal else decode(text)

    return {id: read(text) for id, text in vocabulary.tokens.items()}


def _choose_decoding(files: SideFiles) -> Callable[[str], TokenBytes]:
    name = next(name for name in VOCABULARY_FILES if name in files)
    if name in SENTENCEPIECE_FILES:
        return _decode_piece
    if name != TOKENIZER:
        return _decode_byte_level if name == "vocab.json" else _decode_word_piece
    contents = files.json(TOKENIZER)
    steps = (step for stage in ("normalizer", "pre_tokenizer") for step in list_steps(contents.get(stage)))
    if any(step.get("type") == "ByteLevel" for step in steps):
        return _decode_byte_level
    return _decode_word_piece if contents["model"].get("continuing_subword_prefix") == "##" else _decode_piece


def _decode_byte_level(text: str) -> TokenBytes:
    try:
        return TokenBytes(text.translate(_BYTES).encode("latin-1"))
    except UnicodeEncodeError:  # a token that was put into the vocabulary as plain text
        return TokenBytes(_encode(text))


def _decode_piece(text: str) -> TokenBytes:
    if byte := _FALLBACK.fullmatch(text):
        return TokenBytes(bytes.fromhex(byte[1]), TokenKind.FALLBACK)
    return TokenBytes(_encode(text.replace(_SPACE, " ")))


def _decode_word_piece(text: str) -> TokenBytes:
    return TokenBytes(_encode(text[2:] if text.startswith("##") and text[2:] else f" {text}"))


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
