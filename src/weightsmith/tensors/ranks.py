"""Exact ranks by magnitude, found without sorting: one or two histograms of the float32 bits, and a short scan."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.tensors.boxes import Box, c_strides, find_offset, split_into_tiles
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.tensor import TILE, Tensor

SEGMENTS = 16  # histograms are kept for each, so the scan reads only one


class Cut(NamedTuple):
    """A threshold. Larger magnitudes lie above it, as do equal ones whose flat index is below `ties_end`."""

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

    def compute(self, evaluator: Evaluator) -> list[Cut]:
        from weightsmith.kernels.merge_methods import BINS, LOW_BITS, count_high_bits, count_low_bits

        counts = self.counts.evaluate(evaluator) if isinstance(self.counts, Statistic) else self.counts
        boxes = list(split_into_tiles(self.tensor.shape, TILE))
        length = -(-len(boxes) // SEGMENTS)

        def make_histograms(counters: list[Callable[[Array, Array], None]]) -> Array:
            """Count in one pass over the tensor. The axes are counter, segment and bin."""

            def count(box: Box, worker: Evaluator) -> Array:
                values, part = self._read_flat(box, worker), np.zeros((len(counters), BINS), np.uint32)
                for counter, histogram in zip(counters, part, strict=True):
                    counter(values, histogram)
                return part

            found = np.zeros((len(counters), -(-len(boxes) // length), BINS), np.uint32)
            for number, part in enumerate(evaluator.map(count, boxes if counters else ())):
                found[:, number // length] += part
            return found

        (high,) = make_histograms([count_high_bits])
        overall = high.sum(0, np.int64)
        bins = {count: _descend(overall, count) for count in counts if count}
        # Differences of 16-bit floats seldom have low bits, and then there is no second pass.
        mixed = sorted({number for number, _ in bins.values() if number % 2})
        low = dict(zip(mixed, make_histograms([partial(count_low_bits, number // 2) for number in mixed]), strict=True))
        cuts = {0: ABOVE_ALL}
        for count, (number, ties) in bins.items():
            key, by_segment = number // 2 << LOW_BITS, high[:, number]
            if number in low:
                low_bits, ties = _descend(low[number].sum(0, np.int64), ties)
                key, by_segment = key | low_bits, low[number][:, low_bits]
            segment, ties = _ascend(by_segment.astype(np.int64), ties)
            cuts[count] = Cut(key, self._find_end(key, ties, boxes[segment * length :][:length], evaluator))
        return [cuts[count] for count in counts]

    def _read_flat(self, box: Box, evaluator: Evaluator) -> Array:
        return np.ascontiguousarray(self.tensor.fetch_as(box, FLOAT32, evaluator)).reshape(-1)

    def _find_end(self, key: int, ties: int, boxes: list[Box], evaluator: Evaluator) -> int:
        """Find the flat index that follows the last of the first `ties` elements with this key."""

        def find(box: Box, worker: Evaluator) -> tuple[Box, Array]:
            return box, np.flatnonzero(self._read_flat(box, worker).view(np.uint32) & 0x7FFFFFFF == key)

        for box, found in evaluator.map(find, boxes):
            if ties <= found.size:
                return int(find_offset(box, c_strides(self.tensor.shape)) + found[ties - 1] + 1)
            ties -= found.size
        raise AssertionError("a tensor gave other values on a second reading")


def _ascend(histogram: Array, count: int) -> tuple[int, int]:
    """Find the bin that holds the `count`th element from the start, and how many of its elements that takes."""
    running = np.cumsum(histogram)
    found = int(np.searchsorted(running, count))
    return found, int(count - running[found] + histogram[found])


def _descend(histogram: Array, count: int) -> tuple[int, int]:
    found, taken = _ascend(histogram[::-1], count)
    return histogram.size - 1 - found, taken
