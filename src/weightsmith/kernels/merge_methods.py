"""The hot loops of model merging. Masks multiply instead of selecting, so that no NaN is dropped unseen.

A `base` that is not None is subtracted from the values as they are read, so that no delta has to go through memory.
"""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.floats import accumulate, to_bits, widen
from weightsmith.kernels.jit import kernel

u32, u64 = np.uint32, np.uint64

LOW_BITS = 16  # of a key's 31
BINS = 1 << 16  # of both histograms
DRAWS = 1 << 24  # a random draw is below this
_BLOCK = 1024  # elements whose running sums fit in the first-level cache
_MOST_UNROLLED = 8  # models; the compiler vectorises no loop around a longer one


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
def _load(values: Array, base: Any, start: int, out: Array) -> None:
    """Fill `out` with the deltas from `start` on, in its own dtype."""
    work, block = out.dtype.type, values[start : start + out.size]
    if base is None:
        for i in range(out.size):
            out[i] = work(widen(block[i]))
    else:
        origin = base[start : start + out.size]
        for i in range(out.size):
            plus, minus = work(widen(block[i])), work(widen(origin[i]))
            out[i] = work(0) if plus == minus else plus - minus  # equal -inf masks cancel


@kernel
def sum_magnitudes(values: Array) -> float:
    total = 0.0
    for i in range(values.size):
        total = accumulate(total, np.float64(abs(values[i])))
    return total


@kernel
def count_high_bits(values: Array, base: Any, work: Any, counts: Array) -> None:
    """Count each key in bin `2 * high bits`, or the next if a low bit is set. So an even bin holds a single key."""
    scratch, bins = np.empty(_BLOCK, work), np.empty(_BLOCK, np.uint16)
    for start in range(0, values.size, _BLOCK):
        block = scratch[: values.size - start]
        _load(values, base, start, block)
        for i in range(block.size):  # apart from the counting, which cannot be vectorised
            key = _make_key(block[i])
            bins[i] = u32(key >> u32(LOW_BITS - 1)) | u32(u32(key << u32(32 - LOW_BITS)) != 0)
        for i in range(block.size):
            counts[bins[i]] += u32(1)


@kernel
def count_low_bits(values: Array, base: Any, work: Any, high: int, counts: Array) -> None:
    """Count the keys that have these high bits, by their low bits."""
    scratch, first = np.empty(_BLOCK, work), u32(high << LOW_BITS)
    for start in range(0, values.size, _BLOCK):
        block = scratch[: values.size - start]
        _load(values, base, start, block)
        for i in range(block.size):
            low = u32(_make_key(block[i]) - first)
            if low < u32(1 << LOW_BITS):
                counts[low] += u32(1)


@kernel
def count_key(values: Array, base: Any, work: Any, key: int, most: int) -> tuple[int, int]:
    """Count the elements that have a key, up to `most`, and tell how far into the values that went."""
    scratch, count = np.empty(_BLOCK, work), 0
    for start in range(0, values.size, _BLOCK):
        block, found = scratch[: values.size - start], np.int32(0)
        _load(values, base, start, block)
        for i in range(block.size):
            found = np.int32(found + (_make_key(block[i]) == u32(key)))
        if count + found >= most:
            for i in range(block.size):
                count += _make_key(block[i]) == u32(key)
                if count == most:
                    return count, start + i + 1
        count += int(found)
    return count, values.size


@kernel
def _keep_between(values: Array, index: int, mask: Array) -> None:
    """Keep what is above the mask's lower cut but not above its upper. `index` is the first value's, in the tensor."""
    upper_key, upper_ties = u32(mask[0]), np.int32(min(max(mask[1] - index, 0), values.size))
    lower_key, lower_ties = u32(mask[2]), np.int32(min(max(mask[3] - index, 0), values.size))
    for i in range(values.size):
        key = _make_key(values[i])
        too_large = (key > upper_key) | ((key == upper_key) & (np.int32(i) < upper_ties))
        large = (key > lower_key) | ((key == lower_key) & (np.int32(i) < lower_ties))
        values[i] *= np.float32(1 if large & (not too_large) else 0)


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
def _start_stream(seed: int, row: int, column: int) -> tuple[Any, Any]:
    """A draw is a hash of the seed, the row's number and the column's, so it does not depend on the tiling."""
    stream = _split_mix(u64(seed) + u64(row) * u64(0x9E3779B97F4A7C15))
    return u32(stream + u64(column)), u32(stream >> u64(32))


@kernel
def _draw(offset: Any, salt: Any, i: int) -> Any:
    return np.int32(_scramble(u32(u32(u32(offset + u32(i)) * u32(0x9E3779B9)) ^ salt)) >> u32(8))


