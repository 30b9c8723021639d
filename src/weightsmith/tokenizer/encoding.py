"""Turning text into ids, without transformers."""

from collections.abc import Callable
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.sidefiles import TOKENIZER, SideFiles
from weightsmith.tokenizer.vocabulary import read_vocabulary


def load_encoder(files: SideFiles) -> Callable[[str, str], list[int]] | None:
    """Return a function of a first token, which may be empty, and a text. It adds no other special token."""
    if not (vocabulary := read_vocabulary(files)):
        return None
    if TOKENIZER in files:
        tokenizer = _load_tokenizer(files)
        return lambda first, text: list(tokenizer.encode(first + text, add_special_tokens=False).ids)
    if "tokenizer.model" not in files:
        return None
    from sentencepiece import SentencePieceProcessor

    model = SentencePieceProcessor(model_proto=files["tokenizer.model"].contents())
    return lambda first, text: [*([vocabulary.ids[first]] if first else []), *model.encode(text)]


def _load_tokenizer(files: SideFiles) -> Any:
    """Leave out the truncation and the padding, which a tokenizer saves from its last call."""
    from tokenizers import Tokenizer

    contents = files[TOKENIZER].contents()
    try:
        tokenizer: Any = Tokenizer.from_str(contents.decode())
        if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
            tokenizer.truncation = tokenizer.padding = None
            return tokenizer.compile()
    except Exception as error:  # the library has no class of its own for errors
        raise WeightsmithError(
            f"The tokenizers library cannot read {files[TOKENIZER].label}: {error}. Upgrade it, or download the "
            "tokenizer again."
        ) from None
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
