"""Llama, Mistral and Qwen2 between PaddleNLP and transformers: the weights, the settings and the tokenizer."""

from collections.abc import Callable
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.paddle import FORMAT
from weightsmith.operations.conversion.paddle import settings, tokenizer, weights


def from_paddle(model: Checkpoint) -> Checkpoint:
    model = _with_baseline(weights.from_paddle, settings.from_paddle(model))
    return replace(tokenizer.from_paddle(model), format="huggingface")


def to_paddle(model: Checkpoint) -> Checkpoint:
    model = _with_baseline(weights.to_paddle, settings.to_paddle(model))
    return replace(tokenizer.to_paddle(model), format=FORMAT)


def _with_baseline(convert: Callable[[Checkpoint], Checkpoint], model: Checkpoint) -> Checkpoint:
    """Convert the baseline too, so that a merge that changes nothing is still refused."""
    before = model.baseline.tensors if model.baseline else {}
    if not model.baseline or any(
        name not in before or before[name].shape != t.shape for name, t in model.tensors.items()
    ):
        return replace(convert(model), baseline=None)
    baseline = replace(model.baseline, tensors={name: before[name] for name in model.tensors}, files=model.files)
    return replace(convert(model), baseline=convert(baseline))
