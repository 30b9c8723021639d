"""What the engine asks of the place that it writes to: a disk (`publish.py`) or a bucket (`bucket.py`)."""

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from weightsmith.formats.output import OutputFile
from weightsmith.history import Origin
from weightsmith.storage.sink import Sink

# Loaders start from these, so they come last and go first.
_ENTRY_POINTS = (".index.json", "latest", "config.json")


def rank_for_publishing(name: str) -> tuple[bool, bool]:
    """The order in which to publish files one by one."""
    return name == "config.json", name.endswith(_ENTRY_POINTS)


class Stage(Protocol):
    """Where one run gathers its files, out of sight. Picklable, so that other machines can add to it."""

    @property
    def scratch(self) -> Path | None:
        """A folder for temporary files, or None for the system's."""

    def writing(self, file: OutputFile, on_written: Callable[[int], None]) -> AbstractContextManager[Sink]:
        """One attempt at a file, which takes the file's name only if the block ends well."""

    def size_of(self, name: str) -> int | None: ...

    def read_entry(self, name: str) -> bytes | None:
        """From the journal, which outlives a killed run."""

    def write_entry(self, name: str, data: bytes) -> None: ...

    def recover(self) -> bool:
        """Finish or undo what a killed run had begun to publish. True if its result is now in place."""

    def clear(self) -> None:
        """Remove the journal, and then the files."""

    def publish(self) -> None: ...


class Destination(Protocol):
    def check_apart(self, inputs: Collection[Origin]) -> None: ...

    def check_replaceable(self, planned: Collection[str]) -> None: ...

    def check_space(self, needed: int) -> None: ...

    def staging(self, key: str) -> AbstractContextManager[Stage]:
        """The stage as an earlier run may have left it. Runs with the same key write the same files."""
