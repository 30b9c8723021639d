"""Where and when tensors are computed. Results come back in order, so nothing depends on the threads' timing."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.backend import TORCH_TILE, Backend, load_kernels
from weightsmith.kernels.dtypes import FLOAT16, FLOATS, Array, DType, as_bytes
from weightsmith.storage.prefetch import Prefetcher
from weightsmith.tensors.boxes import Box, split_into_tiles
from weightsmith.tensors.graph import forecast_reads, list_statistics

if TYPE_CHECKING:
    from weightsmith.tensors.tensor import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS_BY_DEFAULT = 8  # more only add memory: one file is written no faster


class NotFiniteError(WeightsmithError):
    def __str__(self) -> str:
        return f"the result holds NaN, or a value too large for {self.args[0]}"


@dataclass
class Rounding:
    """Sums over the elements that were updated and rounded."""

    update: float = 0.0  # squared
    error: float = 0.0  # that rounding added, squared
    moved: float = 0.0  # the updates' magnitudes
    magnitude: float = 0.0  # of the weights that they were added to

    def add(self, other: "Rounding") -> None:
        for name, total in vars(other).items():
            setattr(self, name, getattr(self, name) + total)

    @property
    def retained(self) -> float | None:
        return max(0.0, 1 - self.error / self.update) if self.update else None


@dataclass(frozen=True)
class Evaluator:
    """What every node is handed along with a box. The default computes on the CPU, on the caller's thread."""

    device: str = "cpu"  # as `resolve_device` returns it
    threads: int = 1
    pool: ThreadPoolExecutor | None = None
    rounding: Rounding | None = None  # where to count what rounding does to updates
    prefetcher: Prefetcher | None = None
    scratch: Path | None = None  # where prefetched bytes may spill
    cleanup: ExitStack | None = None  # stops the downloads that a failure leaves running

    @property
    def kernels(self) -> Backend:
        return load_kernels(self.device)

    @property
    def uncounted(self) -> "Evaluator":
        """For intermediate values, whose rounding is not the result's."""
        return replace(self, rounding=None) if self.rounding else self

    def convert(self, values: Array, dtype: DType | None) -> Array:
        """Cast stored values. NaN and Inf pass through, but the cast may make none."""
        if dtype is None or dtype == values.dtype:
            return values
        if dtype not in FLOATS or values.dtype not in FLOATS:
            return values.astype(dtype)
        rounded, before, after = self.kernels.convert(values, dtype)
        if after > before:
            raise NotFiniteError(dtype)
        return rounded

    def map(self, function: Callable[[Item, "Evaluator"], Result], items: Iterable[Item]) -> Iterator[Result]:
        """Call the function a few items ahead. It gets an evaluator without threads, so nesting cannot deadlock."""
        if not self.pool:
            yield from (function(item, self) for item in items)
            return
        worker = replace(self, pool=None)
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(self.pool.submit(function, item, worker))
            if len(ahead) > 2 * self.threads:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def map_tiles(
        self,
        function: Callable[[str, Box, "Evaluator"], Result],
        groups: Mapping[str, Sequence["Tensor"]],
        elements: int | None = None,
        *,
        on_demand: bool = False,
    ) -> Iterator[tuple[str, Box, Result]]:
        """Call `function(name, box, evaluator)` on each tile of each group of tensors of one shape, in order.

        Remote bytes are fetched ahead. A statistic is computed just before the first group that needs it, and released
        after the last. A caller that may stop early sets `on_demand`, so that no tile is computed before it is wanted.
        """
        needs = {name: [need for tensor in group for need in list_statistics(tensor)] for name, group in groups.items()}
        last_users = {statistic: name for name, statistics in needs.items() for statistic in statistics}
        prefetcher = Prefetcher(forecast_reads(groups.values()), self.scratch)
        evaluator = replace(self, prefetcher=prefetcher)

        def list_tiles() -> Iterator[tuple[int, str, Box]]:
            for step, (name, group) in enumerate(groups.items()):
                with name_failures(name):
                    for statistic in needs[name]:
                        statistic.evaluate(evaluator)  # on this thread, from which its own tiles can spread
                size = elements or max(map(self._choose_tile_size, group))
                yield from ((step, name, box) for box in split_into_tiles(group[0].shape, size))

        def run(tile: tuple[int, str, Box], worker: Evaluator) -> tuple[int, str, Box, Result, Rounding]:
            (step, name, box), rounding = tile, Rounding()  # one for each tile, so that they add up in order
            with name_failures(name):
                return step, name, box, function(name, box, replace(worker, rounding=rounding)), rounding

        with ExitStack() as stack:
            stack.callback(prefetcher.close)
            if on_demand:
                for statistic in last_users:
                    stack.callback(statistic.release)
            else:
                (self.cleanup or stack).callback(prefetcher.close)
                prefetcher.start()
            runner = replace(evaluator, pool=None) if on_demand else evaluator
            for step, name, box, result, rounding in runner.map(run, list_tiles()):
                if self.rounding:
                    self.rounding.add(rounding)
                if tuple(axis.stop for axis in box) == groups[name][0].shape:  # the group's last tile
                    prefetcher.finish(step)
                    for statistic in (need for need in needs[name] if last_users[need] == name):
                        statistic.release()
                yield name, box, result
                prefetcher.start()

    def stream_bytes(self, tensors: Mapping[str, "Tensor"]) -> Iterator[tuple[str, memoryview]]:
        """Yield each tensor's bytes in order, in at least one chunk."""

        def read(name: str, box: Box, evaluator: Evaluator) -> memoryview:
            return as_bytes(tensors[name].read(box, evaluator=evaluator))

        return ((name, data) for name, _, data in self.map_tiles(read, {name: [t] for name, t in tensors.items()}))

    def _choose_tile_size(self, tensor: "Tensor") -> int:
        return max(tensor.tile, TORCH_TILE) if tensor.computed and self.device != "cpu" else tensor.tile


SERIAL = Evaluator()


@contextmanager
def open_evaluator(threads: int | None = None, device: str = "cpu") -> Iterator[Evaluator]:
    """Start an evaluator with threads of its own, by default one for each core."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = threads or min(cores, MOST_THREADS_BY_DEFAULT)
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping fresh pages for each.
    np.empty(24 << 20, np.uint8)
    with threadpool_limits(1, "blas"), ExitStack() as cleanup:
        pool = ThreadPoolExecutor(threads, "weightsmith")
        cleanup.callback(pool.shutdown, cancel_futures=True)
        yield Evaluator(device, threads, pool, cleanup=cleanup)


@contextmanager
def name_failures(name: str) -> Iterator[None]:
    """Put the tensor's name, if it has one, into the error for values that are not finite."""
    try:
        yield
    except NotFiniteError as error:
        if not name:
            raise
        remedy = "Try `dtype='bfloat16'` or float32, or check" if error.args[0] == FLOAT16 else "Check"
        raise WeightsmithError(f"{name}: {error}. {remedy} the inputs and the scale.") from None
