"""The weighted mean of models, or of adapters' updates."""

from collections.abc import Sequence
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.naming.peft import holds_adapter
from weightsmith.operations.arithmetic.calc import calc
from weightsmith.operations.arithmetic.linear import Term
from weightsmith.tensors.sums import to_fraction


def compute_shares(count: int, weights: Sequence[Fraction] | None, ema: Fraction | None) -> list[Fraction]:
    """Give each model its share. A moving average starts at the first, and keeps `ema` of itself at each later one."""
    if ema is not None:
        if weights is not None:
            raise WeightsmithError("`ema` decides the weights, so it cannot go with `weights`.")
        if not 0 < ema < 1:
            raise WeightsmithError(f"`ema` is a decay between 0 and 1, such as 0.8, not {float(ema):g}.")
        weights = [ema ** (count - 1), *((1 - ema) * ema**later for later in reversed(range(count - 1)))]
        weights = [to_fraction(float(weight)) for weight in weights]  # exact powers grow to hundreds of digits
    weights = [Fraction(1)] * count if weights is None else weights
    if len(weights) != count:
        raise WeightsmithError(f"`weights` needs one value for each of the {count} models, not {len(weights)}.")
    if not (total := sum(weights, Fraction())):
        raise WeightsmithError("The weights sum to 0, so they give no mean. For a difference, use `weightsmith calc`.")
    return [weight / total for weight in weights]


def average(terms: Sequence[Term], exclude: Sequence[str]) -> Checkpoint:
    """Sum the terms. The first gives the side files, the dtypes and the excluded tensors."""
    first = terms[0].checkpoint
    for _, model in terms:
        if _find_kind(model) is not _find_kind(first):
            raise WeightsmithError(
                f"{first.label} and {model.label} are of different kinds, {_find_kind(first).value} and "
                f"{_find_kind(model).value}. "
                "To average a model with an adapter, write the adapter as BASE+ADAPTER."
            )
    if _find_kind(first) is not Kind.ADAPTER:
        return calc({f"model{number}": term for number, term in enumerate(terms, 1)}, exclude=exclude)
    if exclude:
        raise WeightsmithError("`exclude` is for models. To use it with adapters, write each as BASE+ADAPTER.")
    from weightsmith.operations.combining.stacking import combine_adapters

    return combine_adapters([model for _, model in terms], [float(share) for share, _ in terms], None)


def _find_kind(model: Checkpoint) -> Kind:
    """Count a model with LoRA layers left in it as an adapter, whose factors must not be averaged."""
    has_own_code = bool(model.files.config.get("auto_map"))  # which may have such layers by design
    return Kind.ADAPTER if holds_adapter(model.tensors) and not has_own_code else model.kind
