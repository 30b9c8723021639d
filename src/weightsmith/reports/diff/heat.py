"""The heat maps: for each stack of layers, how far each module moved in each layer."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from weightsmith.naming.layers import split_indices
from weightsmith.reports.diff.distance import Distance, sum_distances


class Stack(NamedTuple):
    name: str
    layers: list[int]
    modules: dict[str, dict[int, Distance]]  # a layer's experts are summed


def group_by_stack(distances: Mapping[str, Distance]) -> tuple[list[Stack], dict[str, Distance]]:
    """Return the stacks, and the tensors that are in none."""
    cells: dict[str, dict[str, dict[int, list[Distance]]]] = {}
    outside = {}
    for name, distance in distances.items():
        (stack, *inner), indices = split_indices(name.removesuffix(".weight"))
        if indices:
            cells.setdefault(stack, {}).setdefault("*".join(inner), {}).setdefault(indices[0], []).append(distance)
        else:
            outside[stack] = distance
    return [_build_stack(name, modules) for name, modules in cells.items()], outside


def _build_stack(name: str, modules: Mapping[str, Mapping[int, list[Distance]]]) -> Stack:
    rows = {module.strip("."): {i: sum_distances(parts) for i, parts in row.items()} for module, row in modules.items()}
    order = sorted(rows, key=lambda module: ("norm" in module or "ln_" in module, module))
    layers = sorted({layer for row in rows.values() for layer in row})
    return Stack(name.strip("."), layers, {module: rows[module] for module in order})


def find_top_of_scale(distances: Iterable[Distance]) -> float:
    """End the colours near the largest relative norm, so that a few outliers cannot wash out the rest."""
    norms = sorted(norm for distance in distances if (norm := distance.relative_norm))
    return norms[-1 - len(norms) // 50] if norms else 1.0


def heat(distance: Distance, top: float) -> float:
    """Rate a distance from 0 to 1. A move away from all zeros has no relative size, and counts as the largest."""
    return 1 if distance.relative_norm is None else round(min(distance.relative_norm / top, 1), 3)
