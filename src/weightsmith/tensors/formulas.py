"""Lazy calls of array functions: element by element, row by row, or summed over a whole tensor.

The functions must be defined at the top of a module, so that the nodes can be pickled.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import FLOAT64, Array, DType
from weightsmith.tensors.boxes import Box, Grid, Shape, c_strides, extent, shift_box, split_into_tiles
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Node, Reduction, Statistic
from weightsmith.tensors.statistics import Broadcast, Loaded
from weightsmith.tensors.tensor import TILE, Computed, Tensor, choose_working_dtype


class Place(NamedTuple):
    """Where a block lies in its tensor, seen as rows along the last axis."""

    rows: Array  # the number of each of the block's rows
    first: int  # column
    columns: int
    width: int  # of a whole row


@dataclass(frozen=True)
class Call(Node):
    """A function and its arguments, to be called on one block at a time.

    It receives each tensor's block, each statistic's value, and the block's place for the class `Place`.
    """

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    whole_rows: bool = False  # blocks always span the last axis
    as_stored: bool = False  # blocks are not widened if all have one precision, for kernels that do it as they read

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [node for node in self.inputs if isinstance(node, Tensor)]

    @cached_property
    def precision(self) -> DType:
        return choose_working_dtype(*(dtype for tensor in self.tensors for dtype in (tensor.dtype, tensor.precision)))

    @cached_property
    def _block_dtype(self) -> DType:
        precisions = {tensor.precision for tensor in self.tensors}
        is_narrow = self.as_stored and len(precisions) == 1 and self.precision != FLOAT64
        return precisions.pop() if is_narrow else self.precision

    @property
    def shape(self) -> Shape:
        return self.tensors[0].shape

    @cached_property
    def block_size(self) -> int:
        return max(
            choose_block_size(len(self.tensors), self._block_dtype.itemsize), self.shape[-1] if self.whole_rows else 0
        )

    def __call__(self, box: Box, evaluator: Evaluator) -> Any:
        with np.errstate(all="ignore"):  # what is not finite is reported when it is rounded, with the tensor's name
            return self.function(*(self._resolve(argument, box, evaluator) for argument in self.arguments))

    def _resolve(self, argument: Any, box: Box, evaluator: Evaluator) -> Any:
        if isinstance(argument, Tensor):
            return np.ascontiguousarray(argument.fetch_as(box, self._block_dtype, evaluator))
        if isinstance(argument, tuple) and isinstance(argument[0], Tensor):
            return [self._resolve(tensor, box, evaluator) for tensor in argument]
        if argument is Place:
            rows = np.zeros(1, np.int64)
            for axis, stride in zip(box, c_strides(self.shape[:-1]), strict=False):
                rows = np.add.outer(rows, np.arange(axis.start, axis.stop) * stride).reshape(-1)
            return Place(rows, box[-1].start, box[-1].stop - box[-1].start, self.shape[-1])
        return argument.evaluate(evaluator) if isinstance(argument, Statistic) else argument


def choose_block_size(operands: int, itemsize: int = 4) -> int:
    """Choose smaller blocks for more operands, so that memory does not grow with the number of models."""
    return min(TILE, 8 * TILE // (operands * min(itemsize, 4)))


@dataclass(frozen=True)
class Formula(Computed):
    call: Call

    @property
    def inputs(self) -> tuple[Node, ...]:
        return self.call.inputs

    @property
    def precision(self) -> DType:
        return self.call.precision

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        span, columns = box, slice(None)
        if self.call.whole_rows:
            span, columns = (*box[:-1], slice(0, self.shape[-1])), box[-1]
        corner = tuple(axis.start for axis in span)
        boxes = split_into_tiles(extent(span), self.call.block_size)
        blocks = (self.call(shift_box(block, corner), evaluator) for block in boxes)
        parts = [np.ascontiguousarray(block[..., columns], self.precision).reshape(-1) for block in blocks]
        if len(parts) == 1:
            return parts[0].reshape(extent(box))
        np.concatenate(parts, out=(out := allocate(extent(box), self.precision)).reshape(-1))
        return out


@dataclass(frozen=True)
class GeneratedRows(Computed):
    """A matrix that reads no other. `function(place, *statistics)` gives a few whole rows at a time."""

    function: Callable[..., Array]
    statistics: tuple[Statistic[Any], ...]

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        (rows, columns), width, out = box, self.shape[1], allocate(extent(box), self.precision)
        values, step = [statistic.evaluate(evaluator) for statistic in self.statistics], max(1, TILE // width)
        numbers = np.arange(rows.start, rows.stop)
        with np.errstate(all="ignore"):  # as in a `Call`
            for top in range(0, len(numbers), step):
                place = Place(numbers[top : top + step], 0, width, width)
                out[top : top + step] = self.function(place, *values)[:, columns]
        return out


@dataclass(frozen=True, eq=False)
class _BlockResults(Reduction[Array]):
    call: Call

    @property
    def grid(self) -> Grid:
        return Grid(self.call.shape, self.call.block_size)

    def start(self) -> list[Any]:
        return []

    def measure(self, box: Box, evaluator: Evaluator) -> Any:
        return self.call(box, evaluator)

    def add(self, total: list[Any], box: Box, part: Any) -> None:
        total.append(part)


class BlockSum(_BlockResults):
    """The float64 sum of what the call gives for each block."""

    def finish(self, total: list[Any], evaluator: Evaluator) -> Array:
        return np.asarray(sum(np.asarray(part, FLOAT64) for part in total))


class RowValues(_BlockResults):
    """The one number that the call gives for each row."""

    def finish(self, total: list[Any], evaluator: Evaluator) -> Array:
        return np.concatenate([part.reshape(-1) for part in total]).reshape(*self.call.shape[:-1], 1)


@dataclass(frozen=True, eq=False)
class Derived(Statistic[Any]):
    """A function of other statistics."""

    call: Call

    def compute(self, evaluator: Evaluator) -> Any:
        return self.call((), evaluator)


def map_blocks(function: Callable[..., Array], *arguments: Any, **options: bool) -> Tensor:
    call = Call(function, arguments, **options)
    return Formula(call.tensors[0].dtype, call.shape, call)


def sum_blocks(function: Callable[..., Any], *arguments: Any, **options: bool) -> BlockSum:
    return BlockSum(Call(function, arguments, **options))


def map_rows(function: Callable[..., Array], *arguments: Any) -> Tensor:
    """Compute one number for each row, and repeat it along the row."""
    call = Call(function, arguments, whole_rows=True)
    return Broadcast(call.precision, call.shape, RowValues(call))


def derive(function: Callable[..., Any], *arguments: Any) -> Derived:
    return Derived(Call(function, arguments))


def derive_from_whole(function: Callable[..., Any], *arguments: Any) -> Derived:
    """Call a function once, on the whole of each tensor among the arguments. They should be small."""
    return derive(function, *(Loaded(value) if isinstance(value, Tensor) else value for value in arguments))


def map_whole(function: Callable[..., Array], shape: Shape, *arguments: Any) -> Tensor:
    """Return the result of `derive_from_whole` as a tensor of this shape."""
    dtype = choose_working_dtype(*(value.precision for value in arguments if isinstance(value, Tensor)))
    return Broadcast(dtype, shape, derive_from_whole(function, *arguments))
