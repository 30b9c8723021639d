"""Exact ranks by magnitude, found without sorting: one or two histograms of the float32 bits, and a short scan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.tensors.boxes import Box, c_strides, tiles
from weightsmith.tensors.statistics import Statistic
from weightsmith.tensors.tensor import TILE, Tensor, convert_values
from weightsmith.tensors.workers import map_in_order

SEGMENTS = 16  # histograms are kept for each, so the scan reads only one


class Cut(NamedTuple):
    """Above it lie the larger magnitudes, and the equal ones whose flat index is below `ties_end`."""

    key: int  # the magnitude's bits
    ties_end: int

    @property
    def magnitude(self) -> float:
        return float(np.uint32(self.key).view(FLOAT32))


ABOVE_ALL = Cut(0xFFFFFFFF, 0)


@dataclass(frozen=True, eq=False)
class Cuts(Statistic[list[Cut]]):
    """For each count, the cut that has exactly so many elements above it."""

    tensor: Tensor
    counts: tuple[int, ...] | Statistic[tuple[int, ...]]

    def compute(self) -> list[Cut]:
        from weightsmith.kernels.merge_methods import BINS, LOW_BITS, count_high_bits, count_low_bits

        counts = self.counts.value if isinstance(self.counts, Statistic) else self.counts
        boxes = list(tiles(self.tensor.shape, TILE))
        length = -(-len(boxes) // SEGMENTS)

        def histograms(counters: list[Callable[[Array, Array], None]]) -> Array:
            """One pass over the tensor. The axes are counter, segment and bin."""

            def count(box: Box) -> Array:
                values, own = self._values(box), np.zeros((len(counters), BINS), np.uint32)
                for counter, histogram in zip(counters, own, strict=True):
                    counter(values, histogram)
                return own

            found = np.zeros((len(counters), -(-len(boxes) // length), BINS), np.uint32)
            for number, own in enumerate(map_in_order(count, boxes if counters else ())):
                found[:, number // length] += own
            return found

        (high,) = histograms([count_high_bits])
        overall = high.sum(0, np.int64)
        bins = {count: _descend(overall, count) for count in counts if count}
        # Differences of 16-bit floats seldom have low bits, and then there is no second pass.
        mixed = sorted({number for number, _ in bins.values() if number % 2})
        low = dict(zip(mixed, histograms([partial(count_low_bits, number // 2) for number in mixed]), strict=True))
        cuts = {0: ABOVE_ALL}
        for count, (number, ties) in bins.items():
            key, by_segment = number // 2 << LOW_BITS, high[:, number]
            if number in low:
                low_bits, ties = _descend(low[number].sum(0, np.int64), ties)
                key, by_segment = key | low_bits, low[number][:, low_bits]
            segment, ties = _ascend(by_segment.astype(np.int64), ties)
            cuts[count] = Cut(key, self._index_after(key, ties, boxes[segment * length : (segment + 1) * length]))
        return [cuts[count] for count in counts]

    def _values(self, box: Box) -> Array:
        return np.ascontiguousarray(convert_values(self.tensor.exact(box), FLOAT32)).reshape(-1)

    def _index_after(self, key: int, ties: int, boxes: list[Box]) -> int:
        """The flat index that follows the last of the first `ties` elements with this key."""

        def find(box: Box) -> tuple[Box, Array]:
            return box, np.flatnonzero(self._values(box).view(np.uint32) & 0x7FFFFFFF == key)

        for box, found in map_in_order(find, boxes):
            if ties <= found.size:
                start = sum(axis.start * step for axis, step in zip(box, c_strides(self.tensor.shape), strict=True))
                return int(start + found[ties - 1] + 1)
            ties -= found.size
        raise AssertionError("a tensor gave other values on a second reading")


def _ascend(histogram: Array, count: int) -> tuple[int, int]:
    """The bin that holds the `count`th element from the start, and how many of its elements that takes."""
    running = np.cumsum(histogram)
    found = int(np.searchsorted(running, count))
    return found, int(count - running[found] + histogram[found])


def _descend(histogram: Array, count: int) -> tuple[int, int]:
    found, taken = _ascend(histogram[::-1], count)
    return histogram.size - 1 - found, taken
