"""Whether a model fits in memory, asked before anything is loaded."""

from collections.abc import Sequence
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


def estimate_memory(models: Sequence[Checkpoint], width: int) -> float:
    """Estimate the bytes that the models need to run at once, with `width` bytes for each parameter."""
    sizes = [tensor.size for model in models for tensor in model.tensors.values()]
    return (sum(sizes) + max(sizes, default=0)) * width + OVERHEAD  # converting a tensor holds it twice


def check_fits(
    model: Checkpoint, dtype: DType, beside: Checkpoint | None = None, device: str = "cpu", argument: str = "dtype"
) -> None:
    """Refuse a model that does not fit, `beside` another if one is given. `argument` is the one that sets the dtype."""
    models = [model, beside] if beside else [model]
    if device.startswith("cuda"):
        import torch

        free, memory = torch.cuda.mem_get_info(torch.device(device))[0], "the GPU's memory"
    else:
        free, memory = available(), "memory"
    if (needed := estimate_memory(models, dtype.itemsize)) > free:
        halved = estimate_memory(models, 2)
        smaller = f"`{argument}='bfloat16'` needs {format_size(halved)}. " if halved <= free else ""
        raise WeightsmithError(
            f"Running {' beside '.join(one.label for one in models)} in {dtype} needs about {format_size(needed)} of "
            f"{memory}, and {format_size(free)} is available. {smaller}`weightsmith diff` compares weights of any size."
        )
