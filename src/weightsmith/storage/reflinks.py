"""Sharing blocks between two files instead of copying them, as XFS and Btrfs can."""

import struct
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from weightsmith.buffers import ALIGNMENT
from weightsmith.storage.local import LocalFile

_FICLONERANGE = 0x4020940D  # see ioctl_ficlonerange(2)


def clone(source: LocalFile, offset: int, size: int, target: int, position: int) -> bool:
    """Put an aligned range of the source into an open file, and tell whether the file system did it."""
    if sys.platform == "linux":
        import fcntl

        with suppress(OSError), open(source.path, "rb") as file:
            fcntl.ioctl(target, _FICLONERANGE, struct.pack("qQQQ", file.fileno(), offset, size, position))
            source.check_unchanged()
            return True
    return False


def can_clone(source: LocalFile, folder: Path) -> bool:
    with suppress(OSError), tempfile.TemporaryFile(dir=folder) as trial:
        return clone(source, 0, ALIGNMENT, trial.fileno(), 0)
    return False
