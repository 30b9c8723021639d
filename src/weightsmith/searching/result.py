"""What a search found."""

import csv
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightsmith.reports.evaluation.metrics import Metric, Scores
from weightsmith.searching.objective import to_cost
from weightsmith.searching.space import Point, Values, format_values

CLEAR_LEAD = 2  # standard errors


@dataclass(frozen=True)
class Standing:
    """A model's metrics on one part of the data, and the objective's sum of them. One that failed has no score."""

    score: Metric | None
    metrics: Scores
    failure: str | None = None

    @property
    def cost(self) -> float:
        return to_cost(self.score) if self.score else float("inf")

    def to_dict(self) -> dict[str, Any]:
        metrics = {name: metric.to_dict() for name, metric in self.metrics.items()}
        return {"score": self.score and self.score.to_dict(), "metrics": metrics, "failure": self.failure}


@dataclass(frozen=True)
class Trial:
    number: int
    values: Values
    point: Point  # the same values, with one name for each group of layers
    standing: Standing
    computed: int  # tensors
    merge_seconds: float
    score_seconds: float

    def to_dict(self) -> dict[str, Any]:
        costs = {"computed": self.computed, "merge_seconds": self.merge_seconds, "score_seconds": self.score_seconds}
        return {"number": self.number, "values": self.values, **self.standing.to_dict(), **costs}

    def describe_values(self) -> list[str]:
        return [f"{name}={text}" for name, text in format_values(self.values).items()]


@dataclass(frozen=True)
class Contender:
    """The best trial or an input, on the data that was searched and on the data that was held out, if any was."""

    name: str
    searched: Standing
    held_out: Standing | None

    @property
    def final(self) -> Standing:
        return self.held_out or self.searched

    def to_dict(self) -> dict[str, Any]:
        held_out = self.held_out and self.held_out.to_dict()
        return {"name": self.name, "searched": self.searched.to_dict(), "held_out": held_out}


@dataclass(frozen=True)
class Findings:
    objective: str
    terms: Sequence[str]  # the metrics in it
    sampler: str
    trials: Sequence[Trial]
    best: Trial
    recipe: str  # the expression or the YAML that makes the best model
    winner: Contender
    inputs: Sequence[Contender]
    best_input: Contender | None
    lead: Metric | None  # of the winner over the best input
    examples: Mapping[str, Mapping[str, int]]  # by part of the data, and then by kind
    warnings: tuple[str, ...]

    @property
    def higher_is_better(self) -> bool:
        return bool(self.best.standing.score and self.best.standing.score.higher_is_better)

    @property
    def beats_inputs(self) -> bool:
        return self.lead is not None and self.lead.value > 0

    @property
    def is_clear_win(self) -> bool:
        return self.lead is not None and self.lead.value > CLEAR_LEAD * (self.lead.stderr or 0)

    @property
    def verdict(self) -> str:
        where = "on the held-out data" if self.winner.held_out else "on the data that was searched"
        if failure := self.winner.final.failure:
            return f"No candidate beats the inputs: the best trial fails {where}, since {failure}."
        if not (self.best_input and self.lead):
            return "No input could be scored, so there is nothing to compare the best trial with."
        name, size = self.best_input.name, Metric(abs(self.lead.value), self.lead.stderr)
        if not self.beats_inputs:
            gap = f"is {size} worse" if size.value else "scores the same"
            return f"No candidate beats the best input, {name}: {where}, the best trial {gap}."
        doubt = "" if self.is_clear_win else f" That is less than {CLEAR_LEAD} standard errors, so it may be chance."
        return f"The best trial beats the best input, {name}, by {size} {where}.{doubt}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "objective": self.objective,
            "higher_is_better": self.higher_is_better,
            "sampler": self.sampler,
            "best": self.best.to_dict(),
            "recipe": self.recipe,
            "winner": self.winner.to_dict(),
            "inputs": [contender.to_dict() for contender in self.inputs],
            "beats_inputs": self.beats_inputs,
            "lead": self.lead and self.lead.to_dict(),
            "verdict": self.verdict,
            "examples": self.examples,
            "trials": [trial.to_dict() for trial in self.trials],
            "warnings": list(self.warnings),
        }

    def to_csv(self) -> str:
        names, text = list(self.best.standing.metrics), io.StringIO()
        table = csv.writer(text, lineterminator="\n")
        table.writerow(["trial", *self.best.point, "score", *names, "merge_seconds", "score_seconds", "failure"])
        for trial in self.trials:
            metrics = trial.standing.score, *map(trial.standing.metrics.get, names)
            seconds = round(trial.merge_seconds, 3), round(trial.score_seconds, 3)
            failure = trial.standing.failure and f"failed: {trial.standing.failure}"  # so that it is never a formula
            table.writerow([trial.number, *trial.point.values(), *(m and m.value for m in metrics), *seconds, failure])
        return text.getvalue()

    def to_html(self) -> str:
        from weightsmith.searching.page import render_page

        return render_page(self)
