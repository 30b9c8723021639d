"""Where and when tensors are computed. Results come back in order, so nothing depends on the threads' timing."""

from collections import deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

from weightsmith.buffers import LARGEST, SMALLEST
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.backend import TORCH_TILE, Backend, load_kernels
from weightsmith.kernels.dtypes import FLOAT16, FLOATS, Array, DType, as_bytes
from weightsmith.storage.direct_reading import FAST, FAST_TO_REREAD, TileReader
from weightsmith.storage.local import LocalFile
from weightsmith.storage.prefetch import Prefetcher
from weightsmith.storage.source import Bytes, Source
from weightsmith.tensors.boxes import Box, split_into_tiles
from weightsmith.tensors.budget import plan_budget
from weightsmith.tensors.caches import KeptTensor, TileCache
from weightsmith.tensors.graph import Node, find_shared, forecast_reads
from weightsmith.tensors.passes import Passes
from weightsmith.tensors.workers import Workers

if TYPE_CHECKING:
    from weightsmith.tensors.tensor import Tensor

Item = TypeVar("Item")
Result = TypeVar("Result")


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


class _Tile(NamedTuple):
    step: int
    name: str
    box: Box
    shared: Container[Hashable]
    kept: Mapping[Hashable, KeptTensor]


@dataclass(frozen=True)
class Evaluator:
    """What every node is handed along with a box. The default computes on the CPU, on the caller's thread."""

    device: str = "cpu"  # as `resolve_device` returns it
    workers: Workers | None = None  # to spread work over; a worker's own evaluator has none
    wait: Callable[[], AbstractContextManager[None]] = nullcontext  # how a worker waits for the disk
    reader: TileReader | None = None  # a worker's
    rounding: Rounding | None = None  # where to count what rounding does to updates
    tile_cache: TileCache | None = None
    kept: Mapping[Hashable, KeptTensor] = field(default_factory=dict)  # by the tensors' keys
    direct_from: float | None = FAST  # the speed of a disk from which reads go around the page cache
    prefetcher: Prefetcher | None = None
    scratch: Path | None = None  # where prefetched bytes and intermediate results may spill
    cleanup: ExitStack | None = None  # stops the downloads that a failure leaves running

    @property
    def kernels(self) -> Backend:
        return load_kernels(self.device)

    @property
    def uncounted(self) -> "Evaluator":
        """For intermediate values, whose rounding is not the result's."""
        return self._with(rounding=None) if self.rounding else self

    @property
    def for_statistics(self) -> "Evaluator":
        """Their inputs will be read again. They hold a lock, so they keep their core, which a waiter might take."""
        return self._with(
            rounding=None, tile_cache=None, wait=nullcontext, direct_from=self.direct_from and FAST_TO_REREAD
        )

    def begin_tile(self, shared: Container[Hashable], **changes: Any) -> "Evaluator":
        return self._with(tile_cache=TileCache(shared), **changes)

    def for_reading(self, node: Node) -> "Evaluator":
        """Begin a tile of a node, unless this is already inside one."""
        return self if self.tile_cache else self.begin_tile(find_shared([node]))

    def _with(self, **changes: Any) -> "Evaluator":
        """Do what `dataclasses.replace` does in a fifth of its time, which is spent holding the GIL for each tile."""
        copy = object.__new__(Evaluator)
        vars(copy).update(vars(self), **changes)
        return copy

    def fetch(self, tensor: "Tensor", box: Box, dtype: DType | None) -> Array:
        """Call `tensor.fetch`, unless its exact values are wanted and are at hand."""
        if dtype is not None or not (self.kept or (self.tile_cache and self.tile_cache.shared)):
            return tensor.fetch(box, dtype, self)

        def compute(part: Box) -> Array:
            return tensor.fetch(part, None, self)

        def look_up(part: Box) -> Array:
            return kept.fetch(part, compute) if kept else compute(part)

        kept = self.kept.get(key := tensor.key)
        if self.tile_cache and key in self.tile_cache.shared:
            return self.tile_cache.fetch(key, box, look_up)
        return kept.fetch(box, compute) if kept else tensor.fetch(box, None, self)

    def read(self, source: Source, offset: int, size: int) -> Bytes:
        if self.reader and self.direct_from and SMALLEST <= size <= LARGEST and isinstance(source, LocalFile):
            return self.reader.read(source, offset, size, self.direct_from, self.wait)
        return source.read(offset, size)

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
        if not self.workers:
            yield from (function(item, self) for item in items)
            return
        budget = self.workers.budget
        worker = self._with(workers=None, wait=self.workers.lend_core, reader=self.workers.reader, tile_cache=None)
        ahead: deque[Future[Result]] = deque()
        for item in items:
            ahead.append(self.workers.submit(function, item, worker))
            if len(ahead) > 2 * budget.threads // budget.files + budget.readers:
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

        Remote bytes are fetched ahead, and so are the next group's statistics. Each is released after the last group
        that needs it. A caller that may stop early sets `on_demand`, so that nothing is computed before it is wanted.
        """
        prefetcher = Prefetcher(forecast_reads(groups.values()), self.scratch)
        evaluator = replace(self, prefetcher=prefetcher)
        passes = Passes(list(groups.values()), evaluator, look_ahead=not on_demand)

        def list_tiles() -> Iterator[_Tile]:
            for step, (name, group) in enumerate(groups.items()):
                with name_failures(name):
                    kept = passes.prepare(step)
                size, shared = elements or max(map(self._choose_tile_size, group)), find_shared(group)
                yield from (_Tile(step, name, box, shared, kept) for box in split_into_tiles(group[0].shape, size))

        def run(tile: _Tile, worker: Evaluator) -> tuple[_Tile, Result, Rounding]:
            rounding = Rounding()  # one for each tile, so that they add up in order
            worker = worker.begin_tile(tile.shared, kept=tile.kept, rounding=rounding)
            with name_failures(tile.name):
                return tile, function(tile.name, tile.box, worker), rounding

        with closing(prefetcher), closing(passes):
            if not on_demand:
                if self.cleanup:
                    self.cleanup.callback(prefetcher.close)
                prefetcher.start()
            runner = replace(evaluator, workers=None) if on_demand else evaluator
            for (step, name, box, *_), result, rounding in runner.map(run, list_tiles()):
                if self.rounding:
                    self.rounding.add(rounding)
                if tuple(axis.stop for axis in box) == groups[name][0].shape:  # the group's last tile
                    prefetcher.finish(step)
                    passes.finish(step)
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
def open_evaluator(threads: int | None = None, device: str = "cpu", memory: int | None = None) -> Iterator[Evaluator]:
    """Start an evaluator with threads of its own, by default one for each core, as far as the memory allows."""
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping fresh pages for each.
    np.empty(24 << 20, np.uint8)
    with threadpool_limits(1, "blas"), ExitStack() as cleanup:
        workers = cleanup.enter_context(closing(Workers(plan_budget(threads, memory))))
        yield Evaluator(device, workers, cleanup=cleanup)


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
