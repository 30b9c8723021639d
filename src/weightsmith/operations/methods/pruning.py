"""Ways to thin out a delta."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.tensors.formulas import Place, derive, map_blocks, sum_blocks
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.ranks import Cut, Cuts
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import permute

# From a delta, its model's parameters and a seed: the pruned delta, and the factor that restores its L1 norm.
Pruned = tuple[Tensor, Statistic[float] | float]
Pruning = Callable[[Tensor, Mapping[str, float], int], Pruned]


def prune_by_magnitude(delta: Tensor, parameters: Mapping[str, float], _seed: int) -> Pruned:
    """Keep the largest magnitudes, after the share `gamma` of the very largest."""
    kept = int(parameters["density"] * delta.size)
    skipped = min(int(parameters.get("gamma", 0) * delta.size), delta.size - kept)
    return _prune(mask_between, delta, Place, Cuts(delta, (skipped, skipped + kept)))


def prune_at_random(delta: Tensor, parameters: Mapping[str, float], seed: int) -> Pruned:
    return _prune(_mask_at_random, delta, Place, seed, parameters["density"])


def prune_by_rank(delta: Tensor, parameters: Mapping[str, float], seed: int) -> Pruned:
    """Keep each value with a chance that rises with its magnitude's rank along axis 1."""
    density, epsilon = parameters["density"], parameters["epsilon"]
    if density and not abs(epsilon) < min(density, 1 - density):
        raise WeightsmithError(f"density {density:g} plus and minus epsilon {epsilon:g} must lie between 0 and 1")
    axes = list(range(len(delta.shape)))
    if len(axes) > 2:
        axes[1], axes[-1] = axes[-1], axes[1]
    arguments = Place, seed, density, epsilon if density else 0
    pruned, gain = _prune(_mask_by_rank, permute(delta, axes), *arguments, whole_rows=True)
    return permute(pruned, axes), gain


def _prune(mask: Callable[..., Array], *arguments: Any, whole_rows: bool = False) -> Pruned:
    norms = sum_blocks(_measure_norms, mask, *arguments, whole_rows=whole_rows)
    return map_blocks(mask, *arguments, whole_rows=whole_rows), derive(_compute_gain, norms)


def _measure_norms(mask: Callable[..., Array], values: Array, *arguments: Any) -> tuple[float, float]:
    from weightsmith.kernels.merge_methods import sum_magnitudes

    return sum_magnitudes(values.reshape(-1)), sum_magnitudes(mask(values, *arguments).reshape(-1))


def _compute_gain(norms: Array) -> float:
    return 1.0 if norms.min() < 1e-7 else float(norms[0] / norms[1])


def mask_between(values: Array, place: Place, cuts: list[Cut]) -> Array:
    """Keep the values that lie between two cuts, and zero the rest."""
    from weightsmith.kernels.merge_methods import keep_between

    out, (upper, lower) = allocate(values.shape, values.dtype), cuts
    keep_between(
        _as_rows(values), place.starts, (upper.key, upper.ties_end), (lower.key, lower.ties_end), _as_rows(out)
    )
    return out


def _mask_at_random(values: Array, place: Place, seed: int, chances: float | Array) -> Array:
    from weightsmith.kernels.merge_methods import keep_at_random

    out = allocate(values.shape, values.dtype)
    chances = chances if isinstance(chances, np.ndarray) else np.full((1, values.shape[-1]), chances, FLOAT32)
    keep_at_random(_as_rows(values), place.rows, place.first, seed, chances, _as_rows(out))
    return out


def _mask_by_rank(values: Array, place: Place, seed: int, density: float, epsilon: float) -> Array:
    from weightsmith.kernels.merge_methods import deal_by_rank, make_rank_keys

    shape, width = _as_rows(values).shape, values.shape[-1]
    keys, chances = np.empty(shape, np.int64), np.empty(shape, FLOAT32)
    ladder = density + epsilon * (np.linspace(-1, 1, width) if width > 1 else np.zeros(1))
    make_rank_keys(_as_rows(values), keys)
    keys.sort()
    deal_by_rank(keys, ladder.astype(FLOAT32), chances)
    return _mask_at_random(values, place, seed, chances)


def _as_rows(block: Array) -> Array:
    return block.reshape(-1, block.shape[-1])
