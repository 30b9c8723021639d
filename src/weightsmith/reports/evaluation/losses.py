"""The loss on text and chats, and how far the predictions are from another model's."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from weightsmith.errors import WeightsmithError
from weightsmith.reports.evaluation.data import Chat
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import Metric, estimate_ratio
from weightsmith.reports.evaluation.tokens import Run, fit_context, tokenize_chat, tokenize_passage
from weightsmith.reports.verify.loading import explain_errors
from weightsmith.reports.verify.scores import score

ROWS = 256  # of logits that are widened to float32 at a time


@dataclass
class _Totals:
    """Sums over the tokens of one example."""

    tokens: int = 0
    nats: float = 0.0
    reference_nats: float = 0.0
    kl: float = 0.0
    same_top: float = 0.0


def score_text(
    model: LoadedModel, passages: Sequence[str], max_length: int, reference: LoadedModel | None
) -> dict[str, Metric]:
    with explain_errors(f"The tokenizer of {model.label} fails"):
        examples, sizes = zip(*(tokenize_passage(model.tokenizer, passage) for passage in passages), strict=True)
    return _score("text", model, examples, max_length, reference, sizes)


def score_chats(
    model: LoadedModel, chats: Sequence[Chat], max_length: int, reference: LoadedModel | None
) -> dict[str, Metric]:
    with explain_errors(f"The chat template of {model.label} fails on these chats"):
        examples = [tokenize_chat(model.tokenizer, chat) for chat in chats]
    return _score("chat", model, examples, max_length, reference)


def _score(
    source: str,
    model: LoadedModel,
    examples: Sequence[Sequence[Run]],
    max_length: int,
    reference: LoadedModel | None,
    sizes: Sequence[int] = (),
) -> dict[str, Metric]:
    if reference:
        _check_same_tokens(model, reference, sorted({id for runs in examples for run in runs for id in run.ids}))
    max_length = min(max_length, *(side.positions or max_length for side in (model, reference) if side))
    totals = [
        _measure(model, [w for run in runs for w in fit_context(run, max_length)], reference) for runs in examples
    ]
    tokens, nats = [total.tokens for total in totals], [total.nats for total in totals]
    if not any(tokens):
        raise WeightsmithError(f"The {source} gives {model.label} no token to predict. Give more of it.")
    loss = replace(estimate_ratio(nats, tokens), tokens=sum(tokens))
    perplexity = math.inf if loss.value > 700 else math.exp(loss.value)
    metrics = {
        "loss": loss,
        "perplexity": Metric(perplexity, loss.stderr and perplexity * loss.stderr, tokens=loss.tokens),
    }
    if any(sizes):
        metrics["bits_per_byte"] = estimate_ratio([amount / math.log(2) for amount in nats], sizes)
    if reference:
        metrics["loss_increase"] = estimate_ratio([total.nats - total.reference_nats for total in totals], tokens)
        metrics["kl"] = estimate_ratio([total.kl for total in totals], tokens)
        metrics["same_top_token"] = estimate_ratio([total.same_top for total in totals], tokens, higher_is_better=True)
    return {f"{source}.{name}": metric for name, metric in metrics.items()}


def _check_same_tokens(model: LoadedModel, reference: LoadedModel, ids: list[int]) -> None:
    if model.tokenizer.convert_ids_to_tokens(ids) != reference.tokenizer.convert_ids_to_tokens(ids):
        raise WeightsmithError(
            f"{model.label} and {reference.label} number their tokens differently, so their predictions cannot be "
            "compared token by token. Leave `against` out, and compare their bits per byte."
        )


def _measure(model: LoadedModel, runs: Sequence[Run], reference: LoadedModel | None) -> _Totals:
    totals = _Totals()
    for run in runs:
        logits, count = _predict(model, run), len(run.scored)
        totals.tokens += count
        totals.nats += _sum_losses(logits, run)
        if reference:
            expected = _predict(reference, run)
            found = score(expected, logits)
            totals.reference_nats += _sum_losses(expected, run)
            totals.kl += found.kl * count
            totals.same_top += round(found.top1 * count)
    return totals


def _predict(model: LoadedModel, run: Run) -> Any:
    """Return the logits that predict the scored tokens."""
    with explain_errors(f"transformers cannot run {model.label}"):
        logits = model.module(input_ids=torch.tensor([run.ids], device=model.module.device), use_cache=False).logits[0]
    first, last = run.scored[0], run.scored[-1]
    is_contiguous = last - first + 1 == len(run.scored)  # then nothing needs to be copied
    return logits[first - 1 : last] if is_contiguous else logits[[position - 1 for position in run.scored]]


def _sum_losses(logits: Any, run: Run) -> float:
    targets = torch.tensor([run.ids[position] for position in run.scored], device=logits.device)
    pairs = zip(logits.split(ROWS), targets.split(ROWS), strict=True)
    return sum(float(torch.nn.functional.cross_entropy(rows.float(), ids, reduction="sum")) for rows, ids in pairs)
