"""What the rest of the library may ask of a file or a folder."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from weightsmith import limits
from weightsmith.errors import WeightsmithError

Bytes = NDArray[np.uint8]

COPY_CHUNK = 1 << 20


class InputChangedError(WeightsmithError):
    """An input changed while it was in use, so whatever has been computed from it may be wrong."""


@dataclass(frozen=True)
class Source(ABC):
    """A read-only file. Hashable, picklable, and safe to read from many threads."""

    label: str = field(compare=False)
    size: int

    @abstractmethod
    def read(self, offset: int, size: int) -> Bytes:
        """Read exactly these bytes into a new array."""

    def view(self, offset: int, size: int) -> Bytes:
        """Read as `read` does, for a caller that picks out a few of the bytes and drops the array."""
        return self.read(offset, size)

    @property
    def identity(self) -> str:
        """A text that changes whenever the bytes may have changed, also from one run to the next."""
        return repr([getattr(self, field.name) for field in fields(self) if field.compare])

    def check_unchanged(self) -> None:  # noqa: B027  (most sources cannot change)
        """Refuse if the file is no longer the one that was opened."""

    def make_changed_error(self) -> InputChangedError:
        return InputChangedError(
            f"{self.label} changed after it was opened. Wait until it is fully written, then run again."
        )

    def head(self, size: int) -> bytes:
        return self.read(0, min(size, self.size)).tobytes()

    def contents(self) -> bytes:
        return self.head(self.size)

    def json(self) -> dict[str, Any]:
        limits.JSON_FILE.check(self.size, self.label)
        return parse_json(self.contents(), self.label)


@dataclass(frozen=True)
class MemoryFile(Source):
    data: bytes = field(repr=False)

    def read(self, offset: int, size: int) -> Bytes:
        return np.frombuffer(self.data, np.uint8, size, offset).copy()

    @property
    def identity(self) -> str:
        return xxhash.xxh3_128_hexdigest(self.data)


class Folder(ABC):
    """Files by relative name, with `/` between the parts. A subfolder that is not listed ends in `/`."""

    label: str  # as the user wrote it, for errors
    name: str  # with no local path in it, for records that get uploaded
    names: Sequence[str]
    commit: str | None = None
    path: Path | None = None

    @abstractmethod
    def file(self, name: str) -> Source: ...

    def open_in_place(self, name: str) -> Source:
        """Open a file for its size and header, without downloading it."""
        return self.file(name)

    def is_special(self, name: str) -> bool:
        """Tell whether an entry is a pipe, a socket or a device."""
        return False

    def find_outside_target(self, name: str) -> Path | None:
        """Find the file that an entry links to, if that lies outside the folder and outside any Hub cache."""
        return None


def have_equal_bytes(a: Source, b: Source) -> bool:
    spans = ((start, min(COPY_CHUNK, a.size - start)) for start in range(0, a.size, COPY_CHUNK))
    return a == b or (a.size == b.size and all(np.array_equal(a.read(*span), b.read(*span)) for span in spans))


def memory_file(label: str, data: bytes) -> MemoryFile:
    return MemoryFile(label, len(data), data)


def json_file(label: str, value: object) -> MemoryFile:
    text = json.dumps(value, indent=2, ensure_ascii=False) + "\n"
    return memory_file(label, text.encode(errors="backslashreplace"))


def parse_json(data: bytes | str, label: str) -> dict[str, Any]:
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise WeightsmithError(f"{label} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise WeightsmithError(f"{label} should hold a JSON object, not a {type(value).__name__}.")
    return value
