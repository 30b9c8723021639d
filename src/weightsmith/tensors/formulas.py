"""Lazy calls of array functions: element by element, row by row, or summed over a whole tensor.

The functions must be defined at the top of a module, so that the nodes can be pickled.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import FLOAT64, Array, DType
from weightsmith.tensors.boxes import Box, Shape, c_strides, extent, tiles, whole
from weightsmith.tensors.statistics import Broadcast, Statistic
from weightsmith.tensors.tensor import TILE, Computed, Node, Tensor, choose_working_dtype, convert_values
from weightsmith.tensors.workers import map_in_order


class Place(NamedTuple):
    """Where a block lies in its tensor, seen as rows along the last axis."""

    rows: Array  # the number of each of the block's rows
    first: int  # column
    width: int  # of a whole row

    @property
    def starts(self) -> Array:
        """The flat index of each row's first element."""
        return np.asarray(self.rows * self.width + self.first)


@dataclass(frozen=True)
class Call(Node):
    """Among the arguments a tensor stands for a block of it, a tuple of tensors for a list of blocks,
    a statistic for its value, and the class `Place` for the block's place.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    whole_rows: bool = False  # blocks always span the last axis

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [node for node in self.inputs if isinstance(node, Tensor)]

    @cached_property
    def precision(self) -> DType:
        return choose_working_dtype(*(dtype for tensor in self.tensors for dtype in (tensor.dtype, tensor.precision)))

    @property
    def shape(self) -> Shape:
        return self.tensors[0].shape

    def blocks(self, shape: Shape) -> Iterator[Box]:
        return tiles(shape, max(choose_block_size(len(self.tensors)), shape[-1] * self.whole_rows))

    def __call__(self, box: Box) -> Any:
        with np.errstate(all="ignore"):  # what is not finite is reported when it is rounded, with the tensor's name
            return self.function(*(self._given(argument, box) for argument in self.arguments))

    def _given(self, argument: Any, box: Box) -> Any:
        if isinstance(argument, Tensor):
            return np.ascontiguousarray(convert_values(argument.exact(box), self.precision))
        if isinstance(argument, tuple) and isinstance(argument[0], Tensor):
            return [self._given(tensor, box) for tensor in argument]
        if argument is Place:
            rows = np.zeros(1, np.int64)
            for axis, stride in zip(box, c_strides(self.shape[:-1]), strict=False):
                rows = np.add.outer(rows, np.arange(axis.start, axis.stop) * stride).reshape(-1)
            return Place(rows, box[-1].start, self.shape[-1])
        return argument.value if isinstance(argument, Statistic) else argument


def choose_block_size(operands: int) -> int:
    """Smaller for more operands, so that memory does not grow with the number of models."""
    return 2 * TILE // max(2, operands)


@dataclass(frozen=True)
class Formula(Computed):
    call: Call

    @property
    def operands(self) -> list[Tensor]:
        return self.call.tensors

    @property
    def precision(self) -> DType:
        return self.call.precision

    def compute(self, box: Box) -> Array:
        span, columns = box, slice(None)
        if self.call.whole_rows:
            span, columns = (*box[:-1], slice(0, self.shape[-1])), box[-1]
        parts = []
        for block in self.call.blocks(extent(span)):
            moved = (slice(a.start + by.start, a.stop + by.start) for a, by in zip(block, span, strict=True))
            parts.append(np.ascontiguousarray(self.call(tuple(moved))[..., columns], self.precision).reshape(-1))
        return (parts[0] if len(parts) == 1 else np.concatenate(parts)).reshape(extent(box))


@dataclass(frozen=True, eq=False)
class BlockSum(Statistic[Array]):
    """The float64 sum of what the call gives for each block."""

    call: Call

    def compute(self) -> Array:
        parts = map_in_order(self.call, self.call.blocks(self.call.shape))
        return np.asarray(sum(np.asarray(part, FLOAT64) for part in parts))


@dataclass(frozen=True, eq=False)
class RowValues(Statistic[Array]):
    """The one number that the call gives for each row."""

    call: Call

    def compute(self) -> Array:
        parts = map_in_order(self.call, self.call.blocks(self.call.shape))
        return np.concatenate([part.reshape(-1) for part in parts]).reshape(*self.call.shape[:-1], 1)


@dataclass(frozen=True, eq=False)
class Derived(Statistic[Any]):
    """A function of other statistics."""

    call: Call

    def compute(self) -> Any:
        return self.call(whole(()))


def map_blocks(function: Callable[..., Array], *arguments: Any, whole_rows: bool = False) -> Tensor:
    call = Call(function, arguments, whole_rows)
    return Formula(call.tensors[0].dtype, call.shape, call)


def sum_blocks(function: Callable[..., Any], *arguments: Any, whole_rows: bool = False) -> BlockSum:
    return BlockSum(Call(function, arguments, whole_rows))


def map_rows(function: Callable[..., Array], *arguments: Any) -> Tensor:
    """Each row's number, repeated along the row."""
    call = Call(function, arguments, whole_rows=True)
    return Broadcast(call.precision, call.shape, RowValues(call))


def derive(function: Callable[..., Any], *arguments: Any) -> Derived:
    return Derived(Call(function, arguments))
