"""Which token has which id."""

import re
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import compress, count
from typing import Any
from weakref import WeakValueDictionary

import xxhash

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.sidefiles import ADDED_TOKENS, SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, SideFiles

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model")
VOCABULARY_FILES = (TOKENIZER, *SENTENCEPIECE_FILES, "vocab.json", "vocab.txt")  # in order of authority

_RESERVED = re.compile(
    r"[<\[].*(reserved|unused|extra|placeholder|dummy|(control|special|pad)_?\d).*[>\]]", re.IGNORECASE
)
_SPECIAL_ROLES = tuple(f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))
# Their tokenizer classes shift or extend the SentencePiece ids as they load.
_RENUMBERED = ("t5", "xlm-roberta", "camembert", "mbart", "m2m_100", "pegasus", "xglm")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokens: Mapping[int, str]
    added: Mapping[str, Mapping[str, bool]]  # tokens that are never split, with their flags

    @cached_property
    def ids(self) -> dict[str, int]:
        return {text: id for id, text in self.tokens.items()}

    @cached_property
    def size(self) -> int:
        return max(self.tokens, default=-1) + 1

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii(sorted(self.tokens.items())).encode())

    def find(self, id: int, other: "Vocabulary") -> int | None:
        """Find this vocabulary's id for the other's token: by its text, or else as a reserved slot that was renamed."""
        text, occupant = other.tokens.get(id), self.tokens.get(id)
        if text is None or text == occupant:
            return None if text is None else id
        if text in self.ids:
            return self.ids[text]
        is_renamed = occupant is not None and occupant not in other.ids and (is_reserved(occupant) or is_reserved(text))
        return id if is_renamed else None

    def select(self, mask: Iterable[bool]) -> list[str]:
        """List the tokens at whose ids the mask is true."""
        return [self.tokens[id] for id in compress(count(), mask) if id in self.tokens]

    def overlap(self, other: "Vocabulary") -> float:
        """Measure the share of the smaller vocabulary's ordinary tokens that the other has too."""
        here, there = (side.ids.keys() - side.added.keys() for side in (self, other))
        smaller, larger = (here, other.ids) if len(here) <= len(there) else (there, self.ids)
        return sum(text in larger or is_reserved(text) for text in smaller) / len(smaller) if smaller else 1.0


def is_reserved(text: str) -> bool:
    return len(text) < 100 and bool(_RESERVED.fullmatch(text))


def read_token_flags(given: Mapping[str, Any]) -> dict[str, bool]:
    return {flag: bool(given.get(flag)) for flag in _FLAGS}


_parsed: "WeakValueDictionary[bytes, Vocabulary]" = WeakValueDictionary()
_latest: deque[Vocabulary] = deque(maxlen=1)  # keeps one alive between the steps of an operation


def read_vocabulary(files: SideFiles) -> Vocabulary | None:
    """Read the vocabulary, if there is a file that we know. Equal files give the same object, parsed once."""
    name = next((name for name in VOCABULARY_FILES if name in files), None)
    if name is None:
        return None
    limits.JSON_FILE.check(files[name].size, files[name].label)
    extras = files.json(ADDED_TOKENS), files.json(TOKENIZER_CONFIG).get("added_tokens_decoder") or {}
    key = xxhash.xxh3_128_digest(files[name].contents()) + ascii(extras).encode()
    try:
        vocabulary = _parsed.get(key) or _parsed.setdefault(key, _parse(files, name, *extras))
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
        raise WeightsmithError(
            f"{files[name].label} and the files beside it do not hold a vocabulary that weightsmith can read. "
            "Download the tokenizer again, or save it with transformers."
        ) from None
    _latest.append(vocabulary)
    return vocabulary


def _parse(files: SideFiles, name: str, listed: Mapping[str, int], decoder: Mapping[str, Any]) -> Vocabulary:
    added = {int(id): {"content": text} for text, id in listed.items()}
    ordinary: Mapping[str, int] | Iterable[str]
    if name == TOKENIZER:
        contents = files.json(name)
        vocab = contents["model"]["vocab"]
        ordinary = vocab if isinstance(vocab, dict) else [piece for piece, _score in vocab]
        added |= {token["id"]: token for token in contents.get("added_tokens") or ()}
    elif name in SENTENCEPIECE_FILES:
        from sentencepiece import SentencePieceProcessor

        model = SentencePieceProcessor(model_proto=files[name].contents())
        ordinary = model.id_to_piece(list(range(model.get_piece_size())))
    elif name == "vocab.json":
        ordinary = files.json(name)
    else:
        ordinary = [line.decode() for line in files[name].contents().splitlines()]
    added |= {int(id): token for id, token in decoder.items()}
    tokens = {id: text for text, id in ordinary.items()} if isinstance(ordinary, dict) else dict(enumerate(ordinary))
    tokens |= {id: token["content"] for id, token in added.items()}
    if set(map(type, tokens)) != {int} or set(map(type, tokens.values())) != {str} or min(tokens) < 0:
        raise ValueError
    limits.TOKEN_ID.check(max(tokens), files[name].label)
    return Vocabulary(tokens, {token["content"]: read_token_flags(token) for token in added.values()})


def check_ids_are_listed(files: SideFiles) -> None:
    """Refuse tokens that get their ids only as transformers loads them, whose rows we would take for padding."""
    if not (vocabulary := read_vocabulary(files)):
        return
    settings = files.json(SPECIAL_TOKENS) | files.json(TOKENIZER_CONFIG)
    lists = (settings.get(key) for key in ("additional_special_tokens", "extra_special_tokens"))
    named = [*map(settings.get, _SPECIAL_ROLES), *(t for tokens in lists if isinstance(tokens, list) for t in tokens)]
    texts = (token.get("content") if isinstance(token, dict) else token for token in named)
    unlisted = [text for text in texts if isinstance(text, str) and text and text not in vocabulary.ids]
    if unlisted or (TOKENIZER not in files and files.setting("model_type") in _RENUMBERED):
        file = next(files[name] for name in VOCABULARY_FILES if name in files)
        raise WeightsmithError(
            f"{file.label} does not give the ids of all its tokens ({abridge(unlisted) or 'they are set on loading'}). "
            "Load the tokenizer in transformers and write it back with `save_pretrained`, which records them."
        )
