"""Codes of a few bits each, packed into words along the last axis."""

import math
from typing import NamedTuple

import numpy as np

from weightsmith.codecs.blockwise import Blockwise, along_rows
from weightsmith.kernels.dtypes import Array, DType
from weightsmith.tensors.tensor import Tensor

UINT8 = np.dtype(np.uint8)


class Packing(NamedTuple):
    """By default the words are one run of bits, lowest first, and a code may cross from one word into the next."""

    bits: int
    word: DType
    is_padded: bool = False  # each word holds only whole codes
    is_interleaved: bool = False  # AWQ's order: each word holds its even codes, and then its odd ones

    @property
    def period(self) -> tuple[int, int]:
        """The fewest codes that fill whole words, and the number of those words."""
        size = 8 * self.word.itemsize
        common = math.lcm(size, self.bits)
        return (size // self.bits, 1) if self.is_padded else (common // self.bits, common // size)

    def count_words(self, codes: int) -> int:
        return -(-codes * self.period[1] // self.period[0])

    def unpack(self, words: Tensor, count: int) -> Tensor:
        codes, length = self.period
        sources = ((words, along_rows(words, length)),)
        return Blockwise(UINT8, (*words.shape[:-1], count), along_rows(words, codes), sources, _unpack, (self,))

    def pack(self, codes: Tensor) -> Tensor:
        shape, (length, words) = (*codes.shape[:-1], self.count_words(codes.shape[-1])), self.period
        sources = ((codes, along_rows(codes, length)),)
        return Blockwise(self.word, shape, along_rows(codes, words), sources, _pack, (self,))


def _pad(array: Array, multiple: int) -> Array:
    spare = -array.shape[-1] % multiple
    return np.pad(array, [*[(0, 0)] * (array.ndim - 1), (0, spare)]) if spare else np.ascontiguousarray(array)


def _find_unit(packing: Packing) -> tuple[int, int]:
    """Give the bytes and the codes of a unit that fits in 64 bits."""
    return (packing.word.itemsize, packing.period[0]) if packing.is_padded else (packing.bits, 8)


def _unpack(packing: Packing, words: Array) -> Array:
    data, rows, bits = _pad(words, packing.period[1]).view(UINT8), words.shape[:-1], packing.bits
    if bits == 8:
        return data
    if bits == 4:
        pairs = data.astype(np.uint16)
        pairs |= pairs * np.uint16(16)
        pairs &= np.uint16(0x0F0F)
        codes = pairs.view(UINT8)
        return codes.reshape(-1, 8)[:, [0, 4, 1, 5, 2, 6, 3, 7]].reshape(*rows, -1) if packing.is_interleaved else codes
    size, count = _find_unit(packing)
    units = _pad(_pad(data, size).reshape(*rows, -1, size), 8).view(np.uint64)
    codes = np.concatenate([(units >> np.uint64(place * bits)).astype(UINT8) for place in range(count)], -1)
    return np.asarray(codes & np.uint8((1 << bits) - 1)).reshape(*rows, -1)


def _pack(packing: Packing, codes: Array) -> Array:
    codes, rows, (size, count) = _pad(codes, packing.period[0]), codes.shape[:-1], _find_unit(packing)
    length = codes.shape[-1] // packing.period[0] * packing.period[1] * packing.word.itemsize  # bytes
    parts = _pad(codes, count).reshape(*rows, -1, count)
    units = np.zeros(parts.shape[:-1], np.uint64)
    for place, index in enumerate((0, 2, 4, 6, 1, 3, 5, 7) if packing.is_interleaved else range(count)):
        units |= parts[..., index].astype(np.uint64) << np.uint64(place * packing.bits)
    data = units[..., None].view(UINT8)[..., :size].reshape(*rows, -1)
    return np.ascontiguousarray(data[..., :length]).view(packing.word)
