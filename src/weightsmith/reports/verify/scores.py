"""Comparing predictions, and measuring how much of a difference rounding alone would make."""

from collections.abc import Collection, Iterator
from dataclasses import astuple
from statistics import fmean, median
from typing import Any

import torch
import xxhash

from weightsmith.reports.verify.probes import predict
from weightsmith.reports.verify.result import Score

DRAWS = 3
CHUNK = 1 << 22  # elements


def score(reference: Any, other: Any) -> Score:
    kls, same, largest = [], 0, 0.0
    for wanted, got in _iterate_rows(reference, other):
        expected = wanted.log_softmax(0)
        kls.append(max(float(expected.exp() @ (expected - got.log_softmax(0))), 0.0))  # in this order, NaN stays NaN
        same += bool(wanted.argmax() == got.argmax())
        largest = max(largest, float((wanted - got).abs().max()))
    return Score(fmean(kls), median(kls), same / len(kls), largest)


def measure_effect(reference: Any, base: Any, model: Any) -> float | None:
    """Regress the model's move from the base on the reference's, with each token weighted by its probability."""
    along = full = 0.0
    for wanted, start, got in _iterate_rows(reference, base, model):
        weights, effect = wanted.softmax(0), wanted - start
        effect -= weights @ effect  # shifting all logits changes nothing
        along += float(weights @ (effect * (got - start)))
        full += float(weights @ (effect * effect))
    return along / full if full else None


def _iterate_rows(*sides: Any) -> Iterator[list[Any]]:
    """Yield each position's logits in float64, over the tokens that every side has."""
    width = min(side.shape[1] for side in sides)
    for rows in zip(*sides, strict=True):
        yield [row[:width].double() for row in rows]


def fingerprint_all(model: Any) -> set[bytes]:
    return set(map(_fingerprint, model.parameters()))


def _fingerprint(weight: Any) -> bytes:
    return xxhash.xxh3_128_digest(weight.detach().contiguous().reshape(-1).view(torch.uint8).numpy())


def measure_rounding_noise(
    model: Any, sequences: list[list[int]], logits: Any, unchanged: Collection[bytes], dtypes: Collection[str]
) -> Score:
    """Shake each changed tensor by as much as rounding to its dtype does, and score the effect. Spoils the model."""
    changed = [w for w in model.parameters() if w.is_floating_point() and _fingerprint(w) not in unchanged]
    if not changed:
        return score(logits, logits)
    spacings = [find_spacing(weight, dtypes) for weight in changed]
    scores = []
    for _ in range(DRAWS):
        for weight, spacing in zip(changed, spacings, strict=True):
            _shake(weight, spacing)
        before, logits = logits, predict(model, sequences)
        scores.append(astuple(score(before, logits)))
    return Score(*map(fmean, zip(*scores, strict=True)))


def find_spacing(weight: Any, dtypes: Collection[str]) -> float:
    """Find the epsilon of the coarsest stored dtype that holds these values, since transformers changes names."""
    sample = weight.reshape(-1)[:CHUNK]
    exact = [getattr(torch, name) for name in dtypes if torch.equal(sample.to(getattr(torch, name)).to(sample), sample)]
    return float(max(torch.finfo(dtype).eps for dtype in (weight.dtype, *exact)))


def _shake(weight: Any, spacing: float) -> None:
    weight.data = weight.data.contiguous()
    for part in weight.data.view(-1).split(CHUNK):
        power_of_two = (part.float().view(torch.int32) & 0x7F800000).view(torch.float32)  # the exponent's bits
        part.add_(power_of_two.mul_(torch.randn(len(part))), alpha=spacing / 12**0.5)  # a uniform error's spread
