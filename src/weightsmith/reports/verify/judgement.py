"""From measurements to a verdict. docs/verify.md gives the reasons for the thresholds."""

from collections.abc import Iterator
from dataclasses import replace

from weightsmith.errors import abridge, pluralise
from weightsmith.naming.roles import find_roles
from weightsmith.reports.folding import fold_names
from weightsmith.reports.verify.inputs import Inputs
from weightsmith.reports.verify.result import Comparison, Verification
from weightsmith.reports.wording import figure, percent
from weightsmith.tokenizer.vocabulary import read_vocabulary

# Times the KL that rounding is expected to cost. The median is steady, so it is held close. The mean alone shows
# a fault at a few positions, but on untrained tokens it swings twentyfold from one rounding to the next.
MEDIAN_MARGIN, MEAN_MARGIN = 3, 30
ARITHMETIC_NOISE = 1e-9  # the KL of float32 sums taken in another order
MOST_OF_EFFECT = 0.5  # a model this far from the reference fails, whatever the cause
NOTABLE_ROUNDING = 0.05  # of the effect's KL


def judge(found: Verification) -> Verification:
    problems, warnings = [*found.problems, *_judge_loading(found)], list(found.warnings)
    if found.comparison:
        problems += _judge_comparison(found.comparison)
        warnings += _list_doubts(found.comparison)
    if found.chat and found.chat.ignored_end:
        problems.append(
            f"The model ended its turn with {found.chat.ignored_end}, which is not a stop token, so generation "
            "would run on. Add its id to eos_token_id in generation_config.json."
        )
    elif found.chat and not found.chat.stopped:
        # A faithful copy of a model that rambles is not at fault.
        (warnings if found.comparison else problems).append(
            f"A chat turn had not stopped after {found.chat.tokens} tokens."
        )
    return replace(found, problems=tuple(problems), warnings=tuple(warnings))


def find_lost_tokens(inputs: Inputs) -> Iterator[str]:
    """Compare the tokenizers, since logits for the same ids cannot show that the ids mean other tokens."""
    reference = inputs.adapter or inputs.against
    actual, wanted = read_vocabulary(inputs.model.files), read_vocabulary(reference.files) if reference else None
    if actual and wanted and reference:
        rows = find_roles(inputs.model.tensors).rows or actual.size
        had_rows = inputs.reference_rows or wanted.size  # some tokenizers have tokens that never had a row
        lost = [t for id, t in sorted(wanted.tokens.items()) if actual.tokens.get(id) != t or rows <= id < had_rows]
        if lost:
            yield f"{pluralise(len(lost), 'token')} of {reference.name} missing or at another id: {abridge(lost)}."


def _judge_loading(found: Verification) -> Iterator[str]:
    for names, what in (
        (found.missing, "missing, and filled with random values"),
        (found.misshapen, "of another shape than the config gives"),
        (found.unexpected, f"that {found.architecture} has no place for"),
    ):
        if names:
            yield f"{pluralise(len(names), 'tensor')} {what}: {abridge(fold_names(names))}."
    if found.finite is False:
        yield "The logits hold NaN or Inf. `weightsmith diff` shows which tensors do."


def _judge_comparison(found: Comparison) -> Iterator[str]:
    model, rounding, present = found.model, found.rounding, found.effect_present
    share = "" if present is None else f" It has {round(present, 2) + 0.0:.2f} times the effect that it should."
    for name, kl, allowed in (
        ("median", model.median_kl, MEDIAN_MARGIN * rounding.median_kl),
        ("mean", model.kl, MEAN_MARGIN * rounding.kl),
    ):
        if kl > allowed + ARITHMETIC_NOISE:
            sizes = f"the {name} KL is {figure(kl)}, and rounding allows {figure(allowed)}"
            yield f"It differs from {found.reference}: {sizes}.{share}"
            return
    if (effect := _measure_effect(found)) and model.median_kl > MOST_OF_EFFECT * effect:
        yield (
            f"It is hardly closer to {found.reference} than the base is.{share} The update may be too small for "
            "the dtype: merge with --dtype float32."
        )


def _list_doubts(found: Comparison) -> Iterator[str]:
    if (effect := _measure_effect(found)) and (share := found.rounding.median_kl / effect) > NOTABLE_ROUNDING:
        yield (
            f"Rounding costs {percent(share, 2)} of the effect's KL, so a small mistake could hide in it. "
            "A float32 merge, run in float32, gives a sharper test."
        )


def _measure_effect(found: Comparison) -> float | None:
    """Return the base's median KL, unless there is no base or most positions are unaffected."""
    return found.base.median_kl if found.base and found.base.median_kl > ARITHMETIC_NOISE else None
