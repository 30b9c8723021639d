"""How a limit on memory is shared out. Tiles keep their size whatever it is, so the bytes written do too."""

import os
from typing import NamedTuple

from weightsmith.errors import format_size
from weightsmith.notices import notify

MB = 1_000_000
PROGRAM = 170 * MB  # the interpreter, the libraries and the plan
PER_THREAD = 24 * MB  # the tiles of a thread that computes
PER_READER = 6 * MB  # those of one that waits for the disk
PER_FILE = 20 * MB  # the blocks on their way to the disk
KEPT_BY_DEFAULT = 16 * MB

READERS = 4  # fill an NVMe disk's queue
THREADS_PER_FILE = 4


class Budget(NamedTuple):
    threads: int = 1  # that compute at one time
    readers: int = 0  # further threads, so that some can wait for the disk while all cores compute
    files: int = 1  # written at one time
    kept: int = 0  # bytes of inputs and intermediate results, from one pass over a tensor to the next

    @property
    def total(self) -> int:
        return PROGRAM + self.threads * PER_THREAD + self.readers * PER_READER + self.files * PER_FILE + self.kept


def count_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def plan_budget(threads: int | None, memory: int | None) -> Budget:
    """Use as many threads as fit, up to `threads` or one for each core, and keep tensors in the rest."""
    wanted = threads or count_cores()
    choices = [Budget(count, READERS, 1 + count // THREADS_PER_FILE) for count in range(wanted, 0, -1)]
    if memory is None:
        return choices[0]._replace(kept=KEPT_BY_DEFAULT)
    budget = next((choice for choice in choices if choice.total <= memory), Budget())
    if budget.total > memory:
        notify(f"--memory is below the {format_size(budget.total)} that one thread needs, so this uses that much")
    elif threads and budget.threads < threads:
        notify(f"--memory leaves room for {budget.threads} of the {threads} threads")
    return budget._replace(kept=max(0, memory - budget.total))
