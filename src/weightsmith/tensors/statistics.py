"""Values that depend on a whole tensor, computed once and shared by all the tiles that need them."""

import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, fields
from typing import Any, Generic, TypeVar

import numpy as np

from weightsmith.kernels.dtypes import FLOAT64, Array, DType, as_bytes
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.prefetching import prefetch
from weightsmith.tensors.tensor import Computed, Node, Tensor, choose_working_dtype
from weightsmith.tensors.workers import map_in_order

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Statistic(Node, ABC, Generic[Value]):
    """The engine asks for `value` just before the first tensor that needs it, and releases it after the last."""

    @abstractmethod
    def compute(self) -> Value:
        """Use `map_in_order` over tiles to spread the work."""

    @property
    def value(self) -> Value:
        memo = vars(self)
        with memo.setdefault("_lock", threading.Lock()):
            if "_value" not in memo:
                memo["_value"] = self.compute()
            value: Value = memo["_value"]
        return value

    def release(self) -> None:
        vars(self).pop("_value", None)

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}


def list_statistics(node: Node) -> list[Statistic[Any]]:
    """Every statistic that a node needs, each after those that it needs itself."""
    memo = vars(node)  # remembered, since the experts of a layer can share one large graph
    if "_needs" not in memo:
        memo["_needs"] = tuple(dict.fromkeys(need for source in node.inputs for need in list_statistics(source)))
    return [*memo["_needs"], node] if isinstance(node, Statistic) else list(memo["_needs"])


@dataclass(frozen=True, eq=False)
class Loaded(Statistic[Array]):
    """A small tensor, whole and in working precision."""

    tensor: Tensor

    def compute(self) -> Array:
        return np.ascontiguousarray(self.tensor.read(dtype=choose_working_dtype(self.tensor.precision)))


@dataclass(frozen=True, eq=False)
class AxisMean(Statistic[Array]):
    """The float64 mean along one axis, which stays as an axis of length one."""

    tensor: Tensor
    axis: int

    def compute(self) -> Array:
        shape, axis = self.tensor.shape, self.axis
        total = np.zeros((*shape[:axis], 1, *shape[axis + 1 :]))
        for box, part in map_in_order(self._sum, self.tensor.tiles()):
            total[(*box[:axis], slice(None), *box[axis + 1 :])] += part
        return total / shape[axis]

    def _sum(self, box: Box) -> tuple[Box, Array]:
        return box, self.tensor.read(box, FLOAT64).sum(self.axis, keepdims=True)


@dataclass(frozen=True)
class Broadcast(Computed):
    """A statistic's array, repeated along its axes of length one."""

    statistic: Statistic[Array]

    def compute(self, box: Box) -> Array:
        return np.broadcast_to(self.statistic.value, self.shape)[box].astype(self.precision)


def repeat_mean(tensor: Tensor, axis: int, count: int) -> Tensor:
    """`count` copies of the tensor's mean row (or other slice along `axis`)."""
    shape = (*tensor.shape[:axis], count, *tensor.shape[axis + 1 :])
    return Broadcast(tensor.dtype, shape, AxisMean(tensor, axis))


def are_equal(first: Tensor, second: Tensor, dtype: DType | None = None) -> bool:
    """Whether both give the same bytes in `dtype` (by default the first's). Stops at the first difference."""
    if first.shape != second.shape:
        return False
    if first == second:
        return True
    dtype = first.dtype if dtype is None else dtype

    def same(box: Box) -> bool:
        return as_bytes(first.read(box, dtype)).tobytes() == as_bytes(second.read(box, dtype)).tobytes()

    boxes = first.tiles()
    try:
        if not same(next(boxes)):  # usually settled here, before anything is fetched ahead
            return False
        with prefetch([[first, second]]):
            return all(map(same, boxes))
    finally:
        for statistic in (*list_statistics(first), *list_statistics(second)):
            statistic.release()
