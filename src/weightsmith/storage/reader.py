"""A source as a Python file object, for parsers that want one."""

import io
from typing import Any

from weightsmith.storage.source import Source


class _RawReader(io.RawIOBase):
    def __init__(self, source: Source) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._source.size}[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._source.size - self._position))
        if size:
            buffer[:size] = self._source.read(self._position, size).data
        self._position += size
        return size


def open_reader(source: Source, buffer_size: int = 1 << 16) -> io.BufferedReader:
    return io.BufferedReader(_RawReader(source), buffer_size)
