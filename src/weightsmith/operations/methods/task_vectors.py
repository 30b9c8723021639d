"""Task arithmetic and its descendants: prune each delta, weigh it, let the models vote on signs, and sum."""

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.pruning import Pruned, Pruning
from weightsmith.tensors.formulas import derive, map_blocks
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor


def task_arithmetic(blend: Blend) -> Tensor:
    scale = blend.shared["lambda"] / _choose_divisor(blend)
    pairs = zip(blend.per_model["weight"], blend.models, strict=True)
    return add_changes(blend.origin, (Change(scale * weight, model, blend.origin) for weight, model in pairs))


def prune_and_sum(pruning: Pruning, blend: Blend) -> Tensor:
    weights, pruned = _prune(pruning, blend)
    if not pruned:
        return blend.origin
    deltas, gains = zip(*pruned, strict=True)
    merged = map_blocks(_sum, deltas, derive(_multiply, weights, *gains))
    return add_changes(blend.origin, [Change(blend.shared["lambda"] / _choose_divisor(blend), merged)])


def prune_and_vote(pruning: Pruning, blend: Blend) -> Tensor:
    weights, pruned = _prune(pruning, blend)
    if not pruned:
        return blend.origin
    deltas, gains = zip(*pruned, strict=True)
    factors = derive(_multiply, weights, *gains)
    shares = weights if blend.shared["normalize"] else (0.0,) * len(weights)
    return add_changes(
        blend.origin, [Change(blend.shared["lambda"], map_blocks(sum_by_consensus, deltas, factors, factors, shares))]
    )


def _prune(pruning: Pruning, blend: Blend) -> tuple[tuple[float, ...], list[Pruned]]:
    """Return the weights and the pruned deltas of the models whose weight is not 0."""
    weights, pruned = [], []
    for index, delta in enumerate(blend.deltas):
        settings = {name: values[index] for name, values in blend.per_model.items()}
        if settings["weight"]:
            thinned, gain = (
                pruning(delta, settings, blend.derive_seed(index)) if settings["density"] < 1 else (delta, 1.0)
            )
            weights.append(settings["weight"])
            pruned.append((thinned, gain if blend.shared["rescale"] else 1.0))
    return tuple(weights), pruned


def _choose_divisor(blend: Blend) -> float:
    total = sum(blend.per_model["weight"])
    return total if blend.shared["normalize"] and abs(total) >= 1e-8 else 1.0


def _multiply(weights: tuple[float, ...], *gains: float) -> Array:
    return np.asarray(np.multiply(weights, gains))


def _sum(deltas: list[Array], factors: Array) -> Array:
    total: Array = np.zeros_like(deltas[0])
    for delta, factor in zip(deltas, factors.astype(total.dtype), strict=True):
        total += factor * delta
    return total


def sum_by_consensus(deltas: list[Array], votes: Array, factors: Array, shares: Array) -> Array:
    """Sum the deltas that agree with the elected sign, as `kernels.merge_methods.elect` describes."""
    from weightsmith.kernels.merge_methods import elect

    out = allocate(deltas[0].shape, deltas[0].dtype)
    votes, factors, shares = (np.array(numbers, out.dtype) for numbers in (votes, factors, shares))
    elect(tuple(delta.reshape(-1) for delta in deltas), votes, factors, shares, out.reshape(-1))
    return out
