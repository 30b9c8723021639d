"""The unit of work, here or on a cluster: one whole output file."""

from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

from weightsmith.engine.destination import Stage
from weightsmith.formats.output import OutputFile
from weightsmith.tensors.evaluator import Evaluator, Rounding

Count = Callable[[int], None]  # told of bytes as they are written


class Receipt(NamedTuple):
    name: str
    size: int
    update: float  # as in `Rounding`
    error: float
    moved: float = 0.0
    magnitude: float = 0.0


def write_file(file: OutputFile, stage: Stage, count: Count, evaluator: Evaluator) -> Receipt:
    size, rounding = 0, Rounding()

    def on_written(more: int) -> None:
        nonlocal size
        size += more
        count(more)

    with ExitStack() as cleanup, stage.open_sink(file, on_written) as sink:
        file.write(sink, replace(evaluator, rounding=rounding, scratch=stage.scratch, cleanup=cleanup))
    return Receipt(file.name, size, **vars(rounding))


def write_files(
    files: Iterable[OutputFile], stage: Stage, count: Count, evaluator: Evaluator
) -> Generator[Receipt, None, None]:
    """Write the files on this machine, one after another."""
    return (write_file(file, stage, count, evaluator) for file in files)
