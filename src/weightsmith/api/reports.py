"""Evidence: what a model is, how two differ, and whether one works."""

import math
from collections.abc import Callable

from weightsmith.api.adapters import open_named_base
from weightsmith.api.arguments import to_location
from weightsmith.api.conversion import convert_if_needed
from weightsmith.api.model import Model, ModelLike, open, to_checkpoint, to_stored_checkpoint
from weightsmith.checkpoint import Kind
from weightsmith.engine.options import check_threads, parse_dtype, parse_size
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import Location, open_stored
from weightsmith.reports.diff.comparison import compare
from weightsmith.reports.diff.result import Diff
from weightsmith.reports.inspect.result import Inspection
from weightsmith.reports.inspect.survey import survey
from weightsmith.reports.verify.inputs import Inputs, check, check_libraries
from weightsmith.reports.verify.result import Verification
from weightsmith.storage.adapter_suffix import split_adapter
from weightsmith.tensors.evaluator import open_evaluator


def inspect(model: ModelLike) -> Inspection:
    """Tell what a model, an adapter, a delta or a training checkpoint is, from its headers alone."""
    return survey(to_stored_checkpoint(model if isinstance(model, Model) else open(model, stream=True)))


def diff(
    a: ModelLike,
    b: ModelLike,
    *,
    tolerance: float = 0.0,
    threads: int | None = None,
    memory: int | str | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Diff:
    """Compare every value, token and setting in one pass. Values at most `tolerance` apart count as the same.

    A model that is not saved yet is compared as it would be written. `memory` and `progress` are as in `Model.save`.
    """
    if not 0 <= tolerance < math.inf:
        raise WeightsmithError(f"The tolerance must be a number from 0 up, not {tolerance}.")
    check_threads(threads)
    budget = None if memory is None else parse_size(memory)
    sides = to_checkpoint(a), to_checkpoint(b)
    if sides[0].format != sides[1].format:
        sides = convert_if_needed(sides[0]), convert_if_needed(sides[1])
    with open_evaluator(threads, memory=budget) as evaluator:
        return compare(*sides, tolerance, progress, evaluator)


def verify(
    model: Location,
    *,
    base: Location | None = None,
    adapter: Location | None = None,
    against: Location | None = None,
    dtype: object = "float32",
    progress: Callable[[str], None] | None = None,
) -> Verification:
    """Run a saved model in transformers, in `dtype` on the CPU. Needs the `torch` extra.

    With `adapter` it must match PEFT's unmerged model, and with `against` that model, as closely as rounding allows.
    `base` defaults to the one that the adapter names. `progress` gets a line of text before each model is loaded.
    """
    if adapter is not None and against is not None:
        raise WeightsmithError("`adapter` excludes `against`. Give one of them.")
    if base is not None and adapter is None and against is None:
        raise WeightsmithError("`base` needs `adapter` or `against`. To compare with one model, use `against`.")
    if base is None and isinstance(against, str) and (pair := split_adapter(against)):
        (base, adapter), against = pair, None
    for given in (model, base, adapter, against):
        if isinstance(given, Model):
            raise WeightsmithError(
                "verify tests files as transformers loads them. Save the model, and give its folder."
            )
        if given is not None and isinstance(location := to_location(given), str) and split_adapter(location):
            raise WeightsmithError(
                f"{location} is no path, and verify tests files as transformers loads them. Save the model with "
                "`weightsmith merge-adapter`, and give its folder."
            )
    work = parse_dtype(dtype)
    check_libraries()
    inputs = Inputs(
        open_stored(model),
        None if base is None else open_stored(base),
        None if adapter is None else open_stored(adapter, adapter=True),
        None if against is None else open_stored(against),
    )
    if inputs.adapter and not inputs.base:
        inputs = inputs._replace(base=open_named_base([inputs.adapter.expect(Kind.ADAPTER)], open_stored))
        if not inputs.base:
            raise WeightsmithError("`adapter` needs `base`, the model that it was trained on, since it names none.")
    check(inputs, work)
    from weightsmith.reports.verify.run import run  # imports torch

    return run(inputs, work.name, progress or (lambda _: None))
