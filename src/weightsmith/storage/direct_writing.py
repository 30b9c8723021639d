"""Writing with Linux's direct I/O, which goes around the page cache. On a fast disk that cache limits the speed."""

import errno
import os
import sys
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import numpy as np

from weightsmith.buffers import BufferPool, round_up
from weightsmith.storage.source import Bytes

BLOCK = 4 << 20  # bytes in one write
WRITES_IN_FLIGHT = 2


def _set_direct(descriptor: int, is_direct: bool) -> None:
    if sys.platform == "linux":
        import fcntl

        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)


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
        buffer[size : round_up(size)] = 0
        block = buffer[: round_up(size)].data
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
