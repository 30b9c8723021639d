"""The hot loops of model merging. Masks multiply instead of selecting, so that no NaN is dropped unseen."""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.floats import accumulate, to_bits, widen
from weightsmith.kernels.jit import kernel

u32, u64 = np.uint32, np.uint64

LOW_BITS = 16  # of a key's 31
BINS = 1 << 16  # of both histograms
_BLOCK = 1024  # elements whose running sums fit in the first-level cache


@kernel
def _make_key(value: Any) -> Any:
    """Make an integer that sorts as the value's magnitude does in float32."""
    return u32(to_bits(np.float32(value)) & u32(0x7FFFFFFF))


@kernel
def compute_dots(left: Array, right: Array) -> tuple[float, float, float]:
    """Compute the dot products of the left with itself, of the two, and of the right with itself."""
    lefts = mixed = rights = 0.0
    for i in range(left.size):
        a, b = np.float64(widen(left[i])), np.float64(widen(right[i]))
        lefts, mixed, rights = accumulate(lefts, a * a), accumulate(mixed, a * b), accumulate(rights, b * b)
    return lefts, mixed, rights


@kernel
def sum_magnitudes(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total = accumulate(total, np.float64(abs(values[i])))
    return total


@kernel
def count_high_bits(values: Array, counts: Array) -> None:
    """Count each key in bin `2 * high bits`, or the next if a low bit is set. So an even bin holds a single key."""
    bins = np.empty(_BLOCK, np.uint16)
    for start in range(0, values.size, _BLOCK):
        block = values[start : start + _BLOCK]
        for i in range(block.size):  # apart from the counting, which cannot be vectorised
            key = _make_key(block[i])
            bins[i] = u32(key >> u32(LOW_BITS - 1)) | u32(u32(key << u32(32 - LOW_BITS)) != 0)
        for i in range(block.size):
            counts[bins[i]] += u32(1)


@kernel
def count_low_bits(high: int, values: Array, counts: Array) -> None:
    """Count the keys that have these high bits, by their low bits."""
    first = u32(high << LOW_BITS)
    for i in range(values.size):
        low = u32(_make_key(values[i]) - first)
        if low < u32(1 << LOW_BITS):
            counts[low] += u32(1)


@kernel
def keep_between(values: Array, starts: Array, upper: tuple[int, int], lower: tuple[int, int], out: Array) -> None:
    """Keep what is above the `lower` cut but not above the `upper`. `starts` has each row's first flat index."""
    upper_key, lower_key, width = u32(upper[0]), u32(lower[0]), values.shape[1]
    for row in range(values.shape[0]):
        upper_ties = np.int32(min(max(upper[1] - starts[row], 0), width))
        lower_ties = np.int32(min(max(lower[1] - starts[row], 0), width))
        for i in range(width):
            key = _make_key(values[row, i])
            too_large = (key > upper_key) | ((key == upper_key) & (np.int32(i) < upper_ties))
            large = (key > lower_key) | ((key == lower_key) & (np.int32(i) < lower_ties))
            out[row, i] = values[row, i] * np.float32(1 if large & (not too_large) else 0)


@kernel
def _split_mix(state: Any) -> Any:
    state = (state ^ (state >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> u64(27))) * u64(0x94D049BB133111EB)
    return state ^ (state >> u64(31))


@kernel
def _scramble(word: Any) -> Any:
    """Apply MurmurHash3's finaliser, whose 32-bit products vectorise."""
    word = u32(u32(word ^ u32(word >> u32(16))) * u32(0x85EBCA6B))
    word = u32(u32(word ^ u32(word >> u32(13))) * u32(0xC2B2AE35))
    return u32(word ^ u32(word >> u32(16)))


@kernel
def keep_at_random(values: Array, rows: Array, first: int, seed: int, chances: Array, out: Array) -> None:
    """Keep each value with its chance; `chances` has one row for all, or one for each.

    A draw is a hash of the seed, the row's number and the column's, so it does not depend on the tiling.
    """
    for row in range(values.shape[0]):
        stream = _split_mix(u64(seed) + u64(rows[row]) * u64(0x9E3779B97F4A7C15))
        offset, salt, line = u32(stream + u64(first)), u32(stream >> u64(32)), row % chances.shape[0]
        for i in range(values.shape[1]):
            word = _scramble(u32(u32(u32(offset + u32(i)) * u32(0x9E3779B9)) ^ salt))
            draw = np.float32(np.int32(word >> u32(8))) * np.float32(2.0**-24)
            out[row, i] = values[row, i] * np.float32(1 if draw < chances[line, i] else 0)


@kernel
def make_rank_keys(values: Array, keys: Array) -> None:
    """Pack each magnitude with its column. Sorting these is a stable argsort, and much quicker."""
    for row in range(values.shape[0]):
        for i in range(values.shape[1]):
            keys[row, i] = np.int64(_make_key(values[row, i])) << 32 | i


@kernel
def deal_by_rank(sorted_keys: Array, ladder: Array, out: Array) -> None:
    for row in range(out.shape[0]):
        for rank in range(out.shape[1]):
            out[row, u32(sorted_keys[row, rank])] = ladder[rank]


@kernel
def elect(deltas: tuple[Array, ...], votes: Array, factors: Array, shares: Array, out: Array) -> None:
    """Sum `factors * deltas` over the models whose vote has the sign of the total, and divide by their `shares`.

    A total of zero counts as positive, a vote of zero takes no side, and a divisor of zero becomes one.
    """
    zero, one = out.dtype.type(0), out.dtype.type(1)
    totals, sums, divisors = np.empty(_BLOCK, out.dtype), np.empty(_BLOCK, out.dtype), np.empty(_BLOCK, out.dtype)
    for start in range(0, out.size, _BLOCK):
        result = out[start : start + _BLOCK]
        for i in range(result.size):
            totals[i] = sums[i] = divisors[i] = zero
        for model in range(votes.size):
            delta, vote = deltas[model][start : start + _BLOCK], votes[model]
            for i in range(result.size):
                totals[i] += vote * delta[i]
        for model in range(votes.size):
            delta = deltas[model][start : start + _BLOCK]
            vote, factor, share = votes[model], factors[model], shares[model]
            for i in range(result.size):
                cast = vote * delta[i]
                agrees = one if (cast != zero) & ((cast > zero) == (totals[i] >= zero)) else zero
                sums[i] += agrees * factor * delta[i]
                divisors[i] += agrees * share
        for i in range(result.size):
            result[i] = sums[i] / (one if divisors[i] == zero else divisors[i])