@kernel
def keep_at_random(values: Array, rows: Array, seed: int, chances: Array, out: Array) -> None:
    """Keep each value of some whole rows with a chance of its own."""
    for row in range(values.shape[0]):
        offset, salt = _start_stream(seed, rows[row], 0)
        for i in range(values.shape[1]):
            draw = np.float32(_draw(offset, salt, i)) * np.float32(1 / DRAWS)
            out[row, i] = values[row, i] * np.float32(1 if draw < chances[row, i] else 0)


@kernel
def _prune(block: Array, start: int, place: tuple[Array, int, int, int], mask: Array) -> None:
    """Apply a mask, as `pruning.Mask` describes it, to the elements from `start` on of a box at some place."""
    rows, first, columns, width = place
    done, limit = 0, np.int32(mask[5])
    while done < block.size:
        row, column = divmod(start + done, columns)
        piece = block[done : done + columns - column]
        if mask[2] >= 0:
            _keep_between(piece, rows[row] * width + first + column, mask)
        if limit < DRAWS:
            offset, salt = _start_stream(mask[4], rows[row], first + column)
            for i in range(piece.size):
                piece[i] *= np.float32(1 if _draw(offset, salt, i) < limit else 0)
        done += piece.size


@kernel
def measure_norms(values: Array, base: Any, work: Any, place: Any, mask: Array) -> tuple[float, float]:
    """Compute a delta's L1 norm before and after pruning."""
    scratch, before, after = np.empty(_BLOCK, work), 0.0, 0.0
    for start in range(0, values.size, _BLOCK):
        block = scratch[: values.size - start]
        _load(values, base, start, block)
        before += sum_magnitudes(block)
        _prune(block, start, place, mask)
        after += sum_magnitudes(block)
    return before, after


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
def sum_pruned(models: tuple[Array, ...], base: Any, place: Any, masks: Array, factors: Array, out: Array) -> None:
    scratch = np.empty(_BLOCK, out.dtype)
    for start in range(0, out.size, _BLOCK):
        result = out[start : start + _BLOCK]
        result[:] = 0
        for model in range(factors.size):
            delta, factor = scratch[: result.size], factors[model]
            _load(models[model], base, start, delta)
            _prune(delta, start, place, masks[model])
            for i in range(result.size):
                result[i] += factor * delta[i]


@kernel
def _agrees(vote: Any, total: Any) -> Any:
    zero = type(vote)(0)
    return (vote != zero) & ((vote > zero) == (total >= zero))


@kernel
def elect(models: tuple[Array, ...], base: Any, place: Any, masks: Array, numbers: Array, out: Array) -> None:
    """Sum `factors * deltas` over the models whose vote has the sign of the total, and divide by their `shares`.

    `numbers` has the votes, the factors and the shares as its rows. A total of zero counts as positive, a vote of
    zero takes no side, and a divisor of zero becomes one.
    """
    zero, one, count = out.dtype.type(0), out.dtype.type(1), len(models)
    votes, factors, shares = numbers[0], numbers[1], numbers[2]
    scratch = np.empty((count + 3, _BLOCK + 16), out.dtype)  # rows that are a power of two apart evict each other
    for start in range(0, out.size, _BLOCK):
        result = out[start : start + _BLOCK]
        for model in range(count):
            _load(models[model], base, start, scratch[model][: result.size])
            _prune(scratch[model][: result.size], start, place, masks[model])
        if count <= _MOST_UNROLLED:  # the sums stay in registers, which takes half the time
            for i in range(result.size):
                total = agreed = divisor = zero
                for model in range(count):
                    total += votes[model] * scratch[model, i]
                for model in range(count):
                    agrees = one if _agrees(votes[model] * scratch[model, i], total) else zero
                    agreed += agrees * factors[model] * scratch[model, i]
                    divisor += agrees * shares[model]
                result[i] = agreed / (one if divisor == zero else divisor)
            continue
        scratch[count:] = zero
        totals, sums, divisors = scratch[count], scratch[count + 1], scratch[count + 2]
        for model in range(count):
            delta, vote = scratch[model], votes[model]
            for i in range(result.size):
                totals[i] += vote * delta[i]
        for model in range(count):
            delta, vote, factor, share = scratch[model], votes[model], factors[model], shares[model]
            for i in range(result.size):
                agrees = one if _agrees(vote * delta[i], totals[i]) else zero
                sums[i] += agrees * factor * delta[i]
                divisors[i] += agrees * share
        for i in range(result.size):
            result[i] = sums[i] / (one if divisors[i] == zero else divisors[i])
