"""Printing. Results go to stdout and messages to stderr; text from a model stays text in both."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

from weightsmith.errors import escape


def show(text: str) -> None:
    _print(text, sys.stdout)


def say(text: str) -> None:
    _print(text, sys.stderr)


def show_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def _print(text: str, stream: TextIO) -> None:
    safe = "\n".join(map(escape, text.split("\n")))
    print(safe.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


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
