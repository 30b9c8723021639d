"""`calc`: a linear expression over named models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.operations.arithmetic.linear import Term, combine, sum_weights
from weightsmith.tokenizer.chat import add_stop_tokens, list_stop_tokens, read_chat_template


def calc(terms: Mapping[str, Term], files_from: str | None = None, exclude: Sequence[str] = ()) -> Checkpoint:
    """Sum the terms. The first model, or the one that `files_from` names, gives the side files and the dtypes."""
    models = [name for name, term in terms.items() if term.checkpoint.kind is Kind.WEIGHTS]
    first = files_from or (models or list(terms))[0]
    if first not in terms:
        raise WeightsmithError(f"The side files cannot come from {first}: the expression names {abridge(terms)}.")
    primary, *others = terms[first], *(term for name, term in terms.items() if name != first)
    templated = [i for i, (weight, model) in enumerate(others, 1) if weight > 0 and read_chat_template(model.files)]
    chat = templated[0] if len(templated) == 1 and not read_chat_template(primary.checkpoint.files) else 0
    result, _ = combine([primary, *others], exclude, chat)
    for _, model in (others[i - 1] for i in templated if i != chat):
        files, added = add_stop_tokens(result.files, list_stop_tokens(model.files))
        result = replace(result, files=files).with_note(f"stop tokens from {model.name}", added)
    if len(templated) > 1 and not read_chat_template(result.files):
        text = "the result has no chat template, because several added models have one; pick with --files-from"
        result = result.with_warning(text, (others[i - 1].checkpoint.name for i in templated))
    if (total := sum_weights(terms.values())) not in (0, 1):
        result = result.with_warning(
            f"the models' coefficients sum to {float(total):g}, not 1, so every weight is scaled by about that much",
        )
    coefficients = {name: float(term.weight) for name, term in terms.items()}
    parameters = {"coefficients": coefficients, "files_from": first, "exclude": list(exclude)}
    return result.with_step("calc", parameters, {name: term.checkpoint for name, term in terms.items()})
