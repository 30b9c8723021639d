"""Memory for tiles. Fresh pages cost more than the arithmetic on them, so worker threads use the same ones again."""

import math
import mmap
import sys
import threading
import weakref
from collections import defaultdict
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 4096  # bytes: what direct I/O asks of addresses, offsets and sizes
SMALLEST = 1 << 17  # the allocator reuses smaller blocks well enough
LARGEST = 1 << 24

_SLACK = 2 * ALIGNMENT  # lets a tile that is widened to aligned offsets share the buffers of its own size
_HUGE_PAGE = 1 << 21
_thread = threading.local()


class _Loan(weakref.ref[NDArray[np.uint8]]):
    """Watches an array, and holds its memory for the next one."""

    memory: memoryview


class BufferPool:
    """Lends aligned arrays. Each comes back by itself once it and all its views are gone."""

    def __init__(self) -> None:
        self._loans: dict[int, _Loan] = {}  # a weak reference calls back only while it is alive itself
        self._returned = defaultdict[int, list[_Loan]](list)

    def lend(self, size: int) -> NDArray[np.uint8]:
        capacity = 1 << (max(size - _SLACK, SMALLEST) - 1).bit_length()
        returned = self._returned[capacity]
        try:
            memory = self._loans.pop(id(returned.pop())).memory
        except IndexError:
            memory = _map_memory(capacity)
        array = np.frombuffer(memory, np.uint8, size)
        loan = _Loan(array, returned.append)  # Python code in this place could swallow a Ctrl-C
        loan.memory, self._loans[id(loan)] = memory, loan
        return array

    @property
    def peak(self) -> int:
        """The bytes of all the buffers that were needed so far."""
        return sum(loan.memory.nbytes for loan in list(self._loans.values()))

    def serve_this_thread(self) -> None:
        _thread.pool = self

    def close(self) -> None:
        self._loans.clear()
        self._returned.clear()


def _map_memory(capacity: int) -> memoryview:
    if sys.platform != "linux":
        return memoryview(mmap.mmap(-1, capacity + _SLACK))
    mapped = mmap.mmap(-1, capacity + _SLACK + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    mapped.madvise(mmap.MADV_DONTFORK)  # as open(2) demands of private memory for direct I/O
    start = -np.frombuffer(mapped, np.uint8).ctypes.data % _HUGE_PAGE
    with suppress(OSError, AttributeError):  # a huge page makes a request to the disk one piece, not hundreds
        mapped.madvise(mmap.MADV_NOHUGEPAGE)
        mapped.madvise(mmap.MADV_HUGEPAGE, start, capacity // _HUGE_PAGE * _HUGE_PAGE)
    return memoryview(mapped)[start : start + capacity + _SLACK]


def round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def allocate(shape: tuple[int, ...], dtype: Any) -> NDArray[Any]:
    """Return an array as `np.empty` does, from the calling thread's pool where it has one."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if SMALLEST <= size <= LARGEST and (pool := getattr(_thread, "pool", None)):
        return np.ndarray(shape, dtype, pool.lend(size))
    return np.empty(shape, dtype)
