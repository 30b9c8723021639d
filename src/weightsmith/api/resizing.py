"""Growing a vocabulary."""

from collections.abc import Sequence

from weightsmith.api.arguments import as_list, to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_side_files
from weightsmith.checkpoint import Kind
from weightsmith.errors import WeightsmithError
from weightsmith.operations.resizing import grow_vocabulary


def resize_vocab(
    model: ModelLike,
    *,
    tokenizer: ModelLike | None = None,
    add_tokens: Sequence[str] = (),
    add_special_tokens: Sequence[str] = (),
    pad_to_multiple: int = 1,
    pad_token: str | None = None,
) -> Model:
    """Give every token a row: those of `tokenizer` (a folder, which needs no weights) and the added ones.

    New rows of the embedding and the head start at the mean of the real rows. Decoding can skip special tokens.
    """
    source, tokens = None if tokenizer is None else to_side_files(tokenizer), as_list(add_tokens)
    special, pad_to_multiple = as_list(add_special_tokens), to_integer(pad_to_multiple)
    before = to_checkpoint(model).expect(Kind.WEIGHTS)
    result = grow_vocabulary(before, source.files if source else None, tokens, pad_to_multiple, pad_token, special)
    if result.tensors == before.tensors and result.files == before.files:
        raise WeightsmithError(
            f"Nothing would change: {before.label} already has a row for each token. "
            "Ask for more with `add_tokens`, `tokenizer` or `pad_to_multiple`."
        )
    parameters = {"add_tokens": tokens, "pad_to_multiple": pad_to_multiple, "pad_token": pad_token}
    parameters |= {"add_special_tokens": special} if special else {}
    inputs = {"model": before} | ({"tokenizer": source} if source else {})
    return to_model(result.with_step("resize-vocab", parameters, inputs))
