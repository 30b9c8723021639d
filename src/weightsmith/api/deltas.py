"""Shipping a fine-tune as its difference from a base."""

from typing import Literal

from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_stored_checkpoint
from weightsmith.checkpoint import Kind
from weightsmith.engine.options import parse_dtype
from weightsmith.errors import WeightsmithError
from weightsmith.operations.delta import adding, exact, subtracting


def make_delta(
    base: ModelLike, target: ModelLike, *, format: Literal["exact", "additive"] = "exact", dtype: object = None
) -> Model:
    """Make the delta that turns `base` into `target`.

    An exact one is compressed, and restores every tensor and side file bit for bit. An additive one is
    `target - base` in a model folder, as FastChat has it, rounded to `dtype` (by default the target's).
    """
    if format not in ("exact", "additive"):
        raise WeightsmithError(f"Unknown delta format {format}. Use exact or additive.")
    if format == "exact" and dtype is not None:
        raise WeightsmithError("An exact delta keeps the target's dtypes. Give `dtype` when you apply it.")
    read = to_stored_checkpoint if format == "exact" else to_checkpoint
    original, tuned = read(base).expect(Kind.WEIGHTS), read(target).expect(Kind.WEIGHTS)
    if format == "exact":
        return to_model(exact.make(original, tuned))
    return to_model(subtracting.make(original, tuned, None if dtype is None else parse_dtype(dtype)))


def apply_delta(base: ModelLike, delta: ModelLike, *, subtracted_twice: bool | None = None) -> Model:
    """Restore the model that a delta of either format, or one that `calc` wrote, gives on its base.

    Hashes are checked as the values are read, so a wrong base may be refused only by `save`.
    `subtracted_twice` says whether the base was subtracted twice from a tied embedding, as FastChat's make_delta does.
    A delta that looks so is refused until it is given.
    """
    original, change = to_stored_checkpoint(base), to_stored_checkpoint(delta)
    if original.kind in (Kind.DELTA, Kind.EXACT_DELTA) and change.kind is Kind.WEIGHTS:
        raise WeightsmithError(
            f"{original.label} is a delta and {change.label} is a model, so the two are swapped. "
            "The base comes first, then the delta."
        )
    original.expect(Kind.WEIGHTS)
    change.expect(Kind.DELTA, Kind.EXACT_DELTA, Kind.WEIGHTS)
    if subtracted_twice and change.kind is not Kind.WEIGHTS:
        raise WeightsmithError(f"weightsmith made {change.label}, and subtracts once. Leave out `subtracted_twice`.")
    if change.kind is Kind.EXACT_DELTA:
        return to_model(exact.apply(original, change))
    return to_model(adding.apply(to_checkpoint(base), to_checkpoint(delta), subtracted_twice))
