"""Reading from this machine's disks."""

import io
import mmap
import os
import stat
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from weightsmith.buffers import allocate
from weightsmith.errors import WeightsmithError
from weightsmith.storage.source import Bytes, Folder, Source

DEEPEST_SUBFOLDER = 2
BULK = 1 << 20  # bytes; a read of this size is most likely one of a run of tiles
READS_AHEAD = 4


@dataclass(frozen=True)
class LocalFile(Source):
    """A file on disk. Each read opens it anew, which needs no `pread`, no lock, and no handle per shard."""

    path: str
    modified: int

    def read(self, offset: int, size: int) -> Bytes:
        data = allocate((size,), np.uint8)
        with self.open() as file:
            if size >= BULK:
                _read_ahead(file.fileno(), offset + READS_AHEAD * size, size)
            file.seek(offset)
            rest = data.data
            while rest:
                if not (count := file.readinto(rest)):
                    raise self.make_changed_error()
                rest = rest[count:]
            self.check_status(os.fstat(file.fileno()))  # last, to notice a write during the read too
        return data

    def view(self, offset: int, size: int) -> Bytes:
        slack = offset % mmap.ALLOCATIONGRANULARITY
        with self.open() as file:
            self.check_status(os.fstat(file.fileno()))  # a map past the end of a file would kill the process
            mapped = mmap.mmap(file.fileno(), slack + size, offset=offset - slack, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, np.uint8, size, slack)

    def check_unchanged(self) -> None:
        with self.open() as file:
            self.check_status(os.fstat(file.fileno()))

    def open(self) -> io.FileIO:
        try:
            return io.FileIO(self.path)
        except FileNotFoundError:
            raise self.make_changed_error() from None

    def check_status(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self.modified):
            raise self.make_changed_error()


def _read_ahead(descriptor: int, offset: int, size: int) -> None:
    """Ask the OS to read ahead, since it sees no pattern in reads that each open the file."""
    if sys.platform == "linux":
        with suppress(OSError):
            os.posix_fadvise(descriptor, offset, size, os.POSIX_FADV_WILLNEED)


def open_local_file(path: str | os.PathLike[str]) -> LocalFile:
    try:
        status = os.stat(path)
    except OSError as error:
        reason = "it links to a file that is gone" if os.path.islink(path) else error.strerror
        raise WeightsmithError(f"Cannot read {os.fspath(path)}: {reason}.") from None
    if stat.S_ISFIFO(status.st_mode):  # opening it would wait for a writer
        raise WeightsmithError(f"Cannot read {os.fspath(path)}: it is a pipe. Save its contents to a file first.")
    return LocalFile(os.fspath(path), status.st_size, os.path.realpath(path), status.st_mtime_ns)


class LocalFolder(Folder):
    path: Path

    def __init__(self, path: Path, names: list[str] | None = None) -> None:
        self.label = str(path)
        self.path = path.resolve()
        self.name = self.path.name
        self.names = sorted(_walk(path, DEEPEST_SUBFOLDER)) if names is None else names
        repository = self.path.parent.parent.name
        if self.path.parent.name == "snapshots" and repository.startswith("models--"):  # the Hub's cache
            self.name, self.commit = "/".join(repository.split("--")[1:]), self.path.name

    def file(self, name: str) -> LocalFile:
        return open_local_file(Path(self.label, name))

    def is_special(self, name: str) -> bool:
        return os.path.exists(self.path / name) and not os.path.isfile(self.path / name)

    def find_outside_target(self, name: str) -> Path | None:
        target = Path(os.path.realpath(self.path / name))
        return None if target.is_relative_to(self.path) or _is_in_hub_cache(target) else target


def _is_in_hub_cache(path: Path) -> bool:
    """Tell whether a file is in a repository's folder of a Hub cache, or among the blobs that repositories share."""
    is_shared = any(parent.name == "blobs" and any(parent.parent.glob("models--*")) for parent in path.parents)
    return is_shared or any(part.startswith("models--") for part in path.parts)


def _walk(folder: Path, depth: int) -> list[str]:
    names = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if not entry.is_dir():
                names.append(entry.name)
                continue
            is_listed = depth and not entry.name.startswith(".") and os.access(entry, os.R_OK)
            inner = _walk(Path(entry), depth - 1) if is_listed else [""]
            names += [f"{entry.name}/{name}" for name in inner]
    return names
