"""Where each block type keeps its scales and codes."""

from typing import NamedTuple

import numpy as np

from weightsmith.codecs.groups import E2M1, SIGNED, UNSIGNED, decode_exponents, decode_groups, widen
from weightsmith.kernels.dtypes import FLOAT32, Array


class Plane(NamedTuple):
    """Some bits of each number. A run of `width` bytes has as many numbers in its lowest bits, and so on."""

    field: str
    bits: int
    width: int


class Layout(NamedTuple):
    """A value is `d * scale * level + m`, or in a K type `d * scale * level - m * offset`."""

    fields: str  # in order, each with its number of bytes; d and m are float16
    codes: tuple[Plane, ...]  # the lowest bits first
    levels: Array
    group: int = 32  # values that share a scale

    @property
    def dtype(self) -> np.dtype[np.void]:
        sizes = ((field[0], int(field[1:] or 0)) for field in self.fields.split())
        return np.dtype([(name, "u1", (size,)) if size else (name, "<f2", (1,)) for name, size in sizes])


_NIBBLES, _FIFTH_BIT = Plane("q", 4, 16), Plane("h", 1, 1)
_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], FLOAT32)
_Q2_SCALES, _Q3_SCALES = (Plane("s", 4, 16),), (Plane("s", 4, 8), Plane("t", 2, 4))
LAYOUTS = {
    "Q8_0": Layout("d q32", (Plane("q", 8, 32),), SIGNED),
    "Q4_0": Layout("d q16", (_NIBBLES,), UNSIGNED - 8),
    "Q4_1": Layout("d m q16", (_NIBBLES,), UNSIGNED),
    "Q5_0": Layout("d h4 q16", (_NIBBLES, _FIFTH_BIT), UNSIGNED - 16),
    "Q5_1": Layout("d m h4 q16", (_NIBBLES, _FIFTH_BIT), UNSIGNED),
    "IQ4_NL": Layout("d q16", (_NIBBLES,), _IQ4_LEVELS),
    "MXFP4": Layout("e1 q16", (_NIBBLES,), E2M1.levels),
    "Q2_K": Layout("s16 q64 d m", (Plane("q", 2, 32),), UNSIGNED, 16),
    "Q3_K": Layout("h32 q64 s8 t4 d", (Plane("q", 2, 32), Plane("h", 1, 32)), UNSIGNED - 4, 16),
    "Q4_K": Layout("d m s12 q128", (Plane("q", 4, 32),), UNSIGNED),
    "Q5_K": Layout("d m s12 h32 q128", (Plane("q", 4, 32), Plane("h", 1, 32)), UNSIGNED),
    "Q6_K": Layout("q128 h64 s16 d", (Plane("q", 4, 64), Plane("h", 2, 32)), UNSIGNED - 32, 16),
}


def unpack(blocks: Array, planes: tuple[Plane, ...]) -> Array:
    numbers, shift = np.zeros((), np.uint8), 0
    for field, bits, width in planes:
        runs = blocks[field].reshape(len(blocks), -1, 1, width)
        parts = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & np.uint8((1 << bits) - 1)
        numbers, shift = numbers | parts.reshape(len(blocks), -1) << shift, shift + bits
    return numbers


def pack(numbers: Array, blocks: Array, planes: tuple[Plane, ...]) -> None:
    for field, bits, width in planes:
        own = numbers & np.uint8((1 << bits) - 1) if len(planes) > 1 else numbers
        if bits == 8:
            blocks[field] = own
        elif bits == width == 1:
            blocks[field] = np.packbits(own.reshape(-1), bitorder="little").reshape(len(blocks), -1)
        else:
            parts = own.reshape(len(blocks), -1, 8 // bits, width)
            packed = parts[:, :, 0].copy()
            for place in range(1, 8 // bits):  # NumPy multiplies bytes faster than it shifts them
                packed |= parts[:, :, place] * np.uint8(1 << place * bits)
            blocks[field] = packed.reshape(len(blocks), -1)
        numbers = numbers // np.uint8(1 << bits) if field != planes[-1].field else numbers


def _unpack_group_scales(blocks: Array, name: str) -> tuple[Array, Array | None]:
    """Read a K type's small integers, by which each group multiplies d and m."""
    if name == "Q6_K":
        return blocks["s"].view(np.int8), None
    if name == "Q3_K":
        return unpack(blocks, _Q3_SCALES).view(np.int8) - 32, None
    if name == "Q2_K":
        scales, offsets = np.split(unpack(blocks, _Q2_SCALES), 2, 1)
        return scales, offsets
    scales, offsets, nibbles = np.split(blocks["s"], 3, 1)
    return (
        np.hstack([scales & 63, nibbles & 15 | scales >> 6 << 4]),
        np.hstack([offsets & 63, nibbles >> 4 | offsets >> 6 << 4]),
    )


def pack_group_scales(scales: Array, offsets: Array, blocks: Array, name: str) -> None:
    if name == "Q6_K":
        blocks["s"] = scales
    elif name == "Q3_K":
        pack(scales + np.uint8(32), blocks, _Q3_SCALES)
    elif name == "Q2_K":
        pack(np.hstack([scales, offsets]), blocks, _Q2_SCALES)
    else:
        firsts = [numbers[:, :4] | numbers[:, 4:] >> 4 << 6 for numbers in (scales, offsets)]
        blocks["s"] = np.hstack([*firsts, scales[:, 4:] & 15 | offsets[:, 4:] << 4])


def read_scales(blocks: Array, name: str) -> tuple[Array, Array | None]:
    """Return each group's scale, and its offset if the type has one."""
    if name == "MXFP4":
        return decode_exponents(blocks["e"]), None
    d, m = widen(blocks["d"]), widen(blocks["m"]) if "m" in LAYOUTS[name].fields else None
    if not name.endswith("_K"):
        return d, m
    scales, offsets = _unpack_group_scales(blocks, name)
    with np.errstate(invalid="ignore"):  # what is not finite is reported when it is rounded
        return d * scales, None if m is None or offsets is None else -m * offsets


def dequantise(name: str, data: Array) -> Array:
    layout = LAYOUTS[name]
    blocks = np.ascontiguousarray(data).reshape(-1).view(layout.dtype)
    scales, offsets = read_scales(blocks, name)
    values = decode_groups(unpack(blocks, layout.codes), layout.levels, layout.group, scales, offsets=offsets)
    return values.reshape(*data.shape[:-1], -1)
