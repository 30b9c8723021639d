"""The threads that compute tiles."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, TypeVar

from weightsmith.buffers import BufferPool
from weightsmith.storage.direct_reading import IS_AVAILABLE, TileReader
from weightsmith.tensors.budget import Budget
from weightsmith.tensors.caches import Allowance

Result = TypeVar("Result")


class Workers:
    """The threads of one run, and the memory that they share. There are more threads than may compute at once."""

    def __init__(self, budget: Budget) -> None:
        self.budget, self.buffers, self.allowance = budget, BufferPool(), Allowance(budget.kept)
        self.reader = TileReader(self.buffers) if IS_AVAILABLE else None
        self.cores: SimpleQueue[None] = SimpleQueue()  # a semaphore that costs no Python
        for _ in range(budget.threads):
            self.cores.put(None)
        self._pool = ThreadPoolExecutor(budget.threads + budget.readers, "weightsmith", self.buffers.serve_this_thread)

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool.submit(self._run, function, arguments)

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        self.cores.get()
        try:
            return function(*arguments)
        finally:
            self.cores.put(None)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if self.reader:
            self.reader.close()
        self.buffers.close()
