"""Devices, and the implementation of the kernels for each."""

import re
from collections.abc import Callable, Iterable
from importlib.util import find_spec
from typing import Protocol

from weightsmith.errors import WeightsmithError
from weightsmith.extras import import_extra
from weightsmith.kernels.dtypes import Array, DType
from weightsmith.notices import notify

_DEVICES = re.compile(r"cpu|gpu|torch|cuda(:\d{1,3})?", re.ASCII)
TORCH_TILE = 1 << 22  # elements: a GPU needs large tiles to hide the cost of each transfer and launch


class Backend(Protocol):
    """`cpu.py` documents each function."""

    def convert(self, values: Array, dtype: DType) -> tuple[Array, int, int]: ...

    def combine(
        self,
        anchor: Array | None,
        differences: Iterable[tuple[float, Array, Array | None]],
        work: DType,
        dtype: DType,
    ) -> tuple[Array, int, float, float, float, float]: ...

    def matmul(self, left: Array, right: Array) -> Array: ...


def load_kernels(device: str) -> Backend:
    if device != "cpu":
        from weightsmith.kernels.gpu import TorchKernels

        return TorchKernels("cpu" if device == "torch" else device)
    from weightsmith.kernels import cpu  # Numba takes a while to import, and plain copies never need it

    return cpu


def check_device_name(device: str) -> None:
    if not _DEVICES.fullmatch(device):
        raise WeightsmithError(f"Unknown device {device}. Use cpu, cuda, cuda:N, or gpu for CUDA where there is any.")


def _count_gpus() -> int:
    return int(import_extra("torch", "torch", "A GPU").cuda.device_count()) if find_spec("torch") else 0


def resolve_device(device: str, count_gpus: Callable[[], int] = _count_gpus) -> str:
    """Choose a device that exists: `cpu`, `torch` (torch's kernels on the CPU), or one of CUDA's."""
    check_device_name(device)
    if device == "torch":
        import_extra("torch", "torch", "`device='torch'`")
    if device in ("cpu", "torch"):
        return device
    gpus, has_torch = count_gpus(), find_spec("torch")
    lack = "no CUDA GPU is available" if has_torch else "torch is not installed"
    if device == "gpu":
        if not gpus:
            notify(f"{lack}, so this runs on the CPU" + ("" if has_torch else '; a GPU needs pip install ".[torch]"'))
        return "cuda" if gpus else "cpu"
    if int(device.partition(":")[2] or 0) >= gpus:
        found = f"only {gpus} found, numbered from 0" if gpus else lack
        raise WeightsmithError(
            f"Cannot use `device={device!r}`: {found}. It takes an NVIDIA GPU and a CUDA build of torch "
            '(pip install ".[torch]"). Leave the option out to compute on the CPU.'
        )
    return device
