"""Checks on the weights themselves, for what running a model cannot show."""

import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from weightsmith.reports.verify.scores import CHUNK, find_spacing

SKETCH_WIDTH = 16
ARITHMETIC_ERROR = 1e-5  # relative, of a float32 merge done in another order


def list_not_finite(model: Any) -> list[str]:
    """List the parameters that hold NaN or +Inf. Some models use -Inf as a mask."""
    return [name for name, weight in model.named_parameters() if weight.numel() and not weight.max() < math.inf]


@contextmanager
def find_unreached(model: Any) -> Iterator[list[str]]:
    """Yield a list that, after the block, names the parameters whose modules were not called in it."""
    reached: set[int] = set()
    names: list[str] = []
    with ExitStack() as hooks:
        for module in model.modules():
            hook = module.register_forward_hook(lambda ran, *_: reached.update(map(id, ran.parameters(recurse=False))))
            hooks.callback(hook.remove)
        yield names
    names += (name for name, weight in model.named_parameters() if id(weight) not in reached)


def sketch(model: Any, names: Collection[str]) -> dict[str, Any]:
    """Project the named parameters at random, which keeps their distances and takes far less memory than a copy."""
    return {name: _project(weight) for name, weight in model.named_parameters() if name in names}


def list_differing(model: Any, sketches: Mapping[str, Any], dtypes: Collection[str]) -> list[str]:
    """List the sketched parameters from which the model's are further than rounding them explains."""
    parameters = dict(model.named_parameters(remove_duplicate=False))

    def differs(weight: Any, wanted: Any) -> bool:
        actual, tolerance = _project(weight), max(find_spacing(weight, dtypes), ARITHMETIC_ERROR)
        return bool(actual.shape != wanted.shape or (actual - wanted).norm() > tolerance * wanted.norm())

    return [name for name, wanted in sketches.items() if name not in parameters or differs(parameters[name], wanted)]


def _project(weight: Any) -> Any:
    rows = torch.atleast_2d(weight.detach()).flatten(1)
    directions = torch.randn(rows.shape[1], SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)).double()
    parts = rows.split(max(1, CHUNK // max(1, rows.shape[1])))
    return torch.cat([part.double().nan_to_num(0, 0, 0) @ directions for part in parts])
