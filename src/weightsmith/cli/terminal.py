"""Printing. Results go to stdout and messages to stderr; text from a model stays text in both."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from weightsmith.errors import escape

WIDEST_PADDING = 80  # one very long name must not push every other row off the screen


def show(text: str) -> None:
    _print(text, sys.stdout)


def say(text: str) -> None:
    _print(text, sys.stderr)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def _print(text: str, stream: TextIO) -> None:
    safe = "\n".join(map(escape, text.split("\n")))
    print(safe.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream, flush=True)


@contextmanager
def show_progress(verb: str, quiet: bool) -> Iterator[Callable[[int, int], None] | None]:
    """Show a progress bar and yield its callback, or yield None if no one would see the bar."""
    if quiet or not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
    with progress.Progress(
        verb, *columns, progress.TimeRemainingColumn(), console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task(verb, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def show_table(rows: Iterable[Sequence[str]], *, numbers_from: int | None = None) -> None:
    """Print the rows and an empty line. The columns from `numbers_from` on are aligned to the right."""
    cells = [list(map(escape, row)) for row in rows]
    widths = [min(max(map(len, column)), WIDEST_PADDING) for column in zip(*cells, strict=True)]
    left = len(widths) if numbers_from is None else numbers_from
    for row in cells:
        padded = (cell.ljust(widths[i]) if i < left else cell.rjust(widths[i]) for i, cell in enumerate(row))
        show("  ".join(padded).rstrip())
    if cells:
        show("")
