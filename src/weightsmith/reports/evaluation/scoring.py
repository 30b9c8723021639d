"""All that a model is scored on, and what can be checked about it before any is loaded."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.engine.code_digest import digest_code
from weightsmith.engine.digest import digest
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.reports.evaluation.data import Chat, Split, list_unknown_roles, select
from weightsmith.reports.evaluation.metrics import Metric, Scores
from weightsmith.reports.evaluation.tasks import Tasks
from weightsmith.sidefiles import CONFIG
from weightsmith.tokenizer.chat import read_named_templates

if TYPE_CHECKING:
    from weightsmith.reports.evaluation.loading import LoadedModel

Scorer = Callable[[Any, Any], float]  # of a transformers model and its tokenizer; higher is better


@dataclass(frozen=True)
class Scoring:
    passages: Sequence[str] = ()
    chats: Sequence[Chat] = ()
    tasks: Tasks = field(default_factory=Tasks)
    scorer: Scorer | None = None
    max_length: int = 2048  # tokens
    limit: int | None = None  # examples of each kind
    holdout: float = 0.0  # their share
    shuffle: bool = False

    @property
    def sources(self) -> list[str]:
        """What the names of the metrics start with."""
        own = [
            name for name, given in (("text", self.passages), ("chat", self.chats), ("scorer", self.scorer)) if given
        ]
        refuse(f"A task cannot be called {name} here. Rename it." for name in own if name in self.tasks.reported)
        return [*own, *self.tasks.reported]

    def count_examples(self, split: Split) -> dict[str, int]:
        sizes = {name: len(data) for name, data in (("text", self.passages), ("chat", self.chats)) if data}
        return {name: len(self._select(size, split)) for name, size in (sizes | self.tasks.sizes).items()}

    def fingerprint(self) -> str:
        settings = self.max_length, self.limit, self.holdout, self.shuffle
        code = self.scorer and digest_code(self.scorer)
        return digest((settings, self.passages, self.chats, self.tasks.fingerprint(), code))

    def find_template(self, models: Iterable[Checkpoint]) -> tuple[str | None, list[str]]:
        """Find a chat template for the models that have none, if one is needed, and notes that say so."""
        templates = [(model.label, read_named_templates(model.files).get("default")) for model in models]
        lender, template = next((pair for pair in templates if pair[1]), (None, None))
        if self.chats and not template:
            raise WeightsmithError("`chat` needs a chat template, and none of the models has one. Use `text`.")
        if not (self.chats or self.tasks.apply_chat_template):
            return None, []
        if not (lacking := [label for label, own in templates if not own]):
            return template, []
        has, gets, is_asked = ("has", "gets", "is asked") if len(lacking) == 1 else ("have", "get", "are asked")
        fate = f"{gets} that of {lender}" if template else f"{is_asked} without one"
        return template, [f"{' and '.join(lacking)} {has} no chat template, and {fate}"]

    def list_warnings(self) -> list[str]:
        roles = list_unknown_roles(self.chats)
        return [f'messages by {abridge(roles)} are not scored; give any replies the role "assistant"'] if roles else []

    def score(self, model: "LoadedModel", split: Split = "all", reference: "LoadedModel | None" = None) -> Scores:
        from weightsmith.reports.evaluation.losses import score_chats, score_text
        from weightsmith.reports.verify.loading import explain_errors

        scores: dict[str, Metric] = {}
        if passages := [self.passages[index] for index in self._select(len(self.passages), split)]:
            scores |= score_text(model, passages, self.max_length, reference)
        if chats := [self.chats[index] for index in self._select(len(self.chats), split)]:
            scores |= score_chats(model, chats, self.max_length, reference)
        if self.scorer:
            with explain_errors("`scorer` failed"):
                scores["scorer"] = Metric(float(self.scorer(model.module, model.tokenizer)), higher_is_better=True)
        return scores | self.tasks.score(model.module, model.tokenizer, lambda size: self._select(size, split))

    def _select(self, size: int, split: Split) -> list[int]:
        return select(size, split, self.limit, self.holdout, self.shuffle)


def check_scorable(model: Checkpoint) -> None:
    model.expect(Kind.WEIGHTS)
    if lacking := CONFIG if CONFIG not in model.files else "" if model.files.tokenizer else "tokenizer":
        way_out = (
            "Supply one with `config`" if lacking == CONFIG else "Add one with `weightsmith convert --config MODEL`"
        )
        raise WeightsmithError(f"{model.label} has no {lacking}, so it cannot be run. {way_out}.")
