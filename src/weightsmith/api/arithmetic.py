"""Weight arithmetic."""

from collections.abc import Mapping, Sequence

from weightsmith.api.arguments import as_dict, as_list, to_float
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.operations.arithmetic import calc as calc_operation
from weightsmith.operations.arithmetic import chat_vector as chat_vector_operation
from weightsmith.operations.arithmetic.expression import check_names, expand_lists, parse_expression


def chat_vector(
    subject: ModelLike,
    *,
    chat: ModelLike,
    base: ModelLike,
    scale: float = 1.0,
    exclude: Sequence[str] = (),
    chat_token_rows: bool = False,
) -> Model:
    """Return `subject + scale * (chat - base)`, with the chat model's template and stop tokens.

    Tensors that match a glob in `exclude` keep the subject's values. With `chat_token_rows`,
    excluded embeddings still get the chat model's rows for the template's special tokens.
    """
    inputs = to_checkpoint(subject), to_checkpoint(chat), to_checkpoint(base)
    return to_model(chat_vector_operation.chat_vector(*inputs, to_float(scale), as_list(exclude), chat_token_rows))


def calc(
    expression: str, models: Mapping[str, ModelLike], *, files_from: str | None = None, exclude: Sequence[str] = ()
) -> Model:
    """Compute a linear expression such as "a + 0.5*(b - c)". It is a delta when the models' coefficients sum to 0.

    The first model named, or the one that `files_from` names, gives the side files and the excluded tensors. A list
    of numbers, as in "a + [0.2, 0.8]*(b - c)", has one for each group of layers.
    """
    groups = list(map(parse_expression, expand_lists(expression)))
    check_names(groups[0], models := as_dict(models))
    opened = {name: to_checkpoint(models[name]) for name in groups[0]}
    return to_model(calc_operation.calc_by_layers(groups, opened, files_from, as_list(exclude)))
