"""One score from a model's metrics."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.reports.evaluation.metrics import Metric, Scores, add_errors, subtract


@dataclass(frozen=True)
class Objective:
    """A weighted sum. A name is a metric's, such as `text.bits_per_byte`, or `text` for the first metric of that kind.

    The first term decides whether higher is better, and a term that points the other way is subtracted.
    """

    weights: Mapping[str, float]
    is_maximised_as_given: bool = False  # as in mergekit-evolve, where a loss needs a negative weight

    def check(self, sources: Sequence[str]) -> None:
        refuse(
            f"The objective names {name}, but the data gives only {abridge(sources, 10)}."
            for name in self.weights
            if not any(name == source or name.startswith(f"{source}.") for source in sources)
        )
        if not all(map(math.isfinite, self.weights.values())) or not any(self.weights.values()):
            raise WeightsmithError("The weights of `objective` must be finite, and not all 0.")

    def list_terms(self, scores: Scores) -> tuple[dict[str, float], bool]:
        """Return each metric's signed weight, and whether a higher sum is better."""
        found = [(_find_metric(name, scores), weight) for name, weight in self.weights.items()]
        is_maximised = self.is_maximised_as_given or scores[found[0][0]].higher_is_better
        terms: dict[str, float] = {}
        for name, weight in found:
            agrees = self.is_maximised_as_given or scores[name].higher_is_better == is_maximised
            terms[name] = terms.get(name, 0) + (weight if agrees else -weight)
        return terms, is_maximised

    def apply(self, scores: Scores) -> Metric:
        terms, is_maximised = self.list_terms(scores)
        terms = {name: weight for name, weight in terms.items() if weight}
        # Metrics of the same examples, such as acc and acc_norm, err together, so their errors add up in full.
        errors: dict[str, float | None] = {}
        for name, weight in terms.items():
            known, error = errors.get(source := name.partition(".")[0], 0.0), scores[name].stderr
            errors[source] = None if known is None or error is None else known + abs(weight) * error
        value = sum(weight * scores[name].value for name, weight in terms.items())
        return Metric(value, add_errors(list(errors.values())), is_maximised)

    def measure_lead(self, scores: Scores, other: Scores) -> Metric:
        """Measure by how much one model is better than another on the same data."""
        difference = self.apply({name: subtract(scores[name], other[name]) for name in scores if name in other})
        return Metric(-to_cost(difference), difference.stderr, higher_is_better=True)

    def describe(self, scores: Scores) -> str:
        terms = self.list_terms(scores)[0].items()
        texts = (f"{'-' if w < 0 else '+'} {'' if abs(w) == 1 else f'{abs(w):g}*'}{name}" for name, w in terms if w)
        return " ".join(texts).removeprefix("+ ")


def to_cost(score: Metric) -> float:
    """Return a number of which less is better."""
    return -score.value if score.higher_is_better else score.value


def _find_metric(name: str, scores: Scores) -> str:
    if name in scores:
        return name
    if found := next((key for key in scores if key.startswith((f"{name}.", f"{name},"))), None):
        return found
    raise WeightsmithError(f"The objective names {name}, but the metrics are {abridge(scores, 20)}.")
