"""The threads that tiles run on. Results come back in order, so nothing depends on their timing."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import TypeVar

import numpy as np
from threadpoolctl import threadpool_limits

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_THREADS_BY_DEFAULT = 8  # more only add memory: one file is written no faster

_pool: ContextVar[tuple[ThreadPoolExecutor, int] | None] = ContextVar("pool", default=None)


def count_default_threads() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(usable, MOST_THREADS_BY_DEFAULT)


@contextmanager
def workers(threads: int | None = None) -> Iterator[None]:
    """Within this block, `map_in_order` called from this thread runs in parallel."""
    threads = threads or count_default_threads()
    # Once it has freed a block this large, glibc reuses smaller ones instead of mapping fresh pages for each.
    np.empty(24 << 20, np.uint8)
    pool = ThreadPoolExecutor(threads, "weightsmith")
    token = _pool.set((pool, threads))
    try:
        with threadpool_limits(1, "blas"):
            yield
    finally:
        _pool.reset(token)
        pool.shutdown(cancel_futures=True)


def map_in_order(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, a few items ahead. Inside a worker it runs in place, so nested use cannot deadlock."""
    if not (current := _pool.get()):
        yield from map(function, items)
        return
    pool, threads = current
    ahead: deque[Future[Result]] = deque()
    for item in items:
        context = copy_context()  # the caller's device and prefetcher, but not its pool
        context.run(_pool.set, None)
        ahead.append(pool.submit(context.run, function, item))
        if len(ahead) > 2 * threads:
            yield ahead.popleft().result()
    while ahead:
        yield ahead.popleft().result()
