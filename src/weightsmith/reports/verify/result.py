"""What `verify` found."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True)
class Score:
    """One model's predictions against the reference's."""

    kl: float  # KL(reference, model) in nats, the mean over positions
    median_kl: float
    top1: float  # the share of positions with the same likeliest token
    largest_error: float  # in any logit


@dataclass(frozen=True)
class Comparison:
    reference: str
    positions: int
    model: Score
    rounding: Score  # what storing the changed tensors in their dtypes is expected to cost
    base: Score | None  # the size of the effect that the model should have
    effect_present: float | None  # the model's move from the base, along the reference's: 1 when it is all there


@dataclass(frozen=True)
class ChatTurn:
    question: str
    reply: str
    tokens: int
    stopped: bool
    ignored_end: str | None  # the token with which the template ends a turn, if the model wrote it and went on


@dataclass(frozen=True)
class Verification:
    name: str
    architecture: str
    missing: tuple[str, ...]
    unexpected: tuple[str, ...]
    misshapen: tuple[str, ...]
    finite: bool | None  # None for a model that was not run
    chat: ChatTurn | None
    comparison: Comparison | None
    warnings: tuple[str, ...]
    problems: tuple[str, ...]
    not_run: str | None = None  # why the model, or its reference, could not be run
    unreached: tuple[str, ...] = ()  # parameters that the inputs did not pass through, as a vision tower's under text

    @property
    def passed(self) -> bool:
        return not self.problems and self.not_run is None

    def to_dict(self) -> dict[str, Any]:
        return {"passed": self.passed} | asdict(self)
