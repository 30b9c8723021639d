"""Reading tiles with Linux's direct I/O, where the bytes are not in the page cache and the disk is fast."""

import ctypes
import errno
import mmap
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from weightsmith.buffers import ALIGNMENT, BufferPool, round_up
from weightsmith.storage.local import LocalFile
from weightsmith.storage.source import Bytes

IS_AVAILABLE = sys.platform == "linux"
FAST = 600e6  # bytes per second; a slower disk is the limit itself, so the page cache costs nothing
FAST_TO_REREAD = 1500e6  # from here on, reading twice from the disk is quicker than filling the cache
TRIAL = 32  # so many reads are direct at first, and later one in so many, to learn the disk's speed
MOST_OPEN_FILES = 64
_SAMPLED_PAGES = 16


@dataclass
class _Disk:
    speed: float = 0.0  # of its fastest direct read
    reads: int = 0

    def is_worthwhile(self, least_speed: float) -> bool:
        self.reads += 1
        return self.speed >= least_speed or self.reads < TRIAL or not self.reads % TRIAL


@cache
def _load_mincore() -> Any:
    mincore = ctypes.PyDLL(None).mincore  # too quick to be worth giving up the GIL for
    mincore.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p]
    return mincore


class OpenFile:
    """A file's descriptors, which close once no thread uses them. `direct` is None if the file system refuses it."""

    def __init__(self, source: LocalFile) -> None:
        weakref.finalize(self, (cleanup := ExitStack()).close)
        self.plain = cleanup.enter_context(source.open()).fileno()
        self.device = os.fstat(self.plain).st_dev
        self.direct: int | None = None
        self._mapped: Bytes | None = None  # never touched, only asked about
        with suppress(OSError, ValueError):
            self._mapped = np.frombuffer(mmap.mmap(self.plain, source.size, access=mmap.ACCESS_READ), np.uint8)
            self._address = self._mapped.ctypes.data
        if sys.platform == "linux":
            with suppress(OSError):
                self.direct = os.open(source.path, os.O_RDONLY | os.O_DIRECT)
                cleanup.callback(os.close, self.direct)

    def is_cached(self, offset: int, size: int) -> bool:
        """Judge a range by its middle. Linux calls every page cached in a file that the user may not write."""
        first = (offset + size // 2) // mmap.PAGESIZE
        pages = ctypes.create_string_buffer(max(1, min(_SAMPLED_PAGES, size // 2 // mmap.PAGESIZE)))
        if self._mapped is None:
            return False
        failed = _load_mincore()(self._address + first * mmap.PAGESIZE, len(pages) * mmap.PAGESIZE, pages)
        return not failed and 0 not in pages.raw


class TileReader:
    """Reads for the threads of one run. Files stay open, since each system call hands the GIL to another thread."""

    def __init__(self, buffers: BufferPool) -> None:
        self._buffers, self._disks = buffers, dict[int, _Disk]()
        self._open = lru_cache(MOST_OPEN_FILES)(OpenFile)

    def read(
        self,
        source: LocalFile,
        offset: int,
        size: int,
        least_speed: float,
        wait: Callable[[], AbstractContextManager[None]],
    ) -> Bytes:
        """Read around the page cache, inside `wait()`, if the bytes are not in it and the disk has `least_speed`."""
        file, data = self._open(source), None
        if file.is_cached(offset, size):
            data = self._buffers.lend(size)
            data = data if os.preadv(file.plain, [data.data], offset) == size else None
        elif (disk := self._disks.setdefault(file.device, _Disk())).is_worthwhile(least_speed):
            with wait():
                data = self._read_directly(file, disk, offset, size)
        if data is None:
            return source.read(offset, size)
        source.check_status(os.fstat(file.plain))
        return data

    def _read_directly(self, file: OpenFile, disk: _Disk, offset: int, size: int) -> Bytes | None:
        if (descriptor := file.direct) is None:
            return None
        slack = offset % ALIGNMENT
        buffer, started = self._buffers.lend(round_up(slack + size)), time.perf_counter()
        try:
            if os.preadv(descriptor, [buffer.data], offset - slack) < slack + size:
                return None
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT, errno.ENOTSUP):
                raise
            file.direct = None
            return None
        disk.speed = max(disk.speed, size / (time.perf_counter() - started))
        if slack % 8:  # the elements would not be aligned
            np.copyto(aligned := self._buffers.lend(size), buffer[slack : slack + size])
            return aligned
        return buffer[slack : slack + size]

    def close(self) -> None:
        self._open.cache_clear()
