"""Comparing a merge with the logits that mlx-lm recorded for the unmerged adapter."""

from pathlib import Path

from support.adapters import merged, outputs, relative_error
from support.models import load_model, read_tensors

FIXTURES = Path(__file__).parents[1] / "fixtures/mlx"


def measure_error(folder, kind, base=None):
    """As a share of the adapter's effect. For no `kind`, how far transformers and mlx-lm differ on the base."""
    logits = read_tensors(folder / "logits.safetensors")
    if kind is None:
        return relative_error(outputs(load_model(folder / "base")), logits["base"])
    result = merged(adapter=folder / kind, base=base or folder / "base", quietly=True)
    return relative_error(outputs(result), logits[kind], logits["base"])
