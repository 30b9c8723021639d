"""One evaluation. The models take turns in one module, beside the reference if there is one."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

import torch

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import abridge
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import Scores, list_incomparable
from weightsmith.reports.evaluation.result import Evaluation
from weightsmith.reports.evaluation.scoring import Scoring
from weightsmith.reports.verify.loading import run_quietly


def run(
    models: Mapping[str, Checkpoint],
    against: str | None,
    scoring: Scoring,
    loaded: LoadedModel,
    progress: Callable[[str], None],
) -> Evaluation:
    """Score the models by their labels. If `against` is given, it is the first of them."""
    loaded.template, warnings = scoring.find_template(models.values())
    warnings += scoring.list_warnings()
    examples, reference, scores = scoring.count_examples("all"), None, {}
    with run_repeatably(loaded.threads):
        for label, checkpoint in models.items():
            progress(f"Scoring {label}")
            loaded.load(checkpoint)
            warnings += filter(None, [loaded.warning])
            scores[label] = scoring.score(loaded, reference=reference)
            if label == against:
                reference, loaded = loaded, replace(loaded)
    return Evaluation(scores, against, examples, (*warnings, *_list_warnings(scores)))


@contextmanager
def run_repeatably(threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with run_quietly():
            yield
    finally:
        torch.set_num_threads(before)


def _list_warnings(scores: Mapping[str, Scores]) -> Iterator[str]:
    if names := list_incomparable(list(scores.values())):
        advice = "; compare text.bits_per_byte" if "text.loss" in names else ""
        yield f"the models split the data into different tokens, so {abridge(names)} cannot be compared{advice}"
    for label, metrics in scores.items():
        if broken := [name for name, metric in metrics.items() if not math.isfinite(metric.value)]:
            yield f"{label} gives NaN or Inf for {abridge(broken)}; `weightsmith verify` may tell why"
