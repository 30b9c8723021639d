"""`MODEL+ADAPTER`, which stands for the model with the adapter merged in."""

import os
import re


def split_adapter(text: str) -> tuple[str, str] | None:
    """Split at a plus sign, unless the text is a path that exists. Either part may have a plus in its own name."""
    if _exists(text):
        return None
    pairs = [(text[: plus.start()].strip(), text[plus.end() :].strip()) for plus in re.finditer(r"\+", text)]
    return max(filter(all, reversed(pairs)), key=lambda pair: sum(map(_exists, pair)), default=None)


def _exists(text: str) -> bool:
    """A `#NAME` at the end picks one model of a checkpoint."""
    return any(os.path.exists(os.path.expanduser(path)) for path in (text, re.sub(r"#[^+/]*$", "", text)))
