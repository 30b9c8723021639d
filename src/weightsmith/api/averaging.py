"""Averaging models, or the checkpoints of a run."""

import os
from collections.abc import Sequence

from weightsmith.api.arguments import as_list, to_coefficient, to_integer, to_location
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.errors import WeightsmithError
from weightsmith.formats.runs import is_sorted_as_text, list_checkpoints, read_steps
from weightsmith.operations import averaging
from weightsmith.operations.arithmetic.linear import Term


def average(
    *models: ModelLike,
    last: int | None = None,
    ema: float | None = None,
    weights: Sequence[float] | None = None,
    exclude: Sequence[str] = (),
) -> Model:
    """Return the mean of the models, or of the `checkpoint-N` folders in one run's folder.

    `last` keeps only the latest, `ema` is the decay of a moving average, and `weights` count by their ratios.
    Checkpoints of one run are ordered by step. Adapters give an adapter, with the mean of their updates.
    """
    given = _expand_run(models)
    located = [os.fspath(to_location(model)) for model in given if not isinstance(model, Model)]
    steps = read_steps(located) if len(located) == len(given) else None
    order = sorted(range(len(given)), key=steps.__getitem__ if steps else int)
    if last is not None:
        if not 2 <= (last := to_integer(last)) <= len(given):
            raise WeightsmithError(f"`last` must be from 2 to the {len(given)} checkpoints that there are, not {last}.")
        order = order[-last:]
    numbers = None if weights is None else list(map(to_coefficient, as_list(weights)))
    if numbers and len(numbers) == len(given):  # each stays with the model that it was given for
        numbers = [numbers[place] for place in order]
    shares = averaging.compute_shares(len(order), numbers, None if ema is None else to_coefficient(ema))
    terms = [Term(share, to_checkpoint(given[place])) for share, place in zip(shares, order, strict=True) if share]
    is_series = steps or last or ema  # then the latest has the config and the tokenizer that count
    ordered = [terms[-1], *terms[:-1]] if is_series else terms
    result = averaging.average(ordered, as_list(exclude))
    result = result.with_headline("averaged", (f"{float(share):.3g} of {model.name}" for share, model in terms))
    if (last or ema) and not steps and is_sorted_as_text(located):
        result = result.with_warning(
            "the models count as oldest to latest in the order given, which is not that of the numbers in their names"
        )
    if ema and shares[0] > 0.5 and len(shares) > 2:
        result = result.with_warning(
            f"the oldest checkpoint makes {float(shares[0]):.0%} of the result, since --ema is the decay from one "
            "checkpoint to the next, and not from one step to the next"
        )
    inputs = {f"model{number}": model for number, (_, model) in enumerate(ordered, 1)}
    parameters = {"shares": [float(share) for share, _ in ordered], "exclude": as_list(exclude)}
    return to_model(result.with_step("average", parameters, inputs))


def _expand_run(models: Sequence[ModelLike]) -> Sequence[ModelLike]:
    if len(models) > 1:
        return models
    if not models or isinstance(models[0], Model):
        raise WeightsmithError("average needs at least two models, or the folder of a run.")
    run = os.fspath(to_location(models[0]))
    if len(found := list_checkpoints(run)) < 2:
        raise WeightsmithError(
            f"{run} has {'only one checkpoint' if found else 'no folders such as checkpoint-500'}. "
            "Give the folder of a run that saved several, or at least two models."
        )
    return found
