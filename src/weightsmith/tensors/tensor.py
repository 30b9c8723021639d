"""What every lazy tensor can do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.backend import backend
from weightsmith.kernels.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType
from weightsmith.tensors.boxes import Box, Shape, clip_box, extent, tiles

TILE = 1 << 20  # elements: few enough to stay in cache, and enough to hide Python's overhead


class NotFiniteError(WeightsmithError):
    def __init__(self, dtype: object) -> None:
        super().__init__(dtype)

    def __str__(self) -> str:
        return f"the result holds NaN, or a value too large for {self.args[0]}"


@dataclass(frozen=True, eq=False)
class Node:
    """A vertex of the lazy graph. Its edges are the nodes among its fields, also inside tuples."""

    @cached_property
    def inputs(self) -> tuple["Node", ...]:
        return tuple(_find_nodes(tuple(getattr(self, field.name) for field in fields(self))))


def _find_nodes(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _find_nodes(item)


@dataclass(frozen=True)
class Tensor(Node, ABC):
    """`dtype` is how the values will be stored. Until then they keep their full `precision`."""

    dtype: DType
    shape: Shape

    def read(self, box: Box = (), dtype: Any = None) -> Array:
        """The values in a box (by default all), rounded once to `dtype` (by default the tensor's own)."""
        box, dtype = clip_box(box, self.shape), self.dtype if dtype is None else np.dtype(dtype)
        if 0 in extent(box):
            return np.empty(extent(box), dtype)
        values = self.fetch(box, dtype)
        assert (values.shape, values.dtype) == (extent(box), dtype), f"{type(self).__name__} broke its promise"
        return values

    def exact(self, box: Box) -> Array:
        """The values in a bounded, non-empty box in `precision`: what one node asks of another."""
        return self.fetch(box, None)

    @abstractmethod
    def fetch(self, box: Box, dtype: DType | None) -> Array:
        """`read`, or `exact` when the dtype is None. Callers must not write to the array."""

    @property
    def operands(self) -> list["Tensor"]:
        return [node for node in self.inputs if isinstance(node, Tensor)]

    @cached_property
    def precision(self) -> DType:
        """A dtype that holds the values without rounding them."""
        precisions = {operand.precision for operand in self.operands} or {self.dtype}
        return precisions.pop() if len(precisions) == 1 else choose_working_dtype(*precisions)

    @cached_property
    def computed(self) -> bool:
        """False when the bytes are only moved."""
        return any(operand.computed for operand in self.operands)

    @cached_property
    def tile(self) -> int:
        """How many elements to read at a time."""
        return max((operand.tile for operand in self.operands), default=TILE)

    def tiles(self) -> Iterator[Box]:
        return tiles(self.shape, self.tile)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS


@dataclass(frozen=True)
class Computed(Tensor):
    """Arithmetic in float32, or float64 where an operand is. Subclasses supply `compute`."""

    computed = True

    @abstractmethod
    def compute(self, box: Box) -> Array:
        """The values in `precision`."""

    def fetch(self, box: Box, dtype: DType | None) -> Array:
        values = self.compute(box)
        if dtype is None:
            return values
        rounded, _, not_finite = backend().convert(values, dtype)
        if not_finite:
            raise NotFiniteError(dtype)
        return rounded

    @cached_property
    def precision(self) -> DType:
        return choose_working_dtype(self.dtype, *(operand.precision for operand in self.operands))


def choose_working_dtype(*dtypes: DType) -> DType:
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32


def convert_values(values: Array, dtype: DType | None) -> Array:
    """Stored values in another dtype. NaN and Inf pass through, but none may be made."""
    if dtype is None or dtype == values.dtype:
        return values
    if dtype not in FLOATS or values.dtype not in FLOATS:
        return values.astype(dtype)
    rounded, before, after = backend().convert(values, dtype)
    if after > before:
        raise NotFiniteError(dtype)
    return rounded
