"""Casts and weighted sums on the CPU: each reads, computes, rounds and checks in one pass."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import FLOAT8, FLOAT32, Array, DType
from weightsmith.kernels.floats import accumulate, flatten, narrow, to_bits, widen
from weightsmith.kernels.jit import kernel

SMALLEST_SAMPLE = 1 << 14  # elements

Difference = tuple[float, Array, Array | None]  # weight * (plus - minus)


def convert(values: Array, dtype: DType) -> tuple[Array, int, int]:
    """Round the values, and count those that are not finite before and after."""
    if dtype in FLOAT8:
        out = values.astype(dtype)
        return out, int(np.sum(~np.isfinite(values))), int(np.sum(~np.isfinite(out)))
    out = allocate(values.shape, dtype)
    return out, *_convert(flatten(out), flatten(values))


def combine(
    anchor: Array | None, differences: Iterable[Difference], work: DType, dtype: DType
) -> tuple[Array, int, float, float, float, float]:
    """Compute `anchor + sum(differences)` in `work`, and round it to `dtype`.

    Also tells whether a value is bad and, given an anchor, estimates the four sums of `Rounding`.
    """
    if dtype in FLOAT8:
        exact, bad, update, _, moved, magnitude = combine(anchor, differences, work, FLOAT32)
        out, before, after = convert(exact, dtype)
        error = float(np.sum(np.square(out.astype(FLOAT32) - exact)))
        return out, bad + after - before, update, error, moved, magnitude
    partial, rest = None, iter(differences)
    weight, plus, minus = next(rest)
    for following in rest:
        total = allocate((plus.size,), work)
        if _sum(work.type(weight), *(arrays := _flatten_all(total, None, partial, plus, minus))):
            _sum_carefully(work.type(weight), *arrays)
        partial, (weight, plus, minus) = total, following
    out = allocate(plus.shape, dtype)
    arrays = _flatten_all(out, anchor, partial, plus, minus)
    # The careful loop is three times slower, so it measures a sample, unless the quick one met a special value.
    sample = max(out.size // 32, SMALLEST_SAMPLE)
    if out.size <= sample or _sum(work.type(weight), *arrays):
        sample = out.size
    elif anchor is None:
        return out, 0, 0.0, 0.0, 0.0, 0.0
    bad, *sums = _sum_carefully(work.type(weight), *(None if a is None else a[:sample] for a in arrays))
    update, error, moved, magnitude = (total * out.size / sample for total in sums)
    return out, bad, update, error, moved, magnitude


def _flatten_all(*arrays: Array | None) -> list[Array | None]:
    return [None if array is None else flatten(array) for array in arrays]


def matmul(left: Array, right: Array) -> Array:
    shape = (*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    return np.asarray(np.matmul(left, right, out=allocate(shape, np.result_type(left, right))))


@kernel
def _convert(out: Array, values: Array) -> tuple[int, int]:
    before = after = np.int32(0)
    for i in range(out.size):
        value = widen(values[i])
        element = narrow(value, out)
        out[i] = element
        before = np.int32(before + (not abs(value) < np.inf))
        after = np.int32(after + (not abs(widen(element)) < np.inf))
    return before, after  # type: ignore[return-value]


# Numba compiles each of these once for each mix of types and Nones, with the unused branches gone.


@kernel
def _sum(weight: Any, out: Any, anchor: Any, partial: Any, plus: Any, minus: Any) -> bool:
    """Sum, and tell whether a result is NaN or too large for float16, so that `_sum_carefully` has to decide."""
    work = type(weight)
    largest = np.uint32(0)
    for i in range(out.size):
        value = work(widen(plus[i]))
        if minus is not None:
            value -= work(widen(minus[i]))
        value *= weight
        if partial is not None:
            value += partial[i]
        if anchor is not None:
            value += work(widen(anchor[i]))
        out[i] = narrow(value, out)
        largest = max(largest, np.uint32(to_bits(np.float32(value)) & np.uint32(0x7FFFFFFF)))
    return bool(largest > to_bits(np.float32(65504)))


@kernel
def _sum_carefully(
    weight: Any, out: Any, anchor: Any, partial: Any, plus: Any, minus: Any
) -> tuple[bool, float, float, float, float]:
    work = type(weight)
    zero, infinity = work(0), work(np.inf)
    bad, update_size, error_size, moved, magnitude = False, zero, zero, zero, zero
    for i in range(out.size):
        update = work(widen(plus[i]))
        if minus is not None:
            subtracted = work(widen(minus[i]))
            update = zero if update == subtracted else update - subtracted  # equal -inf masks cancel
        update *= weight
        if partial is not None:
            update += partial[i]
        start, value = zero, update
        if anchor is not None:
            start = work(widen(anchor[i]))
            value += start
        element = narrow(value, out)
        out[i] = element
        rounded = work(widen(element))
        finite = abs(rounded) < infinity
        bad |= not (finite | ((start == -infinity) & (update == zero)))
        error = rounded - value if finite else zero
        update_size = accumulate(update_size, update * update)
        error_size = accumulate(error_size, error * error)
        moved = accumulate(moved, abs(update))
        magnitude = accumulate(magnitude, abs(start) if finite else zero)
    return bad, update_size, error_size, moved, magnitude
