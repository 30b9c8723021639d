"""Tensors cut into chunks that are hashed one by one, so that checking them needs no pass of its own.

Tiles may be tuned at any time. The grid and the hash here are part of a file format (docs/delta-format.md).
"""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

import xxhash

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array, DType, as_bytes
from weightsmith.tensors.boxes import Box, Grid, assemble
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
        chunks = ((index, self.grid.locate(index)) for index in self.grid.find_chunks(box))
        parts = ((chunk, self.read_chunk(index, chunk, evaluator)) for index, chunk in chunks)
        return evaluator.convert(assemble(box, self.dtype, parts), dtype)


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
