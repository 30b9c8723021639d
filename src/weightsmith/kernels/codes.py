"""Between float32 values and codes of at most 8 bits, given each group's scale. A group is a run within a row."""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.floats import from_bits, to_bits
from weightsmith.kernels.jit import kernel

u32, f32 = np.uint32, np.float32


@kernel
def decode(codes: Array, levels: Array, size: int, scales: Array, zeros: Any, offsets: Any, out: Array) -> None:
    """Compute `(levels[code] - zero) * scale + offset`. Zeros and offsets may be None."""
    for row in range(codes.shape[0]):
        for group in range(scales.shape[1]):
            part, result = codes[row, group * size : (group + 1) * size], out[row, group * size : (group + 1) * size]
            scale = scales[row, group]
            zero = f32(0) if zeros is None else f32(zeros[row, group])
            offset = f32(-0.0) if offsets is None else offsets[row, group]  # which keeps the sign of a zero
            for i in range(part.size):
                result[i] = (levels[part[i]] - zero) * scale + offset


@kernel
def encode_integers(values: Array, size: int, scales: Array, offsets: Any, zeros: Any, bounds: Any, out: Array) -> None:
    """Round `(value - offset) / scale` to nearest even, add the zero, and clamp. Negative codes wrap around."""
    low, high = f32(bounds[0]), f32(bounds[1])
    for row in range(values.shape[0]):
        for group in range(scales.shape[1]):
            part, result = values[row, group * size : (group + 1) * size], out[row, group * size : (group + 1) * size]
            scale = scales[row, group] if scales[row, group] != 0 else f32(np.inf)
            offset, zero = f32(0) if offsets is None else offsets[row, group], f32(zeros[row, group])
            for i in range(part.size):
                result[i] = np.int32(min(max(np.rint((part[i] - offset) / scale) + zero, low), high))


@kernel
def encode_floats(values: Array, size: int, scales: Array, layout: Any, largest: float, out: Array) -> None:
    """Round `value / scale` to the nearest even small float, or to the largest.

    `layout` has the float's bits, those of its mantissa, and the exponent of its smallest normal value.
    """
    sign_shift, mantissa, least = u32(32 - layout[0]), u32(layout[1]), u32(127 + layout[2])
    for row in range(values.shape[0]):
        for group in range(scales.shape[1]):
            part, result = values[row, group * size : (group + 1) * size], out[row, group * size : (group + 1) * size]
            scale = scales[row, group] if scales[row, group] != 0 else f32(np.inf)
            for i in range(part.size):
                value = part[i] / scale
                magnitude = min(abs(value), f32(largest))
                exponent = max(u32(to_bits(magnitude) >> u32(23)), least)
                # Adding this makes the FPU shift the digits that stay to the end of the word, and round them.
                shifter = u32(u32(exponent + u32(23) - mantissa) << u32(23))
                steps = u32(to_bits(magnitude + from_bits(shifter)) - shifter)
                sign = u32(u32(to_bits(value) & u32(0x80000000)) >> sign_shift)
                result[i] = u32(u32(steps + u32(u32(exponent - least) << mantissa)) | sign)


@kernel
def find_ranges(values: Array, size: int, lows: Array, highs: Array) -> None:
    """Find each group's least and greatest value, with zero among them. A NaN shows in one of the two."""
    for row in range(values.shape[0]):
        for group in range(lows.shape[1]):
            part = values[row, group * size : (group + 1) * size]
            lowest, highest = u32(0x80000000), np.int32(0)  # as integers, whose comparisons vectorise
            for i in range(part.size):
                bits = to_bits(part[i])
                lowest, highest = max(lowest, bits), max(highest, np.int32(bits))
            lows[row, group], highs[row, group] = from_bits(lowest), from_bits(u32(highest))
