"""Task arithmetic and its descendants: prune each delta, weigh it, let the models vote on signs, and sum."""

from collections.abc import Callable
from typing import Any

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.pruning import Mask, Pruned, Pruning
from weightsmith.tensors.formulas import Place, derive, map_blocks
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor, choose_working_dtype


def task_arithmetic(blend: Blend) -> Tensor:
    scale = blend.shared["lambda"] / _choose_divisor(blend)
    pairs = zip(blend.per_model["weight"], blend.models, strict=True)
    return add_changes(blend.origin, (Change(scale * weight, model, blend.origin) for weight, model in pairs))


def prune_and_sum(pruning: Pruning, blend: Blend) -> Tensor:
    merged = _merge_pruned(sum_masked, pruning, blend)
    return add_changes(
        blend.origin, [Change(blend.shared["lambda"] / _choose_divisor(blend), merged)] if merged else []
    )


def prune_and_vote(pruning: Pruning, blend: Blend) -> Tensor:
    shares = [weight if blend.shared["normalize"] else 0.0 for weight in blend.per_model["weight"] if weight]
    merged = _merge_pruned(sum_by_consensus, pruning, blend, tuple(shares))
    return add_changes(blend.origin, [Change(blend.shared["lambda"], merged)] if merged else [])


def _merge_pruned(function: Callable[..., Array], pruning: Pruning, blend: Blend, *arguments: object) -> Tensor | None:
    """Prune the models whose weight is not 0, and call the function on them. Return None if there are none."""
    weights, pruned = [], []
    for index, model in enumerate(blend.models):
        settings = {name: values[index] for name, values in blend.per_model.items()}
        if settings["weight"]:
            weights.append(settings["weight"])
            whole, seed = Pruned(model, blend.origin, Mask(), 1.0), blend.derive_seed(index)
            pruned.append(pruning(model, blend.origin, settings, seed) if settings["density"] < 1 else whole)
    if not pruned:
        return None
    if not all(one.base for one in pruned):
        pruned = [one.subtract_base() for one in pruned]
    models, bases, masks, gains = zip(*pruned, strict=True)
    factors = derive(_multiply, tuple(weights), *(gains if blend.shared["rescale"] else [1.0]))
    return map_blocks(function, models, bases[0], Place, derive(_stack, *masks), factors, *arguments, as_stored=True)


def _choose_divisor(blend: Blend) -> float:
    total = sum(blend.per_model["weight"])
    return total if blend.shared["normalize"] and abs(total) >= 1e-8 else 1.0


def _multiply(weights: tuple[float, ...], *gains: float) -> Array:
    return np.asarray(np.multiply(weights, gains))


def _stack(*masks: Mask) -> Array:
    return np.array(masks)


def sum_masked(models: list[Array], base: Array | None, place: Place, masks: Array, factors: Array) -> Array:
    """Sum the deltas times their factors, each after its mask."""
    from weightsmith.kernels.merge_methods import sum_pruned

    return _run(sum_pruned, models, base, place, masks, factors)


def sum_by_consensus(
    models: list[Array], base: Array | None, place: Place, masks: Array, factors: Array, shares: Any, votes: Any = None
) -> Array:
    """Sum the deltas that agree with the sign that their factors, or else `votes`, elect. See the kernel `elect`."""
    from weightsmith.kernels.merge_methods import elect

    return _run(elect, models, base, place, masks, (factors if votes is None else votes, factors, shares))


def _run(
    kernel: Callable[..., None], models: list[Array], base: Array | None, place: Place, masks: Array, numbers: Any
) -> Array:
    from weightsmith.kernels.floats import flatten

    out = allocate(models[0].shape, choose_working_dtype(models[0].dtype))
    inputs = tuple(map(flatten, models)), None if base is None else flatten(base)
    kernel(*inputs, (*place,), masks, np.array(numbers, out.dtype), out.reshape(-1))
    return out
