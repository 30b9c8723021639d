"""Exact ranks by magnitude, found without sorting: one or two histograms of the float32 bits, and a short scan."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import FLOAT32, Array, DType
from weightsmith.tensors.boxes import Box, Grid, c_strides, find_offset, split_into_tiles
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Reduction, Statistic
from weightsmith.tensors.tensor import TILE, Tensor, choose_working_dtype

SEGMENTS = 8  # histograms are kept for each, so the scan reads only one


class Cut(NamedTuple):
    """A threshold. Larger magnitudes lie above it, as do equal ones whose flat index is below `ties_end`."""

    key: int  # the magnitude's bits
    ties_end: int

    @property
    def magnitude(self) -> float:
        return float(np.uint32(self.key).view(FLOAT32))


ABOVE_ALL = Cut(0xFFFFFFFF, 0)


@dataclass(frozen=True, eq=False)
class Cuts(Reduction[list[Cut]]):
    """For each count, the cut that has exactly so many elements above it."""

    tensor: Tensor
    counts: tuple[int, ...] | Statistic[tuple[int, ...]]
    base: Tensor | None = None  # to subtract from the tensor

    @cached_property
    def grid(self) -> Grid:
        return Grid(self.tensor.shape, TILE)

    @property
    def _segment_length(self) -> int:
        return max(1, -(-len(self.grid) // SEGMENTS))

    def start(self) -> Array:
        """Return histograms by segment and bin."""
        from weightsmith.kernels.merge_methods import BINS

        return np.zeros((max(1, -(-len(self.grid) // self._segment_length)), BINS), np.uint32)

    def measure(self, box: Box, evaluator: Evaluator) -> Array:
        from weightsmith.kernels.merge_methods import BINS, count_high_bits

        (part := allocate((BINS,), np.uint32)).fill(0)
        count_high_bits(*self._read_flat(box, evaluator), part)
        return part

    def add(self, total: Array, box: Box, part: Array) -> None:
        total[self.grid.find_chunks(box)[0] // self._segment_length if self.tensor.size else 0] += part

    def _count_low_bits(self, numbers: list[int], boxes: list[Box], evaluator: Evaluator) -> dict[int, Array]:
        """Count the keys within each of these bins, in one more pass."""
        from weightsmith.kernels.merge_methods import BINS, count_low_bits

        def count(box: Box, worker: Evaluator) -> tuple[Box, Array]:
            values, parts = self._read_flat(box, worker), np.zeros((len(numbers), BINS), np.uint32)
            for number, part in zip(numbers, parts, strict=True):
                count_low_bits(*values, number // 2, part)
            return box, parts

        totals = {number: self.start() for number in numbers}
        for box, parts in evaluator.map(count, boxes if numbers else ()):
            for total, part in zip(totals.values(), parts, strict=True):
                self.add(total, box, part)
        return totals

    def finish(self, total: Array, evaluator: Evaluator) -> list[Cut]:
        from weightsmith.kernels.merge_methods import LOW_BITS

        counts = self.counts.evaluate(evaluator) if isinstance(self.counts, Statistic) else self.counts
        boxes, length = list(split_into_tiles(self.tensor.shape, TILE)), self._segment_length
        overall = total.sum(0, np.int64)
        bins = {count: _descend(overall, count) for count in counts if count}
        # Differences of 16-bit floats seldom have low bits, and then there is no second pass.
        low = self._count_low_bits(sorted({number for number, _ in bins.values() if number % 2}), boxes, evaluator)
        cuts = {0: ABOVE_ALL}
        for count, (number, ties) in bins.items():
            key, by_segment = number // 2 << LOW_BITS, total[:, number]
            if number in low:
                low_bits, ties = _descend(low[number].sum(0, np.int64), ties)
                key, by_segment = key | low_bits, low[number][:, low_bits]
            segment, ties = _ascend(by_segment.astype(np.int64), ties)
            cuts[count] = Cut(key, self._find_end(key, ties, boxes[segment * length :][:length], evaluator))
        return [cuts[count] for count in counts]

    def _read_flat(self, box: Box, evaluator: Evaluator) -> tuple[Array, Array | None, DType]:
        """Return the values, the base and the working dtype, as the kernels take them."""
        from weightsmith.kernels.floats import flatten

        evaluator = evaluator.for_reading(self)
        values = self.tensor.fetch_exact(box, evaluator)
        if not self.base:
            return flatten(values), None, FLOAT32
        base = self.base.fetch_exact(box, evaluator)
        return flatten(values), flatten(base), choose_working_dtype(values.dtype, base.dtype)

    def _find_end(self, key: int, ties: int, boxes: list[Box], evaluator: Evaluator) -> int:
        """Find the flat index that follows the last of the first `ties` elements with this key."""
        from weightsmith.kernels.merge_methods import count_key

        def count(box: Box, worker: Evaluator) -> tuple[int, int]:
            return count_key(*self._read_flat(box, worker), key, ties)

        for box in boxes:  # one at a time, since each depends on what is left, and the first is often the only one
            ((found, end),) = evaluator.map(count, [box])
            if not (ties := ties - found):
                return find_offset(box, c_strides(self.tensor.shape)) + end
        raise AssertionError("a tensor gave other values on a second reading")


def _ascend(histogram: Array, count: int) -> tuple[int, int]:
    """Find the bin that holds the `count`th element from the start, and how many of its elements that takes."""
    running = np.cumsum(histogram)
    found = int(np.searchsorted(running, count))
    return found, int(count - running[found] + histogram[found])


def _descend(histogram: Array, count: int) -> tuple[int, int]:
    found, taken = _ascend(histogram[::-1], count)
    return histogram.size - 1 - found, taken
