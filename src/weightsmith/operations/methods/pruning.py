"""Ways to thin out a delta."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.tensors.formulas import Place, derive, map_blocks, sum_blocks
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.mixtures import subtract
from weightsmith.tensors.ranks import Cut, Cuts
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import permute

_DRAWS = 1 << 24  # as in the kernels, which are imported only when they run


class Mask(NamedTuple):
    """Which elements of a delta the kernels keep; by default all."""

    upper_key: int = -1  # those between two cuts
    upper_ties_end: int = 0
    lower_key: int = -1
    lower_ties_end: int = 0
    seed: int = 0  # those whose random draw is below a limit
    limit: int = _DRAWS


class Pruned(NamedTuple):
    """A model, and the mask for its difference from the base; or, with no base, a delta that is pruned already."""

    model: Tensor
    base: Tensor | None
    mask: Statistic[Mask] | Mask
    gain: Statistic[float] | float  # restores the delta's L1 norm

    def subtract_base(self) -> "Pruned":
        return self._replace(model=subtract(self.model, self.base), base=None) if self.base else self


Pruning = Callable[[Tensor, Tensor, Mapping[str, float], int], Pruned]  # of a model, its base, parameters and a seed


def prune_by_magnitude(model: Tensor, base: Tensor, parameters: Mapping[str, float], _seed: int) -> Pruned:
    """Keep the largest magnitudes, after the share `gamma` of the very largest."""
    kept = int(parameters["density"] * model.size)
    skipped = min(int(parameters.get("gamma", 0) * model.size), model.size - kept)
    return _prune(model, base, derive(mask_between, Cuts(model, (skipped, skipped + kept), base)))


def prune_at_random(model: Tensor, base: Tensor, parameters: Mapping[str, float], seed: int) -> Pruned:
    return _prune(model, base, Mask(seed=seed, limit=math.ceil(float(np.float32(parameters["density"])) * _DRAWS)))


def prune_by_rank(model: Tensor, base: Tensor, parameters: Mapping[str, float], seed: int) -> Pruned:
    """Keep each value with a chance that rises with its magnitude's rank along axis 1."""
    density, epsilon = parameters["density"], parameters["epsilon"]
    if density and not abs(epsilon) < min(density, 1 - density):
        raise WeightsmithError(f"density {density:g} plus and minus epsilon {epsilon:g} must lie between 0 and 1")
    axes = list(range(len(model.shape)))
    if len(axes) > 2:
        axes[1], axes[-1] = axes[-1], axes[1]
    delta = permute(subtract(model, base), axes)
    arguments = delta, Place, seed, density, epsilon if density else 0
    gain = derive(_compute_gain, sum_blocks(_measure_norms_by_rank, *arguments, whole_rows=True))
    return Pruned(permute(map_blocks(_keep_by_rank, *arguments, whole_rows=True), axes), None, Mask(), gain)


def mask_between(cuts: list[Cut]) -> Mask:
    return Mask(*cuts[0], *cuts[1])


def _prune(model: Tensor, base: Tensor, mask: Statistic[Mask] | Mask) -> Pruned:
    norms = sum_blocks(_measure_norms, model, base, Place, mask, as_stored=True)
    return Pruned(model, base, mask, derive(_compute_gain, norms))


def _measure_norms(model: Array, base: Array, place: Place, mask: Mask) -> tuple[float, float]:
    from weightsmith.kernels.floats import flatten
    from weightsmith.kernels.merge_methods import measure_norms

    return measure_norms(flatten(model), flatten(base), choose_working_dtype(model.dtype), (*place,), np.array(mask))


def _compute_gain(norms: Array) -> float:
    return 1.0 if norms.min() < 1e-7 else float(norms[0] / norms[1])


def _measure_norms_by_rank(values: Array, place: Place, seed: int, density: float, epsilon: float) -> list[float]:
    from weightsmith.kernels.merge_methods import sum_magnitudes

    return [sum_magnitudes(v.reshape(-1)) for v in (values, _keep_by_rank(values, place, seed, density, epsilon))]


def _keep_by_rank(values: Array, place: Place, seed: int, density: float, epsilon: float) -> Array:
    from weightsmith.kernels.merge_methods import deal_by_rank, keep_at_random, make_rank_keys

    rows = values.reshape(-1, place.width)
    keys, chances, out = (allocate(rows.shape, dtype) for dtype in (np.int64, FLOAT32, rows.dtype))
    ladder = density + epsilon * (np.linspace(-1, 1, place.width) if place.width > 1 else np.zeros(1))
    make_rank_keys(rows, keys)
    keys.sort()
    deal_by_rank(keys, ladder.astype(FLOAT32), chances)
    keep_at_random(rows, place.rows, seed, chances, out)
    return out.reshape(values.shape)
