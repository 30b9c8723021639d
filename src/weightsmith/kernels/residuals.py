"""The reversible transform of exact deltas: from two runs of bit patterns to bytes that compress well.

It is part of a file format (docs/delta-format.md), so its results must never change.
Elements are unsigned words of any width. Numba widens their arithmetic, so each step narrows it again.
"""

from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.jit import kernel

GROUPS = 256


def to_planes(target: Array, prediction: Array) -> tuple[Array, Array]:
    """Return the residuals' bytes as [plane, element], sorted by group, and where each group starts."""
    places, starts = _sort_by_group(prediction)
    residuals, ordered = np.empty_like(target), np.empty_like(target)
    _subtract(residuals, target, prediction)
    _scatter(ordered, residuals, places)
    planes = np.empty((target.itemsize, target.size), np.uint8)
    _split(planes, ordered)
    return planes, starts


def from_planes(planes: Array, prediction: Array) -> Array:
    words, residuals = np.empty_like(prediction), np.empty_like(prediction)
    _join(words, planes)
    _gather(residuals, words, _sort_by_group(prediction)[0])
    _add(words, residuals, prediction)
    return words


def _sort_by_group(prediction: Array) -> tuple[Array, Array]:
    """Return each element's place in a stable sort by group, and where each group starts."""
    groups, places = np.empty(prediction.size, np.uint8), np.empty(prediction.size, np.uint32)
    _group(groups, prediction)
    return places, _count(places, groups)


@kernel
def _flip_negatives(bits: Any, word: Any) -> Any:
    """Swap sign-and-magnitude with two's complement, so that neighbouring floats get neighbouring numbers."""
    sign = word(bits >> word(np.iinfo(word).bits - 1))
    return word(bits ^ word(word(word(0) - sign) >> word(1)))


@kernel
def _subtract(residuals: Any, target: Any, prediction: Any) -> None:
    word = target.dtype.type
    for i in range(target.size):
        step = word(_flip_negatives(target[i], word) - _flip_negatives(prediction[i], word))
        sign = word(step >> word(np.iinfo(word).bits - 1))
        residuals[i] = word(step << word(1)) ^ word(word(0) - sign)


@kernel
def _add(target: Any, residuals: Any, prediction: Any) -> None:
    word = target.dtype.type
    for i in range(target.size):
        step = word(word(residuals[i] >> word(1)) ^ word(word(0) - word(residuals[i] & word(1))))
        target[i] = _flip_negatives(word(_flip_negatives(prediction[i], word) + step), word)


@kernel
def _group(groups: Any, prediction: Any) -> None:
    """Group by the eight bits after the sign, since the exponent tells how many steps an update of one size takes."""
    word = prediction.dtype.type
    for i in range(prediction.size):
        groups[i] = word(prediction[i] << word(1)) >> word(np.iinfo(word).bits - 8)


@kernel
def _count(places: Any, groups: Any) -> Any:
    counts = np.zeros(GROUPS, np.uint32)
    for i in range(groups.size):
        group = groups[i]
        rank = counts[group]
        counts[group] = rank + 1
        places[i] = rank
    starts = (np.cumsum(counts) - counts).astype(np.uint32)
    for i in range(groups.size):
        places[i] += starts[groups[i]]
    return starts


@kernel
def _scatter(ordered: Any, residuals: Any, places: Any) -> None:
    for i in range(places.size):
        ordered[places[i]] = residuals[i]


@kernel
def _gather(residuals: Any, ordered: Any, places: Any) -> None:
    for i in range(places.size):
        residuals[i] = ordered[places[i]]


@kernel
def _split(planes: Any, words: Any) -> None:
    word = words.dtype.type
    for i in range(words.size):
        for byte in range(np.iinfo(word).bits // 8):
            planes[byte, i] = words[i] >> word(8 * byte)


@kernel
def _join(words: Any, planes: Any) -> None:
    word = words.dtype.type
    for i in range(words.size):
        bits = word(0)
        for byte in range(np.iinfo(word).bits // 8):
            bits = word(bits | word(word(planes[byte, i]) << word(8 * byte)))
        words[i] = bits
