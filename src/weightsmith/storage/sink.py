"""Writing to this machine's disks, and what it takes to make that durable on each OS."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from pathlib import Path
from typing import Protocol

from weightsmith.buffers import ALIGNMENT
from weightsmith.storage import reflinks
from weightsmith.storage.direct_writing import DirectWriter, prepare_for_writing
from weightsmith.storage.local import LocalFile
from weightsmith.storage.source import COPY_CHUNK, Source

WRITE_BACK_EVERY = 32 << 20
SMALLEST_DIRECT = 16 << 20  # bytes in a file


class Sink(Protocol):
    """Takes a file's bytes in order. It may keep them for a while, so they must not change afterwards."""

    def write(self, data: bytes | memoryview, /) -> int: ...


class FileSink:
    """Writes through the page cache, or around it if the file is large and has to reach the disk anyway."""

    def __init__(self, path: Path, size: int, sync: bool, on_written: Callable[[int], None]) -> None:
        self._file, self._folder = path.open("wb"), path.parent
        is_direct = sync and size >= SMALLEST_DIRECT and prepare_for_writing(self._file.fileno(), size)
        self._direct = DirectWriter(self._file.fileno()) if is_direct else None
        self._writer = self._direct or self._file
        self._sync = sync
        self._on_written = on_written
        self._position = self._unsynced = 0
        self._background = ThreadPoolExecutor(1)
        self._write_back: Future[None] | None = None
        self._can_clone = cache(partial(reflinks.can_clone, folder=self._folder))

    def write(self, data: bytes | memoryview, /) -> int:
        size = self._writer.write(data)
        self._on_written(size)
        self._position += size
        self._unsynced += size
        if self._sync and not self._direct and self._unsynced >= WRITE_BACK_EVERY:
            self._start_write_back()
        return size

    def can_share(self, source: Source, offset: int, size: int, position: int) -> bool:
        """Tell whether a range, once it comes to be written at `position`, could share the source's blocks."""
        lines_up = size >= COPY_CHUNK and offset % ALIGNMENT == position % ALIGNMENT
        return lines_up and isinstance(source, LocalFile) and self._can_clone(source)

    def share(self, source: Source, offset: int, size: int) -> None:
        """Append a range for which `can_share` holds. Only its ragged ends are copied."""
        assert isinstance(source, LocalFile)
        start, stop = offset + -offset % ALIGNMENT, offset + size
        length = (stop - start) // ALIGNMENT * ALIGNMENT
        copy_bytes(source, offset, start, self)
        self._writer.flush()
        if reflinks.clone(source, start, length, self._file.fileno(), self._position):
            self._position = self._writer.seek(self._position + length)
            self._on_written(length)
            start += length
        copy_bytes(source, start, stop, self)

    def _start_write_back(self) -> None:
        """Keep the disk busy during the work, so that little is left for the last sync."""
        if self._write_back:
            if not self._write_back.done():
                return
            self._write_back.result()  # Linux reports a failed write-back only once
        self._unsynced = 0
        self._write_back = self._background.submit(os.fsync, self._file.fileno())

    def __enter__(self) -> "FileSink":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._file, self._background, ExitStack() as cleanup:
            if self._direct:
                cleanup.callback(self._direct.close)
            if self._sync and not failure:
                (self._direct.finish if self._direct else self._file.flush)()
                _sync(self._file.fileno())
                if self._write_back:
                    self._write_back.result()


def copy_bytes(source: Source, start: int, stop: int, sink: Sink) -> None:
    for offset in range(start, stop, COPY_CHUNK):
        sink.write(source.read(offset, min(COPY_CHUNK, stop - offset)).data)


def _sync(descriptor: int) -> None:
    os.fsync(descriptor)
    if sys.platform == "darwin":  # where fsync stops at the drive's cache
        import fcntl

        with suppress(OSError):  # network volumes lack it
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)


def sync_folder(path: Path) -> None:
    """Make a folder's entries durable. Windows and some network file systems have no way to."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            _sync(descriptor)
        finally:
            os.close(descriptor)
