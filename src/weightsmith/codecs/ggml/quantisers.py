"""How each block type's scales are chosen. The codes are then rounded to the scales as they are stored."""

from typing import NamedTuple

import numpy as np

from weightsmith.codecs.ggml.layouts import LAYOUTS, pack, pack_group_scales, read_scales
from weightsmith.codecs.ggml.types import GgmlType
from weightsmith.codecs.groups import E2M1, choose_exponents, encode_floats, encode_integers, find_peaks, narrow
from weightsmith.kernels.dtypes import FLOAT16, FLOAT32, Array
from weightsmith.tensors.evaluator import NotFiniteError

# A value's weight without an importance matrix, as the shares of its square, its magnitude and its group's RMS.
SQUARE, MAGNITUDE, MAGNITUDE_AND_GROUP = (1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 1.0, 1.0)


def _list_shifts(first: float, last: float, step: float) -> tuple[float, ...]:
    return tuple(np.arange(round(first / step), round(last / step) + 1) * step)


_AROUND = tuple(shift for shift in _list_shifts(-0.9, 0.9, 0.1) if shift)
_FINELY_AROUND = _list_shifts(-0.9, 0.9, 0.05)


class Search(NamedTuple):
    """The levels go from `low` to `high`. Those from 0 have an offset. A trial shifts the level of a group's peak."""

    low: int
    high: int
    shifts: tuple[float, ...] = ()  # without an importance matrix
    blend: tuple[float, float, float] = SQUARE
    spread: float = 1  # with one, a weight is importance * sqrt(spread * mean square + square), or for 0 the importance
    scale_bounds: tuple[int, int] | None = None  # of a K type's group scales


# For 4 bits and more, a few trials over a wider range do as well as ggml's many: see scripts/compare_quantisers.py.
SEARCHES = {
    "Q8_0": Search(-127, 127),
    "Q4_0": Search(-8, 7),
    "Q5_0": Search(-16, 15),
    "Q4_1": Search(0, 15),
    "Q5_1": Search(0, 31),
    "Q2_K": Search(0, 3, _list_shifts(-0.5, 1, 0.1), MAGNITUDE, 1, (0, 15)),
    "Q3_K": Search(-4, 3, (), SQUARE, 2, (-32, 31)),
    "Q4_K": Search(0, 15, _list_shifts(-1.5, 0.9, 0.3), MAGNITUDE_AND_GROUP, 2, (0, 63)),
    "Q5_K": Search(0, 31, _list_shifts(-1.6, 0.4, 0.4), MAGNITUDE_AND_GROUP, 2, (0, 63)),
    "Q6_K": Search(-32, 31, _list_shifts(-2.4, -0.6, 0.6), SQUARE, 0, (-128, 127)),
}
ENCODABLE = (*SEARCHES, "MXFP4")


def quantise(type: GgmlType, values: Array, importance: Array | None = None) -> Array:
    """Encode whole rows. `importance` has one row for all of them, or for those of each expert."""
    values, layout = np.ascontiguousarray(values), LAYOUTS[type.name]
    by_block = values.reshape(-1, type.block_values)
    blocks = np.empty(len(by_block), layout.dtype)
    if type.name == "MXFP4":
        blocks["e"] = choose_exponents(find_peaks(by_block, layout.group), E2M1)
        codes = encode_floats(by_block, layout.group, read_scales(blocks, type.name)[0], E2M1)
    else:
        with np.errstate(all="ignore"):
            _choose_scales(values, type, importance, blocks)
        (scales, offsets), (low, high, *_) = read_scales(blocks, type.name), SEARCHES[type.name]
        if not (np.isfinite(scales).all() and (offsets is None or np.isfinite(offsets).all())):
            raise NotFiniteError(type.name)
        zero = -int(layout.levels[0])
        codes = encode_integers(by_block, layout.group, scales, zero, (low + zero, high + zero), offsets)
    pack(codes, blocks, layout.codes)
    return blocks.view(np.uint8).reshape(*values.shape[:-1], -1)


def _choose_scales(values: Array, type: GgmlType, importance: Array | None, blocks: Array) -> None:
    from weightsmith.kernels.scale_search import polish_scales, search_offsets  # Numba takes a while to import

    search, groups = SEARCHES[type.name], values.reshape(-1, LAYOUTS[type.name].group)
    weights, shifts = None, search.shifts
    if importance is not None and type.name != "Q8_0":
        weights = _weigh(values, importance, search, type).reshape(groups.shape)
        shifts = _AROUND if search.low else _FINELY_AROUND
    offsets: Array = np.zeros(len(groups), FLOAT32)
    if type.name == "Q8_0":
        scales = find_peaks(groups, groups.shape[1]) / np.float32(search.high)
    elif search.low:
        scales = _search_scales(groups, weights, (search.low, search.high), shifts)
        if type.name == "Q3_K" and weights is None:
            polish_scales(groups, search.blend, (search.low, search.high), 5, scales)
    else:
        scales, targets = np.empty_like(offsets), search.high + np.array((0, *shifts), FLOAT32)
        is_absolute = type.name == "Q2_K" and weights is None
        search_offsets(groups, weights, search.blend, is_absolute, targets, scales, offsets)
    scales, offsets = scales.reshape(len(blocks), -1), offsets.reshape(len(blocks), -1)
    if not search.scale_bounds:
        blocks["d"] = narrow(scales, FLOAT16)
        if not search.low:
            blocks["m"] = offsets
        return
    totals = None if weights is None or not search.spread else weights.sum(1).reshape(scales.shape)
    blocks["d"], scales = _round_group_scales(scales, totals, search.scale_bounds)
    if not search.low:
        blocks["m"], offsets = _round_group_scales(-offsets, totals, search.scale_bounds)
    pack_group_scales(scales, offsets, blocks, type.name)


def _weigh(values: Array, importance: Array, search: Search, type: GgmlType) -> Array:
    if not search.spread:
        return np.broadcast_to(importance, values.shape).copy()
    squares = np.square(values).reshape(-1, type.block_values if search.scale_bounds else values.shape[-1])
    squares += search.spread * squares.mean(1, keepdims=True)
    weights = np.sqrt(squares, out=squares).reshape(values.shape)
    return np.multiply(weights, importance, out=weights)


def _search_scales(groups: Array, weights: Array | None, bounds: tuple[int, int], shifts: tuple[float, ...]) -> Array:
    """A group's peak goes to the lowest level if that is negative, since it lies furthest from zero."""
    from weightsmith.kernels.scale_search import search_scales

    scales, targets = np.empty(len(groups), FLOAT32), (bounds[0] or bounds[1]) - np.array((0, *shifts), FLOAT32)
    search_scales(groups, weights, SQUARE, bounds, targets, scales)
    return scales


def _round_group_scales(scales: Array, weights: Array | None, bounds: tuple[int, int]) -> tuple[Array, Array]:
    """Quantise the scales of a block's groups in their turn. Return the scale of the scales, and their codes."""
    shared = _search_scales(scales, weights, bounds, () if weights is None else _AROUND)[:, None]
    return shared, encode_integers(scales, scales.shape[1], shared, 0, bounds)
