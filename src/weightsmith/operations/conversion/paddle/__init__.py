"""Llama, Mistral and Qwen2 between PaddleNLP and transformers: the weights, the settings and the tokenizer."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.paddle import FORMAT
from weightsmith.operations.conversion.paddle import settings, tokenizer, weights


def from_paddle(model: Checkpoint) -> Checkpoint:
    return replace(tokenizer.from_paddle(weights.from_paddle(settings.from_paddle(model))), format="huggingface")


def to_paddle(model: Checkpoint) -> Checkpoint:
    return replace(tokenizer.to_paddle(weights.to_paddle(settings.to_paddle(model))), format=FORMAT)
