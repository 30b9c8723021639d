"""Repeated layers and experts as one line: model.layers.{0-29}.mlp.up_proj.weight."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable

from weightsmith.naming.layers import split_indices


def fold_names(names: Iterable[str], key: Callable[[str], Hashable] = lambda name: None) -> dict[str, list[str]]:
    """Group names that differ only in their indices and agree in `key`, under a pattern that matches just them."""
    families: dict[tuple[tuple[str, ...], Hashable], dict[tuple[int, ...], str]] = {}
    for name in sorted(names, key=split_indices):
        text, indices = split_indices(name)
        families.setdefault((text, key(name)), {})[indices] = name
    return {
        _format_pattern(text, grid): [members[indices] for indices in itertools.product(*grid)]
        for (text, _), members in families.items()
        for grid in _split_into_grids(list(members))
    }


def _split_into_grids(points: list[tuple[int, ...]]) -> list[list[list[int]]]:
    """Split sorted points into full grids, so that a missing expert does not hide inside a range."""
    axes = [sorted(set(axis)) for axis in zip(*points, strict=True)]
    if math.prod(map(len, axes)) == len(points):
        return [axes]
    firsts: dict[tuple[tuple[int, ...], ...], list[int]] = {}
    for first, group in itertools.groupby(points, lambda point: point[0]):
        firsts.setdefault(tuple(point[1:] for point in group), []).append(first)
    return [[axis, *grid] for rests, axis in firsts.items() for grid in _split_into_grids(list(rests))]


def _format_pattern(text: tuple[str, ...], grid: list[list[int]]) -> str:
    spans = (str(axis[0]) if len(axis) == 1 else f"{{{_format_ranges(axis)}}}" for axis in grid)
    return "".join(itertools.chain(*itertools.zip_longest(text, spans, fillvalue="")))


def _format_ranges(numbers: list[int]) -> str:
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda item: item[1] - item[0]))
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
