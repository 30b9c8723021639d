"""What `evaluate` returns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from weightsmith.reports.evaluation.metrics import Scores


@dataclass(frozen=True)
class Evaluation:
    scores: Mapping[str, Scores]  # by model
    against: str | None
    examples: Mapping[str, int]  # passages, chats, and each task's examples
    warnings: tuple[str, ...]

    def to_dict(self) -> dict[str, Any]:
        scores = {model: {name: m.to_dict() for name, m in metrics.items()} for model, metrics in self.scores.items()}
        return {"scores": scores, "against": self.against, "examples": self.examples, "warnings": list(self.warnings)}
