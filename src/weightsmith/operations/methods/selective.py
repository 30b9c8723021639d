"""Methods that decide element by element how much of each delta to take."""

import itertools

import numpy as np

from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.pruning import Mask, mask_between
from weightsmith.operations.methods.task_vectors import sum_by_consensus, sum_masked
from weightsmith.tensors.formulas import Place, derive, map_blocks, map_rows, sum_blocks
from weightsmith.tensors.ranks import Cut, Cuts
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor


def _add_to_base(blend: Blend, delta: Tensor) -> Tensor:
    return add_changes(blend.origin, [Change(1.0, delta)])


def nearswap(blend: Blend) -> Tensor:
    return _add_to_base(blend, map_blocks(_scale_by_nearness, blend.deltas[0], blend.shared["t"]))


def _scale_by_nearness(delta: Array, t: float) -> Array:
    return np.asarray(delta * np.clip(t / np.maximum(np.abs(delta), 1e-6), 0, 1))


def sce(blend: Blend) -> Tensor:
    deltas, cuts = blend.deltas, None
    if (share := blend.shared["select_topk"]) < 1:
        variance = map_blocks(_compute_variance, deltas)
        cuts = Cuts(variance, derive(_count_top, sum_blocks(np.count_nonzero, variance), share))
    weights = derive(_share_energies, sum_blocks(_measure_energies, deltas, Place, cuts), deltas[0].size)
    return _add_to_base(blend, map_blocks(_erase, deltas, Place, cuts, weights))


def _compute_variance(deltas: list[Array]) -> Array:
    """Compute the variance from pairwise differences, so that equal values give exactly 0."""
    squares: Array = np.zeros_like(deltas[0])
    for first, second in itertools.combinations(deltas, 2):
        squares += np.square(first - second)
    return squares / len(deltas) ** 2


def _count_top(count: Array, share: float) -> tuple[int, int]:
    return 0, int(count * share)


def _select(deltas: list[Array], place: Place, cuts: list[Cut] | None) -> list[Array]:
    if not cuts:
        return deltas
    mask = sum_masked([_compute_variance(deltas)], None, place, np.array([mask_between(cuts)]), np.ones(1)) > 0
    return [delta * mask for delta in deltas]


def _measure_energies(deltas: list[Array], place: Place, cuts: list[Cut] | None) -> Array:
    return np.array([np.square(delta).sum(dtype=FLOAT64) for delta in _select(deltas, place, cuts)])


def _share_energies(energies: Array, size: int) -> Array:
    return np.asarray(energies / energies.sum() if energies.sum() / size >= 1e-6 else np.ones_like(energies))


def _erase(deltas: list[Array], place: Place, cuts: list[Cut] | None, weights: Array) -> Array:
    masks = np.array([Mask()] * len(deltas))
    return sum_by_consensus(_select(deltas, place, cuts), None, place, masks, weights, weights, np.ones_like(weights))


def arcee_fusion(blend: Blend) -> Tensor:
    (delta,), size = blend.deltas, blend.origin.size
    divergence = map_rows(_measure_divergence, blend.models[0], blend.origin)
    counts = tuple(size - int(quantile * (size - 1)) for quantile in (0.25, 0.5, 0.75))
    return _add_to_base(
        blend, map_blocks(_fuse, delta, divergence, Cuts(map_blocks(np.multiply, delta, divergence), counts))
    )


def _measure_divergence(model: Array, base: Array) -> Array:
    """Compute the KL divergence between the rows' softmaxes, in float64 since it is a small difference of sums."""
    p, q = (np.exp(rows - rows.max(-1, keepdims=True), dtype=FLOAT64) for rows in (model, base))
    p, q = (rows / rows.sum(-1, keepdims=True) + 1e-8 for rows in (p, q))
    return np.asarray(np.maximum(np.sum(p * np.log(p / q), axis=-1), 0))


def _fuse(delta: Array, divergence: Array, quartiles: list[Cut]) -> Array:
    low, median, high = (cut.magnitude for cut in quartiles)
    return np.asarray(delta * (np.abs(delta * divergence) >= median + 1.5 * (high - low)))


def ram(blend: Blend) -> Tensor:
    return _add_to_base(blend, map_blocks(_average_active, blend.deltas, blend.shared["epsilon"], None))


def ramplus_tl(blend: Blend) -> Tensor:
    epsilon = blend.shared["epsilon"]
    boosts = derive(
        _compute_boosts, sum_blocks(_count_overlaps, blend.deltas, epsilon), blend.shared["r"], blend.shared["alpha"]
    )
    return _add_to_base(blend, map_blocks(_average_active, blend.deltas, epsilon, boosts))


def _count_overlaps(deltas: list[Array], epsilon: float) -> list[tuple[int, int]]:
    """Count, for each model, the active elements that it shares with another, and those that it does not."""
    active = np.abs(deltas) > epsilon
    shared = active.sum(0, np.int32) > 1
    return [(int(np.count_nonzero(mask & shared)), int(np.count_nonzero(mask & ~shared))) for mask in active]


def _compute_boosts(overlaps: Array, r: float, alpha: float) -> Array:
    return np.asarray(1 + r * np.clip(overlaps[:, 0] / np.maximum(overlaps[:, 1], 1), 0, alpha))


def _average_active(deltas: list[Array], epsilon: float, boosts: Array | None) -> Array:
    active = np.abs(deltas) > epsilon
    counts, kept = active.sum(0, deltas[0].dtype), active * deltas
    if boosts is not None:
        for delta, boost in zip(kept, boosts.astype(kept.dtype), strict=True):
            delta *= np.where(counts == 1, boost, 1)
    return np.asarray(kept.sum(0) / np.maximum(counts, 1))
