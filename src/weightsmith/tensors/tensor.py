"""What every lazy tensor can do."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import FLOAT32, FLOAT64, FLOATS, Array, DType
from weightsmith.tensors.boxes import Box, Shape, clip_box, extent, split_into_tiles, whole
from weightsmith.tensors.evaluator import SERIAL, Evaluator, NotFiniteError
from weightsmith.tensors.graph import Node

TILE = 1 << 20  # elements: few enough to stay in cache, and enough to hide Python's overhead
STRIDED_TILE = 4 * TILE  # each tile of a transposed tensor sweeps all of it, so take few and large ones


@dataclass(frozen=True)
class Tensor(Node, ABC):
    """`dtype` is how the values will be stored. Until then they keep their full `precision`."""

    dtype: DType
    shape: Shape

    is_tensor = True

    def read(self, box: Box = (), dtype: Any = None, evaluator: Evaluator = SERIAL) -> Array:
        """Return the values in a box (by default all), rounded once to `dtype` (by default the tensor's own)."""
        box, dtype = clip_box(box, self.shape), self.dtype if dtype is None else np.dtype(dtype)
        if 0 in extent(box):
            return np.empty(extent(box), dtype)
        values = self.fetch(box, dtype, evaluator.for_reading(self))
        assert (values.shape, values.dtype) == (extent(box), dtype), f"{type(self).__name__} broke its promise"
        return values

    def fetch_exact(self, box: Box, evaluator: Evaluator) -> Array:
        """Return unrounded values, in `precision`, which is how one node reads another."""
        return evaluator.uncounted.fetch(self, box, None)

    def fetch_as(self, box: Box, dtype: DType, evaluator: Evaluator) -> Array:
        """Return `fetch_exact` in a working dtype. Unlike `fetch`, this lets computed NaN through."""
        return evaluator.convert(self.fetch_exact(box, evaluator), dtype)

    @abstractmethod
    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        """Return a bounded, non-empty box in `dtype`, or in `precision` for None. Callers must not write to it."""

    def _repr_pretty_(self, printer: Any, _: bool) -> None:
        """Show itself in a notebook, where the whole graph would fill pages."""
        printer.text(f"<lazy tensor {self.dtype} {list(self.shape)}; read() gives its values>")

    @property
    def bounds(self) -> Box:
        return whole(self.shape)

    @cached_property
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

    @property
    def transposed_tile(self) -> int:
        return max(self.tile, STRIDED_TILE)

    def tiles(self) -> Iterator[Box]:
        return split_into_tiles(self.shape, self.tile)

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
class Arithmetic(Tensor):
    """Values that are computed in float32, or in float64 where an operand is."""

    computed = True

    @cached_property
    def precision(self) -> DType:
        return choose_working_dtype(self.dtype, *(operand.precision for operand in self.operands))


@dataclass(frozen=True)
class Computed(Arithmetic):
    """Arithmetic that leaves the rounding to this class."""

    @abstractmethod
    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        """Return the values in `precision`."""

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        values = self.compute(box, evaluator.uncounted)
        if dtype is None:
            return values
        rounded, _, not_finite = evaluator.kernels.convert(values, dtype)
        if not_finite:
            raise NotFiniteError(dtype)
        return rounded


def choose_working_dtype(*dtypes: DType) -> DType:
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32
