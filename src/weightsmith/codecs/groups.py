"""What all schemes share: codes of a few bits, and one scale for each group of them along the last axis."""

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.backend import load_kernels
from weightsmith.kernels.dtypes import FLOAT8, FLOAT32, Array, DType
from weightsmith.tensors.evaluator import NotFiniteError

_BYTES = np.arange(256, dtype=np.uint8)
UNSIGNED, SIGNED = _BYTES.astype(FLOAT32), _BYTES.view(np.int8).astype(FLOAT32)  # the level of each code


class SmallFloat(NamedTuple):
    dtype: str  # in ml_dtypes
    bits: int
    mantissa: int
    least_exponent: int
    largest: float

    @property
    def levels(self) -> Array:
        return _list_levels(self.dtype, self.bits)

    @property
    def reach(self) -> float:
        """The largest magnitude that is rounded by at most half a step."""
        return float(self.largest + 2 ** (int(math.log2(self.largest)) - self.mantissa - 1))


@cache
def _list_levels(dtype: str, bits: int) -> Array:
    return np.asarray(_BYTES & np.uint8((1 << bits) - 1)).view(dtype).astype(FLOAT32)


@cache
def describe_float(dtype: DType) -> SmallFloat:
    facts = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    return SmallFloat(dtype.name, int(facts.bits), int(facts.nmant), int(facts.minexp), float(facts.max))


E2M1, E4M3, E5M2 = ENCODABLE = tuple(
    describe_float(np.dtype(name)) for name in ("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")
)


def widen(numbers: Array) -> Array:
    """Convert to float32, FP8 by a table, which is many times quicker than its own cast."""
    if numbers.dtype in FLOAT8:
        return np.asarray(_list_levels(numbers.dtype.name, 8).take(numbers.view(np.uint8)))
    return narrow(numbers, FLOAT32)


def narrow(values: Array, dtype: DType) -> Array:
    return values if values.dtype == dtype else load_kernels("cpu").convert(values, dtype)[0]


def find_row_maxima(numbers: Array, rows: int) -> Array:
    """Find the greatest in each run of so many rows."""
    return np.maximum.reduceat(numbers, np.arange(0, numbers.shape[-2], rows), -2) if rows > 1 else numbers


def decode_exponents(exponents: Array) -> Array:
    """Read E8M0 scales, which are powers of two."""
    with np.errstate(over="ignore"):  # 255 is NaN, and infinity is refused just as well
        return np.ldexp(np.float32(1), exponents.view(np.uint8).astype(np.int32) - 127)


def choose_exponents(peaks: Array, element: SmallFloat) -> Array:
    """Choose E8M0 scales as the MX specification does: a group's peak gets the element's largest exponent."""
    exponents = (peaks.view(np.uint32) >> 23).astype(np.int32) - int(math.log2(element.largest))
    return np.asarray(exponents.clip(0, 254), np.uint8)


def _as_rows(array: Array, dtype: object = FLOAT32) -> Array:
    return np.require(array, dtype, "CAW").reshape(-1, array.shape[-1])  # type: ignore[call-overload,no-any-return]


def _for_each_group(parameter: Array | float, like: Array, size: int) -> Array:
    return _as_rows(np.broadcast_to(parameter, (*like.shape[:-1], -(-like.shape[-1] // size))))


def decode_groups(
    codes: Array, levels: Array, size: int, scales: Array, zeros: Array | None = None, offsets: Array | None = None
) -> Array:
    """Compute `(levels[codes] - zeros) * scales + offsets` in float32. The last group of a row may be short."""
    from weightsmith.kernels.codes import decode  # Numba takes a while to import

    if size == 1 and zeros is None and offsets is None:  # the kernel would take each value as a group
        return np.asarray(levels.take(codes) * scales)
    out = allocate(codes.shape, FLOAT32)
    zeros, offsets = (None if one is None else _for_each_group(one, codes, size) for one in (zeros, offsets))
    decode(_as_rows(codes, np.uint8), levels, size, _for_each_group(scales, codes, size), zeros, offsets, _as_rows(out))
    return out


def encode_integers(
    values: Array, size: int, scales: Array, zeros: Array | float, bounds: tuple[int, int], offsets: Array | None = None
) -> Array:
    """Give each value the nearest code within the bounds, as `decode_groups` reads it."""
    from weightsmith.kernels import codes

    out = allocate(values.shape, np.uint8)
    scales, zeros = _for_each_group(scales, values, size), _for_each_group(zeros, values, size)
    offsets = None if offsets is None else _for_each_group(offsets, values, size)
    codes.encode_integers(_as_rows(values), size, scales, offsets, zeros, bounds, _as_rows(out, np.uint8))
    return out


def encode_floats(values: Array, size: int, scales: Array, element: SmallFloat) -> Array:
    from weightsmith.kernels import codes

    out, layout = allocate(values.shape, np.uint8), (element.bits, element.mantissa, element.least_exponent)
    scales = _for_each_group(scales, values, size)
    codes.encode_floats(_as_rows(values), size, scales, layout, float(element.largest), _as_rows(out, np.uint8))
    return out


def find_ranges(values: Array, size: int) -> tuple[Array, Array]:
    """Find the least and the greatest value of each group, with zero among them. Refuse values that are not finite."""
    from weightsmith.kernels import codes

    lows, highs = ranges = np.empty((2, *values.shape[:-1], -(-values.shape[-1] // size)), FLOAT32)
    codes.find_ranges(_as_rows(values), size, _as_rows(lows), _as_rows(highs))
    if not np.isfinite(ranges).all():
        raise NotFiniteError("its quantised type")
    return lows, highs


def find_peaks(values: Array, size: int) -> Array:
    lows, highs = find_ranges(values, size)
    return np.asarray(np.maximum(np.abs(lows), highs))
