"""Telling tokens and keys, which must not be copied into a result that may be published."""

import re

from weightsmith.sidefiles import TOKENIZER_CONFIG, TOKENIZER_FILE
from weightsmith.storage.source import Source

LARGEST_SEARCHED = 1 << 20  # bytes

_NAME = re.compile(
    r"(?<![a-z])((hf|hub|huggingface|api|access|auth|wandb|github|openai|private)[-_.]?(token|key)s?"
    r"|secrets?|credentials?|passwords?|service[-_]?account|kaggle\.json|id_(rsa|ecdsa|ed25519))(?![a-z])"
    r"|^token(\.txt|\.json)?$|\.(env|pem|key|p12|pfx)$",
    re.IGNORECASE,
)
# A private key, and the tokens of the Hub, AWS, GitHub, and OpenAI or Anthropic.
_SECRET = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----|hf_[A-Za-z0-9]{34}|AKIA[0-9A-Z]{16}|gh[opsu]_[A-Za-z0-9]{36}"
    rb"|\bsk-(?:(?:proj|ant)-[\w-]{32}|[A-Za-z0-9]{32})"
)


def is_named_private(name: str) -> bool:
    return bool(_NAME.search(name.rpartition("/")[2]))


def holds_secret(name: str, file: Source) -> bool:
    """Search a small text file. A vocabulary is not searched, since any text may be a token."""
    if not name.endswith((".json", ".txt", ".py")) or (TOKENIZER_FILE.fullmatch(name) and name != TOKENIZER_CONFIG):
        return False
    return file.size <= LARGEST_SEARCHED and bool(_SECRET.search(file.contents().replace(b"\0", b"")))  # or UTF-16
