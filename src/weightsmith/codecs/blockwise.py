"""Lazy nodes for encodings that work on whole blocks. Any box can be read: it is widened to blocks, and then cut."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from weightsmith.kernels.dtypes import FLOAT32, Array, DType
from weightsmith.tensors.boxes import Box, Shape, assemble, extent, shift_box, split_into_tiles
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import walk
from weightsmith.tensors.tensor import TILE, Arithmetic, Computed, Tensor

Source = tuple[Tensor, Shape]  # with the shape of its own blocks


@dataclass(frozen=True)
class Blockwise(Tensor):
    """Each block of this tensor is a function of the matching block of each source. Codes are only rearranged.

    All have the same number of axes. The last block along an axis may be short, and a source's axis of length one
    serves every block. `function` gets the `arguments`, then whole blocks of each source, and must pickle.
    """

    block: Shape
    sources: tuple[Source, ...]
    function: Callable[..., Array]
    arguments: tuple[Any, ...]

    computed = True

    @property
    def precision(self) -> DType:
        return self.dtype

    @cached_property
    def tile(self) -> int:
        """Whole rows of blocks, as many as make a tile of the first source or of this tensor, whichever is larger."""
        source, block = self.sources[0]
        own = math.prod(self.block[:-1]) * math.prod(self.shape[-1:])
        return max(1, source.tile // max(own, math.prod(block[:-1]) * math.prod(source.shape[-1:]), 1)) * max(own, 1)

    def locate_inputs(self, box: Box) -> Iterator[tuple[Tensor, Box]]:
        blocks = [(axis.start // size, -(-axis.stop // size)) for axis, size in zip(box, self.block, strict=True)]
        for source, block in self.sources:
            axes = zip(blocks, block, source.shape, strict=True)
            yield source, tuple(slice(a * size if n > 1 else 0, min(b * size, n)) for (a, b), size, n in axes)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        if math.prod(shape := extent(box)) <= 2 * self.tile:
            return self.fetch_tile(box, dtype, evaluator)
        # A transposed view asks for much at once, and a few codes can stand for many float32 values.
        parts = (shift_box(part, tuple(axis.start for axis in box)) for part in split_into_tiles(shape, self.tile))
        tiles = ((part, self.fetch_tile(part, dtype, evaluator)) for part in parts)
        return assemble(box, self.precision if dtype is None else dtype, tiles)

    def fetch_tile(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return evaluator.convert(self.compute(box, evaluator), dtype)

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        arrays = (self.fetch_source(source, part, evaluator) for source, part in self.locate_inputs(box))
        corner = tuple(-(axis.start // size * size) for axis, size in zip(box, self.block, strict=True))
        return self.function(*self.arguments, *arrays)[shift_box(box, corner)]

    def fetch_source(self, source: Tensor, box: Box, evaluator: Evaluator) -> Array:
        return source.fetch(box, source.dtype, evaluator)


@dataclass(frozen=True)
class Encoded(Blockwise):
    """Codes or scales. The first source gives the values, in float32, without rounding them to its dtype first."""

    def fetch_source(self, source: Tensor, box: Box, evaluator: Evaluator) -> Array:
        return source.fetch_as(box, FLOAT32 if source is self.sources[0][0] else source.dtype, evaluator)


@dataclass(frozen=True)
class Decoded(Blockwise, Computed):
    """Float32 values, made from codes and scales as they are stored."""

    scheme: str  # its name

    precision = FLOAT32
    tile = transposed_tile = TILE  # codes are so small that sweeping them often costs little

    def fetch_tile(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return Computed.fetch(self, box, dtype, evaluator)


def along_rows(tensor: Tensor, length: int) -> Shape:
    """Give the shape of a block that is a run within a row."""
    return (*[1] * (len(tensor.shape) - 1), max(length, 1))


def find_scheme(tensor: Tensor) -> str | None:
    """Name the scheme that a tensor's values come from, if they have only been moved since."""
    schemes = set()
    for node in walk(tensor, lambda node: () if isinstance(node, Arithmetic) else node.operands):
        if isinstance(node, Arithmetic) or not node.operands:
            schemes.add(node.scheme if isinstance(node, Decoded) else None)
    return schemes.pop() if len(schemes) == 1 else None
