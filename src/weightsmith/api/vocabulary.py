"""Growing a vocabulary."""

from collections.abc import Sequence

from weightsmith.api.arithmetic import as_list
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_side_files
from weightsmith.operations import resizing


def resize_vocab(
    model: ModelLike,
    *,
    tokenizer: ModelLike | None = None,
    add_tokens: Sequence[str] = (),
    pad_to_multiple: int = 1,
    pad_token: str | None = None,
) -> Model:
    """Give every token a row: those of `tokenizer` (a folder, which needs no weights) and the added ones.

    New rows of the embedding and the head start at the mean of the real rows.
    """
    source, tokens = None if tokenizer is None else to_side_files(tokenizer), as_list(add_tokens)
    return to_model(resizing.resize_vocab(to_checkpoint(model), source, tokens, pad_to_multiple, pad_token))
