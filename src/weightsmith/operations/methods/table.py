"""Every method, with the models and the parameters that it takes."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from functools import partial

from weightsmith.operations.methods import averages, geometric, pruning, selective, task_vectors
from weightsmith.operations.methods.blend import Blend
from weightsmith.tensors.tensor import Tensor

Defaults = Mapping[str, float | None]
REQUIRED = None


class Base(Enum):
    REQUIRED = "the method starts from it"
    OPTIONAL = "the method starts from it if there is one"
    ORDINARY = "it is a model like the others"


@dataclass(frozen=True)
class Method:
    function: Callable[[Blend], Tensor]
    base: Base
    per_model: Defaults = field(default_factory=dict)  # parameters with a value for each model
    shared: Defaults = field(default_factory=dict)  # parameters of the whole method
    fewest: int = 1  # models, not counting a base that is set apart
    most: float = math.inf
    random: bool = False
    is_plug_in: bool = False  # its parameters mean what it likes, whatever ours of the same names do

    @property
    def defaults(self) -> Defaults:
        return {**self.per_model, **self.shared}


def _define_pruning(how: pruning.Pruning, *, vote: bool, normalize: bool = False, **each: float) -> Method:
    random = how is not pruning.prune_by_magnitude
    return Method(
        partial(task_vectors.prune_and_vote if vote else task_vectors.prune_and_sum, how),
        Base.REQUIRED,
        {"weight": REQUIRED, "density": 1.0, **each},
        {"normalize": normalize, "rescale": random, "lambda": 1.0},
        random=random,
    )


_WEIGHT, _T, _RAM = {"weight": REQUIRED}, {"t": REQUIRED}, {"epsilon": 1e-5}
_NUSLERP = {"nuslerp_flatten": True, "nuslerp_row_wise": False}

METHODS = {
    "linear": Method(averages.linear, Base.ORDINARY, _WEIGHT, {"normalize": True}),
    "passthrough": Method(averages.passthrough, Base.ORDINARY, {"scale": 1.0}, most=1),
    "task_arithmetic": Method(
        task_vectors.task_arithmetic, Base.REQUIRED, _WEIGHT, {"normalize": False, "lambda": 1.0}
    ),
    "ties": _define_pruning(pruning.prune_by_magnitude, vote=True, normalize=True),
    "dare_linear": _define_pruning(pruning.prune_at_random, vote=False),
    "dare_ties": _define_pruning(pruning.prune_at_random, vote=True),
    "breadcrumbs": _define_pruning(pruning.prune_by_magnitude, vote=False, gamma=0.01),
    "breadcrumbs_ties": _define_pruning(pruning.prune_by_magnitude, vote=True, gamma=0.01),
    "della": _define_pruning(pruning.prune_by_rank, vote=True, normalize=True, epsilon=0.15),
    "della_linear": _define_pruning(pruning.prune_by_rank, vote=False, epsilon=0.15),
    "slerp": Method(geometric.slerp, Base.REQUIRED, shared=_T, most=1),
    "nuslerp": Method(geometric.nuslerp, Base.OPTIONAL, _WEIGHT, _NUSLERP, fewest=2, most=2),
    "multislerp": Method(geometric.multislerp, Base.OPTIONAL, _WEIGHT, {"normalize_weights": True, "eps": 1e-8}),
    "karcher": Method(geometric.karcher, Base.ORDINARY, shared={"max_iter": 10, "tol": 1e-5}, fewest=2),
    "model_stock": Method(geometric.model_stock, Base.REQUIRED, shared={"filter_wise": False}, fewest=2),
    "nearswap": Method(selective.nearswap, Base.REQUIRED, shared=_T, most=1),
    "sce": Method(selective.sce, Base.REQUIRED, shared={"select_topk": 1.0}),
    "arcee_fusion": Method(selective.arcee_fusion, Base.REQUIRED, most=1),
    "ram": Method(selective.ram, Base.REQUIRED, shared=_RAM),
    "ramplus_tl": Method(selective.ramplus_tl, Base.REQUIRED, shared=_RAM | {"r": 0.1, "alpha": 0.2}),
}

_DEFAULTS = {name: value for method in METHODS.values() for name, value in method.defaults.items()}
_DEFAULTS["int8_mask"] = False  # only tunes mergekit's memory
PARAMETERS = tuple(_DEFAULTS)
SWITCHES = frozenset(name for name, value in _DEFAULTS.items() if isinstance(value, bool))
RANGES = {
    **dict.fromkeys(("density", "select_topk", "tol", "eps", "alpha"), (0, math.inf)),
    "gamma": (0, 1),
    "max_iter": (0, 10_000),
}
