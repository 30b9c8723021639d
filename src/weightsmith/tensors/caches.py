"""Values that are needed again: within one tile, and from one pass over a tensor to the next."""

import math
import tempfile
import threading
from collections.abc import Callable, Container, Hashable
from contextlib import suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING

from weightsmith.buffers import allocate
from weightsmith.kernels.dtypes import Array, as_bytes
from weightsmith.tensors.boxes import Box, Grid, assemble, contains, extent, intersect

if TYPE_CHECKING:
    from weightsmith.tensors.tensor import Tensor

Compute = Callable[[Box], Array]

MOST_IN_A_TILE = 16 << 20  # bytes
MOST_CHUNKS = 8  # a box that touches more, such as a transposed tile, uses too little of each


class TileCache:
    """The latest values of the nodes that several others read. It lasts for one tile, on one thread."""

    def __init__(self, shared: Container[Hashable]) -> None:
        self.shared = shared
        self._values: dict[Hashable, tuple[Box, Array]] = {}  # the least recently used first

    def fetch(self, key: Hashable, box: Box, compute: Compute) -> Array:
        known = self._values.pop(key, None)
        if not (known and contains(known[0], box)):
            known = box, compute(box)
            while self._values and sum(a.nbytes for _, a in (known, *self._values.values())) > MOST_IN_A_TILE:
                del self._values[next(iter(self._values))]
        self._values[key] = known
        return known[1] if known[0] == box else known[1][intersect(known[0], box)]


class Allowance:
    """The bytes that all kept tensors together may still hold in memory."""

    def __init__(self, size: int) -> None:
        self.size, self._left, self._lock = size, size, threading.Lock()

    def take(self, size: int) -> bool:
        with self._lock:
            is_granted = size <= self._left
            self._left -= size * is_granted
        return is_granted

    def give_back(self, size: int) -> None:
        with self._lock:
            self._left += size


class KeptTensor:
    """A tensor's exact values, chunk by chunk as they are first read, for as long as the allowance lasts.

    The chunks beyond that are read again, or with `spills` go to a temporary file. A computed chunk is always computed
    whole, since a matrix product's last bits depend on its box, and the bytes must not depend on what was kept.
    """

    def __init__(self, tensor: "Tensor", allowance: Allowance, spills: bool, scratch: Path | None) -> None:
        self._grid, self._dtype, self._is_stored = Grid(tensor.shape, tensor.tile), tensor.precision, tensor.is_stored
        self._allowance, self._spills, self._scratch = allowance, spills, scratch
        self._first_readers: dict[int, object] = {}
        self._in_memory: dict[int, Array] = {}
        self._spilled: set[int] = set()
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()
        self._taken: list[int] = []

    def fetch(self, box: Box, compute: Compute) -> Array:
        indices = self._grid.find_chunks(box)
        if len(indices) > MOST_CHUNKS:
            return compute(box)
        return assemble(box, self._dtype, (self._fetch_chunk(index, box, compute) for index in indices))

    def _fetch_chunk(self, index: int, wanted: Box, compute: Compute) -> tuple[Box, Array]:
        box, reader = self._grid.locate(index), object()
        # Waiting for another thread could deadlock, since that one may have lent its core to this one.
        if self._first_readers.setdefault(index, reader) is reader:
            size = math.prod(extent(box)) * self._dtype.itemsize
            if self._allowance.take(size):
                self._taken.append(size)
                self._in_memory[index] = compute(box)
            elif self._spills:
                self._spill(index, values := compute(box))
                return box, values
        if index in self._in_memory:
            return box, self._in_memory[index]
        if index in self._spilled:
            return box, self._read_back(index, box)
        if not self._is_stored:
            return box, compute(box)
        part = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(box, wanted, strict=True))
        return part, compute(part)

    def _spill(self, index: int, values: Array) -> None:
        with suppress(OSError), self._file_lock:  # without room on the disk, the chunk is computed again
            self._file = self._file or tempfile.TemporaryFile(buffering=0, dir=self._scratch)  # noqa: SIM115
            self._file.seek(index * self._grid.elements * self._dtype.itemsize)
            if self._file.write(as_bytes(values)) == values.nbytes:
                self._spilled.add(index)

    def _read_back(self, index: int, box: Box) -> Array:
        values = allocate(extent(box), self._dtype)
        with self._file_lock:
            assert self._file
            self._file.seek(index * self._grid.elements * self._dtype.itemsize)
            if self._file.readinto(as_bytes(values)) != values.nbytes:  # type: ignore[attr-defined]
                raise OSError("a temporary file was cut short")
        return values

    def close(self) -> None:
        self._allowance.give_back(sum(self._taken))
        self._in_memory, self._taken = {}, []
        with self._file_lock:
            if self._file:
                self._file.close()
