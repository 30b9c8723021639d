"""The unit of work, here or on a cluster: one whole output file."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import SimpleQueue
from typing import NamedTuple

from weightsmith.engine.destination import Stage
from weightsmith.formats.output import CopiedFile, OutputFile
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
    files: Sequence[OutputFile], stage: Stage, count: Count, evaluator: Evaluator, at_once: int
) -> Generator[Receipt, None, None]:
    """Write the files on this machine, and yield each receipt as it comes. `count` is called on the caller's thread."""
    if at_once == 1 or sum(not isinstance(file, CopiedFile) for file in files) < 2:
        yield from (write_file(file, stage, count, evaluator) for file in files)
        return
    events, stopped = SimpleQueue[int | Future[Receipt]](), threading.Event()

    def report(size: int) -> None:
        if stopped.is_set():
            raise CancelledError
        events.put(size)

    writers = ThreadPoolExecutor(at_once, "weightsmith-file")
    try:
        for file in files:
            writers.submit(write_file, file, stage, report, evaluator).add_done_callback(events.put)
        for _ in files:
            while isinstance(event := events.get(), int):
                count(event)
            yield event.result()
    except BaseException:
        stopped.set()
        if evaluator.workers:
            evaluator.workers.stop()
        raise
    finally:
        writers.shutdown(cancel_futures=True)
