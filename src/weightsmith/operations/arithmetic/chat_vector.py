"""`subject + scale * (chat - base)`."""

import math
from collections.abc import Sequence
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.history import SaveChecks
from weightsmith.operations.arithmetic.linear import Term, combine
from weightsmith.operations.slips import LARGEST_USUAL_FACTOR, is_made_from, warn_of_large_values
from weightsmith.tensors.sums import to_fraction
from weightsmith.tokenizer.chat import read_chat_template


def chat_vector(
    subject: Checkpoint,
    chat: Checkpoint,
    base: Checkpoint,
    scale: float = 1.0,
    exclude: Sequence[str] = (),
    chat_token_rows: bool = False,
) -> Checkpoint:
    inputs = {"subject": subject, "chat": chat, "base": base}
    for model in inputs.values():
        model.expect(Kind.WEIGHTS)
    if not math.isfinite(scale):
        raise WeightsmithError(f"The scale must be a finite number, not {scale}.")
    terms = [Term(Fraction(1), subject), Term(to_fraction(scale), chat), Term(-to_fraction(scale), base)]
    result, kept = combine(terms, exclude, template_source=1, chat_token_rows=chat_token_rows)
    if chat_token_rows and not kept:
        raise WeightsmithError("`chat_token_rows` only has an effect when `exclude` leaves out the embeddings.")
    if not chat_token_rows:
        text = (
            "with these excluded the end-of-turn token may be untrained, and the model may never stop; "
            "--chat-token-rows takes the chat model's rows for the template's special tokens"
        )
        result = result.with_warning(text, kept)
    if chat.files and not read_chat_template(chat.files):
        swapped = f", but {base.name} has one. Are --chat and --base swapped?" if read_chat_template(base.files) else ""
        result = result.with_warning(f"{chat.name} has no chat template{swapped}")
    if scale > 0 and is_made_from(subject, chat):
        result = result.with_warning(
            f"{subject.name} was made from {chat.name}, so it may have this chat vector already"
        )
    result = warn_of_large_values(result, [("--scale", scale, LARGEST_USUAL_FACTOR)])
    parameters = {"scale": scale, "exclude": list(exclude), "chat_token_rows": chat_token_rows}
    return result.with_step("chat-vector", parameters, inputs, SaveChecks(subject.tensors, subject.label))
