"""Whether a model fits in memory, asked before anything is loaded."""

from contextlib import suppress
from pathlib import Path

import psutil

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, format_size
from weightsmith.kernels.dtypes import DType

OVERHEAD = 1.5e9  # torch, transformers and the logits
# A container's limit, which psutil does not see.
CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


def available() -> int:
    limits = [psutil.virtual_memory().available]
    for path in CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return int(min(limits))


def check_fits(model: Checkpoint, dtype: DType) -> None:
    sizes = [tensor.size for tensor in model.tensors.values()]

    def needed(width: int) -> float:
        return (sum(sizes) + max(sizes)) * width + OVERHEAD  # converting a tensor holds it twice

    if needed(dtype.itemsize) > (free := available()):
        smaller = f"`dtype='bfloat16'` needs {format_size(needed(2))}. " if needed(2) <= free else ""
        raise WeightsmithError(
            f"Running {model.label} in {dtype} needs about {format_size(needed(dtype.itemsize))} of memory, and "
            f"{format_size(free)} is available. {smaller}`weightsmith diff` compares weights of any size."
        )
