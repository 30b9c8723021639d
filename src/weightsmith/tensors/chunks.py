"""Tensors cut into chunks that are hashed one by one, so that checking them needs no pass of its own.

Tiles may be tuned at any time. The grid and the hash here are part of a file format (docs/delta-format.md).
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array, DType, as_bytes
from weightsmith.tensors.boxes import Box, Grid, extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor

CHUNK = 1 << 19  # elements, in the deltas that we write; each delta states its own
HASH_SIZE = 16


def hash_content(data: Array | bytes) -> bytes:
    return xxhash.xxh3_128_digest(data if isinstance(data, bytes) else as_bytes(data))


@dataclass(frozen=True)
class Chunked(Tensor):
    """Values that come a whole chunk at a time."""

    grid: Grid

    @abstractmethod
    def read_chunk(self, index: int, box: Box, evaluator: Evaluator) -> Array:
        """Return the chunk with this number and box, in the tensor's dtype."""

    @property
    def precision(self) -> DType:
        return self.dtype

    @property
    def tile(self) -> int:
        return self.grid.elements

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        indices = self.grid.find_chunks(box)
        if self.grid.locate(indices[0]) == box:
            return evaluator.convert(self.read_chunk(indices[0], box, evaluator), dtype)
        out = np.empty(extent(box), self.dtype)
        for index in indices:
            chunk = self.grid.locate(index)
            out[_intersect(box, chunk)] = self.read_chunk(index, chunk, evaluator)[_intersect(chunk, box)]
        return evaluator.convert(out, dtype)


def _intersect(box: Box, other: Box) -> Box:
    """Return what the boxes share, counted from the corner of the first."""
    pairs = zip(box, other, strict=True)
    return tuple(slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start) for a, b in pairs)


@dataclass(frozen=True)
class Checked(Chunked):
    """The inner tensor, or the `complaint` as soon as a chunk that is read has another hash."""

    inner: Tensor
    hashes: bytes = field(repr=False)
    complaint: str

    def read_chunk(self, index: int, box: Box, evaluator: Evaluator) -> Array:
        values = self.inner.fetch(box, self.dtype, evaluator)
        if hash_content(values) != self.hashes[index * HASH_SIZE : (index + 1) * HASH_SIZE]:
            raise WeightsmithError(self.complaint)
        return values


def hash_chunks(tensors: Mapping[str, Tensor], elements: int, evaluator: Evaluator) -> dict[str, bytes]:
    """Compute the hashes that `Checked` needs for each tensor."""

    def hash_chunk(name: str, box: Box, worker: Evaluator) -> bytes:
        return hash_content(tensors[name].read(box, evaluator=worker))

    hashes = {name: bytearray() for name in tensors}
    for name, _, digest in evaluator.map_tiles(hash_chunk, {n: [t] for n, t in tensors.items() if t.size}, elements):
        hashes[name] += digest
    return {name: bytes(digests) for name, digests in hashes.items()}
