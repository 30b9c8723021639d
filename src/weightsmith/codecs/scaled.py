"""Weights as codes with a scale for each group or block, which is what every safetensors scheme comes to."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsmith.codecs import groups
from weightsmith.codecs.blockwise import Blockwise, Decoded, Encoded, Source, along_rows
from weightsmith.codecs.groups import SmallFloat
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT32, Array, DType
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor

MOST_CLIPPED = 1.5  # how far a value may lie outside the range of its codes, as a multiple of that range
E8M0 = (np.dtype(np.uint8), np.dtype("float8_e8m0fnu"))  # the dtypes of scales that are powers of two


class Integers(NamedTuple):
    low: int
    high: int
    zero: int = 0  # the code that stands for zero, where there are no zero points


class Rule(NamedTuple):
    """How the parts make a value: `(level - zero) * scale + offset`, with the scale times or over a `factor`."""

    element: Integers | SmallFloat
    size: int  # of a group; 0 for whatever part of a row is at hand
    parts: tuple[str, ...]  # the names of the sources after the codes
    divides: bool = False
    last_factor: float = 1  # applied to the product, as bitsandbytes does


@dataclass(frozen=True)
class ScaledCodes:
    """All have the weight's axes. `block` is the shape of the values that share a scale."""

    element: Integers | SmallFloat
    codes: Tensor
    scales: Tensor
    block: Shape
    zeros: Tensor | None = None  # like the scales
    offsets: Tensor | None = None
    factor: Tensor | None = None  # one for all the scales
    group_indices: Tensor | None = None  # each column's group, where act-order has mixed them
    divides: bool = False
    last_factor: float = 1

    def decode(self, dtype: DType, scheme: str) -> Tensor:
        rule, block, sources = self._line_up(1)
        return Decoded(dtype, self.codes.shape, block, ((self.codes, block), *sources), _decode, (rule,), scheme)

    def encode(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Give other values their codes and scales. All else stays, and a scale grows only if its values outgrow it."""
        rule, block, sources = self._line_up(self.block[-2])
        inputs, scales = ((values, block), *sources), self.scales
        return (
            Encoded(self.codes.dtype, values.shape, block, inputs, _encode, (rule, block[-2], self.codes.dtype)),
            Encoded(scales.dtype, scales.shape, sources[0][1], inputs, _encode, (rule, block[-2], None)),
        )

    @property
    def can_encode(self) -> bool:
        """Tell whether a row of blocks is small enough to hold, and each block has a scale of its own to grow."""
        *leading, rows, _ = self.block
        is_known = isinstance(self.element, Integers) or self.element in groups.ENCODABLE
        return is_known and rows <= 256 and set(leading) <= {1} and not self.offsets

    def _line_up(self, rows: int) -> tuple[Rule, Shape, list[Source]]:
        """Give the rule, the block of values, and the sources for blocks of so many rows."""
        columns, count = self.codes.shape[-1], self.scales.shape[-1]
        takes_rows = bool(self.group_indices) or rows > 1 or (count == 1 and rows == self.block[-2] == 1)
        size = self.block[-1] if count > 1 else 0
        block = (*along_rows(self.codes, rows)[1:], columns if takes_rows else size or 1)
        stretch = tuple(length // part for length, part in zip(self.block[:-1], block, strict=False))
        by_group = {"scales": self.scales, "zeros": self.zeros, "offsets": self.offsets}
        sources = {
            name: (_repeat(part, stretch, self.codes.shape), along_rows(part, count if takes_rows else 1))
            for name, part in by_group.items()
            if part
        }
        others = {"factor": self.factor, "group_indices": self.group_indices}
        sources |= {name: (part, part.shape) for name, part in others.items() if part}
        return Rule(self.element, size, tuple(sources), self.divides, self.last_factor), block, [*sources.values()]


def _repeat(scales: Tensor, times: Shape, like: Shape) -> Tensor:
    """Repeat along each axis but the last. An axis of length one serves every row as it is."""
    times = (*(n if size > 1 else 1 for n, size in zip(times, scales.shape, strict=False)), 1)
    if set(times) == {1}:
        return scales
    shape = tuple(full if n > 1 else size for n, size, full in zip(times, scales.shape, like, strict=True))
    return Blockwise(scales.dtype, shape, times, ((scales, (1,) * len(shape)),), _repeat_blocks, (times,))


def _repeat_blocks(times: Shape, scales: Array) -> Array:
    for axis, count in enumerate(times):
        scales = scales.repeat(count, axis)
    return scales


def _widen_scales(rule: Rule, scales: Array, factor: Array | None) -> Array:
    wide = groups.decode_exponents(scales) if scales.dtype in E8M0 else groups.widen(scales)
    if factor is None:
        return wide
    with np.errstate(all="ignore"):  # what is not finite is reported when it is rounded
        return np.asarray(wide / factor.astype(FLOAT32) if rule.divides else wide * factor.astype(FLOAT32))


def _sort_columns(rule: Rule, indices: Array | None) -> Array | None:
    """Find the order that puts each group's columns together, or None if they are."""
    if indices is None:
        return None
    indices = indices.reshape(-1)
    if np.array_equal(indices, plain := np.arange(indices.size) // (rule.size or indices.size)):
        return None
    if not np.array_equal(indices[order := np.argsort(indices, kind="stable")], plain):
        raise WeightsmithError("A quantised weight's g_idx does not fit its groups. Download or save the model again.")
    return order


def _decode(rule: Rule, codes: Array, *arrays: Array) -> Array:
    parts = dict(zip(rule.parts, arrays, strict=True))
    scales, order = (
        _widen_scales(rule, parts["scales"], parts.get("factor")),
        _sort_columns(rule, parts.get("group_indices")),
    )
    size, codes = rule.size or codes.shape[-1], codes.view(np.uint8)
    if isinstance(element := rule.element, SmallFloat):
        levels = element.levels
    else:
        levels = (groups.SIGNED if element.low < 0 else groups.UNSIGNED) - np.float32(element.zero)
    values = groups.decode_groups(
        codes if order is None else codes.take(order, -1), levels, size, scales, parts.get("zeros")
    )
    if (offsets := parts.get("offsets")) is not None:  # MLX rounds the product first
        values = groups.widen(groups.narrow(values, offsets.dtype))
        values += groups.widen(offsets).repeat(size, -1)[..., : values.shape[-1]]
    if rule.last_factor != 1:
        values *= np.float32(rule.last_factor)
    return values if order is None else values.take(np.argsort(order), -1)


def _encode(rule: Rule, rows: int, code_type: DType | None, values: Array, *arrays: Array) -> Array:
    """Give the codes, or with no type for them the scales."""
    parts, element = dict(zip(rule.parts, arrays, strict=True)), rule.element
    order, size = _sort_columns(rule, parts.get("group_indices")), rule.size or values.shape[-1]
    values = (values if order is None else values.take(order, -1)) / np.float32(rule.last_factor)
    (lows, highs), old, factor = groups.find_ranges(values, size), parts["scales"], parts.get("factor")
    if isinstance(element, SmallFloat):
        needed = np.maximum(-lows, highs) / np.float32(element.reach)
    else:
        zeros = parts.get("zeros", np.zeros(1)).astype(FLOAT32) + np.float32(element.zero)
        needed = np.maximum(highs / (element.high - zeros + 0.5), lows / (element.low - zeros - 0.5))
    needed = groups.find_row_maxima(needed, rows)
    unit = _widen_scales(rule, np.ones(1, FLOAT32), factor)
    scales = np.where(needed > np.abs(_widen_scales(rule, old, factor)), _round_scales(needed / unit, old.dtype), old)
    wide = _widen_scales(rule, scales := scales.astype(old.dtype), factor)
    if np.any((needed > MOST_CLIPPED * np.abs(wide)) & (needed > 1e-7)):
        raise WeightsmithError("Some weights have grown too far for the base's scales. Leave `quantize` out.")
    if code_type is None:
        return scales
    wide = wide.repeat(rows, -2)[..., : values.shape[-2], :]
    if isinstance(element, SmallFloat):
        codes = groups.encode_floats(values, size, wide, element)
    else:
        zeros = zeros.repeat(rows, -2)[..., : values.shape[-2], :] if zeros.ndim > 1 else zeros
        codes = groups.encode_integers(values, size, wide, zeros, (element.low, element.high))
    return (codes if order is None else codes.take(np.argsort(order), -1)).view(code_type)


def _round_scales(scales: Array, dtype: DType) -> Array:
    """Round to a scale's dtype: a power of two upwards, and any other to nearest or else its largest."""
    if dtype in E8M0:
        return (
            np.asarray((scales.astype(FLOAT32).view(np.uint32) + 0x7FFFFF) >> 23)
            .clip(0, 254)
            .astype(np.uint8)
            .view(dtype)
        )
    return np.asarray(np.minimum(scales, groups.describe_float(dtype).largest).astype(dtype))


def encode_fp8(values: Tensor, block: tuple[int, int], scale_type: DType) -> tuple[Tensor, Tensor]:
    """Give a matrix's E4M3 codes and scales. Each block's largest magnitude becomes the largest code."""
    grid = tuple(-(-size // length) for size, length in zip(values.shape, block, strict=True))
    sources = ((values, block),)
    return (
        Encoded(np.dtype(groups.E4M3.dtype), values.shape, block, sources, _encode_fp8, (block, scale_type, True)),
        Encoded(scale_type, grid, (1, 1), sources, _encode_fp8, (block, scale_type, False)),
    )


def _encode_fp8(block: tuple[int, int], scale_type: DType, gives_codes: bool, values: Array) -> Array:
    peaks = groups.find_row_maxima(groups.find_peaks(values, block[1]), block[0])
    scales = _round_scales(peaks / np.float32(groups.E4M3.largest), scale_type)
    scales[scales == 0] = 1
    if not gives_codes:
        return scales
    wide = scales.astype(FLOAT32).repeat(block[0], 0)[: len(values)]
    return groups.encode_floats(values, block[1], wide, groups.E4M3).view(groups.E4M3.dtype)
