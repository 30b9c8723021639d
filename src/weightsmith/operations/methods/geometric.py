"""Methods that weigh the models by their lengths and angles. Each is a rule from a Gram matrix to weights."""

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.operations.methods.averages import compute_shares
from weightsmith.operations.methods.blend import Blend
from weightsmith.tensors.mixtures import mix
from weightsmith.tensors.tensor import Tensor

SLERP_PARALLEL = 0.9995  # the cosine from which an arc is taken as a straight line
NUSLERP_PARALLEL = 1 - 1e-12  # where the two agree to far below float32's precision


def slerp(blend: Blend) -> Tensor:
    ends, t = (blend.origin, blend.models[0]), blend.shared["t"]
    if t in (0, 1):
        return blend.origin if t == 0 else blend.models[0]
    return mix(ends, None, None, _weigh_on_arc, t, SLERP_PARALLEL)


def nuslerp(blend: Blend) -> Tensor:
    first, second = blend.per_model["weight"]
    t = 0.5 if abs(first + second) < 1e-6 else second / (first + second)
    axis = None if blend.shared["nuslerp_flatten"] else 0 if blend.shared["nuslerp_row_wise"] else -1
    return mix(blend.models, blend.base, axis, _weigh_on_arc, t, NUSLERP_PARALLEL)


def _weigh_on_arc(gram: Array, t: float, parallel: float) -> Array:
    cosine = _compute_cosine(gram, 0, 1, 1e-30)
    straight = np.abs(cosine) > parallel
    angle = np.arccos(np.where(straight, 0, cosine))
    return np.array([np.where(straight, part, np.sin(part * angle) / np.sin(angle)) for part in (1 - t, t)])


def _compute_cosine(gram: Array, i: int, j: int, least_length: float) -> Array:
    return np.asarray(np.clip(gram[i, j] / np.maximum(np.sqrt(gram[i, i] * gram[j, j]), least_length), -1, 1))


def multislerp(blend: Blend) -> Tensor:
    weights = tuple(map(float, compute_shares(blend, blend.shared["normalize_weights"])))
    return mix(blend.models, blend.base, None, _weigh_mean_direction, weights, blend.shared["eps"])


def _weigh_mean_direction(gram: Array, weights: tuple[float, ...], eps: float) -> Array:
    """Average the unit vectors, and scale the result to the weighted mean of the lengths."""
    lengths = np.sqrt(np.diag(gram))
    mean = np.divide(weights, lengths + eps, out=np.zeros_like(lengths), where=lengths > 0)
    length = _compute_length(mean, gram)
    return np.asarray(mean / length * (lengths @ weights) if length > max(eps, 1e-6) else weights)


def _compute_length(weights: Array, gram: Array) -> float:
    return float(np.sqrt(max(0.0, weights @ gram @ weights)))


def karcher(blend: Blend) -> Tensor:
    return mix(blend.models, None, None, _weigh_karcher_mean, int(blend.shared["max_iter"]), blend.shared["tol"])


def _weigh_karcher_mean(gram: Array, iterations: int, tolerance: float) -> Array:
    """Find the mean by gradient descent on the sphere, writing every vector as its weights on the models."""
    lengths = np.sqrt(np.diag(gram))
    if not lengths.any():
        return np.zeros(len(gram))
    # A model that is next to nothing beside the others gives no direction.
    units = (np.eye(len(gram)) / np.where(lengths > 0, lengths, 1))[lengths / lengths.max() > min(tolerance, 0.5)]
    mean = units.mean(0)
    mean = mean / length if (length := _compute_length(mean, gram)) > tolerance else units[0]
    for _ in range(iterations):
        cosines = np.clip(units @ gram @ mean, -1, 1)
        angles = np.arccos(cosines)
        has_direction = (angles >= tolerance) & (angles < np.pi - 1e-6)
        step = (has_direction / np.sinc(angles / np.pi)) @ (units - np.outer(cosines, mean)) / len(units)
        if (length := _compute_length(step, gram)) <= tolerance:
            break
        mean = np.cos(length) * mean + np.sin(length) * step / length
        mean /= _compute_length(mean, gram)
    return np.asarray(mean * lengths.mean())


def model_stock(blend: Blend) -> Tensor:
    return mix(blend.models, blend.origin, -1 if blend.shared["filter_wise"] else None, _weigh_stock)


def _weigh_stock(gram: Array) -> Array:
    count = len(gram)
    cosine = np.mean([_compute_cosine(gram, i, j, 1e-6) for i in range(count) for j in range(i)], axis=0)
    divisor = 1 + (count - 1) * cosine
    # The divisor vanishes where the deltas cancel, and then the base is the answer.
    weight = cosine / np.where(np.abs(divisor) < 1e-6, np.inf, divisor)
    return np.array([weight] * count)
