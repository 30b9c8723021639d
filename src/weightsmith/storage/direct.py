"""Linux's direct I/O, which goes around the page cache. On a fast disk that cache is what limits the speed."""

import ctypes
import errno
import mmap
import os
import sys
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from weightsmith.buffers import ALIGNMENT, BufferPool
from weightsmith.storage.source import Bytes

if sys.platform == "linux":
    import fcntl

IS_AVAILABLE = sys.platform == "linux"
FAST = 600e6  # bytes per second; a slower disk is the limit itself, so the page cache costs nothing
FAST_TO_REREAD = 1500e6  # from here on, reading twice from the disk is quicker than filling the cache
TRIAL = 32  # so many reads are direct at first, and later one in so many, to learn the disk's speed
BLOCK = 4 << 20  # bytes in one write
WRITES_IN_FLIGHT = 3


@dataclass
class _Disk:
    speed: float = 0.0  # of its fastest direct read
    reads: int = 0
    is_supported: bool = True


_disks: dict[int, _Disk] = {}


@cache
def _load_libc() -> Any:
    libc, address, size = ctypes.CDLL(None), ctypes.c_void_p, ctypes.c_size_t
    libc.mmap.restype, libc.mmap.argtypes = address, [address, size, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.mincore.argtypes, libc.munmap.argtypes = [address, size, ctypes.c_char_p], [address, size]
    return libc


def is_cached(descriptor: int, offset: int, size: int) -> bool:
    """Tell whether most of a range is in the page cache. Linux says so of any file that the user may not write."""
    libc, slack = _load_libc(), offset % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(-(-(slack + size) // mmap.PAGESIZE))
    address = libc.mmap(None, slack + size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset - slack)
    if address == ctypes.c_void_p(-1).value:
        return False
    failed = libc.mincore(address, slack + size, pages)
    libc.munmap(address, slack + size)
    return not failed and 2 * pages.raw.count(0) < len(pages)


def is_worthwhile(device: int, least_speed: float) -> bool:
    """Tell whether the next read from a disk should be direct."""
    disk = _disks.setdefault(device, _Disk())
    disk.reads += 1
    return disk.is_supported and (disk.speed >= least_speed or disk.reads < TRIAL or not disk.reads % TRIAL)


def read(descriptor: int, device: int, offset: int, size: int, pool: BufferPool) -> Bytes | None:
    """Read a range directly. Return None if the file system refuses or gives too little."""
    disk, slack = _disks[device], offset % ALIGNMENT
    buffer, started = pool.lend(_round_up(slack + size)), time.perf_counter()
    try:
        _set_direct(descriptor, True)
        count = os.preadv(descriptor, [buffer.data], offset - slack)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
            raise
        count, disk.is_supported = 0, False
    if count < slack + size:
        return None
    disk.speed = max(disk.speed, size / (time.perf_counter() - started))
    if slack % 8:  # the elements would not be aligned
        np.copyto(aligned := pool.lend(size), buffer[slack : slack + size])
        return aligned
    return buffer[slack : slack + size]


def _set_direct(descriptor: int, is_direct: bool) -> None:
    if sys.platform == "linux":
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)


def _round_up(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def prepare_for_writing(descriptor: int, size: int) -> bool:
    """Switch a new file to direct I/O and reserve its blocks, without which writes could not overlap.

    Return False, with the file as it was, on a file system that cannot do both.
    """
    if sys.platform == "linux":
        with suppress(OSError):
            _set_direct(descriptor, True)  # first, so that libc's slow imitation of the next call fails
            os.posix_fallocate(descriptor, 0, size)
            return True
        _set_direct(descriptor, False)
        if os.fstat(descriptor).st_size:
            os.ftruncate(descriptor, 0)
    return False


class DirectWriter:
    """Takes bytes in order. Threads of its own gather them into aligned blocks, and write several at once."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor, self._buffers = descriptor, BufferPool()
        self._threads = ThreadPoolExecutor(WRITES_IN_FLIGHT, "weightsmith-write")
        self._in_flight: deque[Future[None]] = deque()
        self._pieces: list[Bytes] = []
        self._start = self._position = 0  # of the block that the pieces make up, and of its end

    def write(self, data: bytes | memoryview, /) -> int:
        """Queue the data, which must not change afterwards."""
        rest = np.frombuffer(data, np.uint8)
        size = rest.size
        while rest.size:
            piece, rest = rest[: (room := self._start + BLOCK - self._position)], rest[room:]
            self._pieces.append(piece)
            self._position += piece.size
            if piece.size == room:
                self.flush()
        return size

    def flush(self) -> None:
        """Send off what is queued. Only the file's last block may end at an offset that is not aligned."""
        if self._pieces:
            if len(self._in_flight) > WRITES_IN_FLIGHT:
                self._in_flight.popleft().result()
            self._in_flight.append(self._threads.submit(self._write_block, self._pieces, self._start))
            self._pieces, self._start = [], self._position

    def seek(self, position: int, /) -> int:
        self.flush()
        self._start = self._position = position
        return position

    def finish(self) -> None:
        self.flush()
        while self._in_flight:
            self._in_flight.popleft().result()
        os.ftruncate(self._descriptor, self._position)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._buffers.close()

    def _write_block(self, pieces: list[Bytes], offset: int) -> None:
        size, buffer = sum(piece.size for piece in pieces), self._buffers.lend(BLOCK)
        np.concatenate(pieces, out=buffer[:size])
        pieces.clear()  # frees the tiles while the disk works
        buffer[size : _round_up(size)] = 0
        block = buffer[: _round_up(size)].data
        try:
            self._write_all(block, offset)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            _set_direct(self._descriptor, False)  # this file system wants another alignment
            self._write_all(block, offset)

    def _write_all(self, block: memoryview, offset: int) -> None:
        while block:
            count = os.pwrite(self._descriptor, block, offset)
            block, offset = block[count:], offset + count
