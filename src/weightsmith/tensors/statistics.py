"""The simplest statistics, and the test of whether two tensors are equal."""

from dataclasses import dataclass

import numpy as np

from weightsmith.kernels.dtypes import FLOAT64, Array, DType, have_same_bits
from weightsmith.tensors.boxes import Box, Grid, along, extent
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.graph import Reduction, Statistic
from weightsmith.tensors.tensor import Computed, Tensor, choose_working_dtype


@dataclass(frozen=True, eq=False)
class Loaded(Statistic[Array]):
    """A small tensor, whole and in working precision."""

    tensor: Tensor

    def compute(self, evaluator: Evaluator) -> Array:
        return np.ascontiguousarray(self.tensor.read((), choose_working_dtype(self.tensor.precision), evaluator))


@dataclass(frozen=True, eq=False)
class AxisMean(Reduction[Array]):
    """The float64 mean along one axis, which stays as an axis of length one."""

    tensor: Tensor
    axis: int

    @property
    def grid(self) -> Grid:
        return Grid(self.tensor.shape, self.tensor.tile)

    def start(self) -> Array:
        return np.zeros(extent(along(self.tensor.bounds, self.axis, 0, 1)))

    def measure(self, box: Box, evaluator: Evaluator) -> Array:
        return np.asarray(self.tensor.read(box, FLOAT64, evaluator).sum(self.axis, keepdims=True))

    def add(self, total: Array, box: Box, part: Array) -> None:
        total[along(box, self.axis, 0, 1)] += part

    def finish(self, total: Array, evaluator: Evaluator) -> Array:
        return total / self.tensor.shape[self.axis]


@dataclass(frozen=True)
class Broadcast(Computed):
    """A statistic's array, repeated along its axes of length one."""

    statistic: Statistic[Array]

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        return np.broadcast_to(self.statistic.evaluate(evaluator), self.shape)[box].astype(self.precision)


def repeat_mean(tensor: Tensor, axis: int, count: int) -> Tensor:
    """Repeat the tensor's mean row (or other slice along `axis`) `count` times."""
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    return Broadcast(tensor.dtype, shape, AxisMean(tensor, axis))


def are_equal(first: Tensor, second: Tensor, dtype: DType | None = None, evaluator: Evaluator = SERIAL) -> bool:
    """Tell whether both give the same bytes in `dtype` (by default the first's), stopping at the first difference."""
    if first.shape != second.shape:
        return False
    if first == second:
        return True
    dtype = first.dtype if dtype is None else dtype

    def compare(_: str, box: Box, worker: Evaluator) -> bool:
        return have_same_bits(first.read(box, dtype, worker), second.read(box, dtype, worker))

    return all(same for _, _, same in evaluator.map_tiles(compare, {"": (first, second)}, on_demand=True))
