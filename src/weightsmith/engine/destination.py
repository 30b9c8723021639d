"""What the engine asks of the place that it writes to: a disk (`publish.py`) or a bucket (`bucket.py`)."""

import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from weightsmith.formats.output import OutputFile
from weightsmith.history import Origin
from weightsmith.storage.sink import Sink
from weightsmith.storage.source import Source

# Loaders open these first, so they are the last to be published and the first to be removed.
_ENTRY_POINTS = (".index.json", "latest", "config.json")


def is_entry_point(name: str) -> bool:
    return name.endswith(_ENTRY_POINTS) or bool(re.search(r"-00001-of-\d+\.gguf$", name))


def rank_for_publishing(name: str) -> tuple[bool, bool]:
    """Return a sort key that puts the files that loaders open first after all others."""
    return name == "config.json", is_entry_point(name)


class Stage(Protocol):
    """The hidden place where one run gathers its files. Picklable, so that other machines can add to it."""

    @property
    def scratch(self) -> Path | None:
        """A folder for temporary files, or None for the system's."""

    @property
    def location(self) -> str:
        """Where the user can find the finished files."""

    def open_sink(self, file: OutputFile, on_written: Callable[[int], None]) -> AbstractContextManager[Sink]:
        """Open a file for writing; it appears under its name only if the block ends without an error."""

    def open_file(self, name: str) -> Source | None:
        """Open a finished file, or return None if there is none of that name."""

    def read_entry(self, name: str) -> bytes | None:
        """Read an entry of the journal, which outlives a killed run."""

    def write_entry(self, name: str, data: bytes) -> None: ...

    def recover(self) -> bool:
        """Finish or undo what a killed run had begun to publish, and return whether its result is now in place."""

    def clear(self) -> None:
        """Remove the journal, and then the files."""

    def publish(self) -> None: ...


class Destination(Protocol):
    def check_apart(self, inputs: Collection[Origin]) -> None: ...

    def open_file(self, name: str) -> Source | None:
        """Open a file that is at the output now, or return None if there is none of that name."""

    def check_replaceable(self, planned: Collection[OutputFile]) -> None: ...

    def check_space(self, needed: int) -> None: ...

    def open_stage(self, key: str) -> AbstractContextManager[Stage]:
        """Lock the output, and open the stage as an earlier run left it. The same key means the same files."""
