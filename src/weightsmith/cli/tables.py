"""Aligned columns of plain text."""

from collections.abc import Iterable, Sequence

from weightsmith.cli.terminal import show
from weightsmith.errors import escape

WIDEST_PADDING = 80  # one very long name must not push every other row off the screen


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
