"""Reading options that are written as KEY=VALUE."""

import json
from collections.abc import Sequence
from typing import Any

from weightsmith.errors import WeightsmithError

_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def split_pairs(flag: str, form: str, texts: Sequence[str] | None) -> list[tuple[str, str]]:
    if malformed := [text for text in texts or () if "=" not in text]:
        raise WeightsmithError(f"{flag} expects {form}, not {malformed[0]}.")
    return [(key, value) for key, _, value in (text.partition("=") for text in texts or ())]


def parse_pairs(flag: str, form: str, texts: Sequence[str] | None, advice: str = "Keep one.") -> dict[str, str]:
    pairs: dict[str, str] = {}
    for key, value in split_pairs(flag, form, texts):
        if key in pairs:
            raise WeightsmithError(f"{flag} gives {key} twice. {advice}")
        pairs[key] = value
    return pairs


def parse_value(text: str) -> Any:
    """Read JSON. Anything else is text."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return _PYTHON_WORDS.get(text, text)
