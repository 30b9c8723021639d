"""The threads that compute tiles."""

from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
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
        self._cores: SimpleQueue[None] = SimpleQueue()  # a semaphore that costs no Python
        for _ in range(budget.threads):
            self._cores.put(None)
        self.after_closing, self._is_stopped = ExitStack(), False
        self._pools = [
            ThreadPoolExecutor(count, "weightsmith", self.buffers.serve_this_thread)
            for count in (budget.threads, budget.threads + budget.readers)
        ]
        self._pool = self._pools[0]  # until one waits for the disk, more threads would only take turns

    def submit(self, function: Callable[..., Result], *arguments: Any) -> Future[Result]:
        return self._pool.submit(self._run, function, arguments)

    @contextmanager
    def lend_core(self) -> Iterator[None]:
        """Let another thread compute while this one waits for the disk."""
        self._pool = self._pools[1]
        self._cores.put(None)
        try:
            yield
        finally:
            self._cores.get()

    def _run(self, function: Callable[..., Result], arguments: tuple[Any, ...]) -> Result:
        self._cores.get()
        try:
            if self._is_stopped:
                raise CancelledError
            return function(*arguments)
        finally:
            self._cores.put(None)

    def stop(self) -> None:
        """Fail all work that has not begun, so that the threads which wait for it end."""
        self._is_stopped = True

    def close(self) -> None:
        self.stop()
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)
        self.after_closing.close()
        if self.reader:
            self.reader.close()
        self.buffers.close()
