"""How much of an update is left once weights that were quantised before are quantised again."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from weightsmith.codecs.blockwise import Decoded, find_scheme
from weightsmith.kernels.dtypes import FLOAT32, FLOAT64
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.graph import list_statistics, walk
from weightsmith.tensors.tensor import Arithmetic, Tensor
from weightsmith.tensors.views import Cast, Permute, Reshape, Slice, Take

LOW_SURVIVAL = 0.9
SAMPLE = 1 << 17  # elements of each tensor
SAMPLED_TENSORS = 16


def measure_survival(updates: Iterable[tuple[Tensor, Tensor, Tensor]]) -> float | None:
    """Take each start, result and requantised result, and project what changed in the middle rows onto the update.

    Return None if the samples hold no update.
    """
    survived = whole = 0.0
    for tensors in updates:
        box = _choose_sample(tensors[0])
        before, after, stored = (tensor.read(box, FLOAT32).astype(FLOAT64) for tensor in tensors)
        survived += float(np.vdot(stored - before, after - before))
        whole += float(np.vdot(after - before, after - before))
        for statistic in list_statistics(tensors[1]):
            statistic.release()
    return min(max(survived / whole, 0), 1) if whole else None


def _choose_sample(tensor: Tensor) -> Box:
    *leading, rows, columns = tensor.shape
    count = min(rows, max(1, SAMPLE // columns))
    return (*(slice(size // 2, size // 2 + 1) for size in leading), slice((rows - count) // 2, (rows + count) // 2))


def describe_lost_update(results: Iterable[tuple[Tensor, Callable[[Tensor], Tensor]]]) -> str | None:
    """Take each result with the way to quantise and restore it, and say so if a quantised base swallows the update."""
    updated = [(start, result, restore) for result, restore in results if (start := _find_quantised_start(result))]
    sample = updated[:: max(1, len(updated) // SAMPLED_TENSORS)]
    share = measure_survival((start, result, restore(result)) for start, result, restore in sample)
    if share is None or share >= LOW_SURVIVAL:
        return None
    return (
        f"only about {share:.0%} of the update survived, since the base's weights fall back to the codes that they had"
    )


def _find_quantised_start(tensor: Tensor) -> Tensor | None:
    """Find the first dequantised weights that a result is computed from, in the result's own arrangement."""
    if isinstance(tensor, Cast | Permute | Reshape | Slice | Take):
        start = _find_quantised_start(tensor.inner)
        return start and replace(tensor, inner=start)

    def list_terms(node: Tensor) -> list[Tensor]:
        is_result = isinstance(node, Arithmetic | Cast) and not isinstance(node, Decoded)
        return [operand for operand in node.operands if operand.shape == tensor.shape] if is_result else []

    return next((node for node in walk(tensor, list_terms)[:-1] if not list_terms(node) and find_scheme(node)), None)
