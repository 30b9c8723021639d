"""The unit of work, here or on a cluster: one whole output file."""

from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import NamedTuple

from weightsmith.engine.destination import Stage
from weightsmith.engine.render import Renderer
from weightsmith.formats.output import OutputFile
from weightsmith.kernels.backend import computing_on

Count = Callable[[int], None]  # told of bytes as they are written


class Receipt(NamedTuple):
    name: str
    size: int
    update: float  # as in `Rounding`
    error: float


def write_file(file: OutputFile, stage: Stage, count: Count) -> Receipt:
    size = 0

    def on_written(more: int) -> None:
        nonlocal size
        size += more
        count(more)

    with closing(Renderer(stage.scratch)) as render, stage.open_sink(file, on_written) as sink:
        file.write(sink, render)
    return Receipt(file.name, size, float(render.rounding.update), float(render.rounding.error))


def write_files(files: Iterable[OutputFile], stage: Stage, device: str, count: Count) -> Generator[Receipt, None, None]:
    """On this machine, one after another."""
    with computing_on(device):
        for file in files:
            yield write_file(file, stage, count)
