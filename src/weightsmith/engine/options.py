"""The options that every way of saving shares."""

import re
from dataclasses import dataclass

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.backend import check_device_name
from weightsmith.kernels.dtypes import NAMED_FLOATS, DType

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) *(?:([kmgt])(i?))?b?")


class _Default(str):
    """A default that can be told from the same text when it is given."""


DEFAULT_SHARD_SIZE: str = _Default("5GB")


@dataclass(frozen=True)
class SaveOptions:
    dtype: DType | None
    max_shard_size: int | None  # None if it was not given, which for GGUF means one file
    dry_run: bool
    overwrite: bool
    threads: int | None
    sync: bool
    device: str
    resume: bool = False
    ray: str | None = None
    memory: int | None = None
    quantize: str | None = None  # as it was given; the plan reads it, since the names depend on the output's format
    imatrix: str | None = None
    model_card: bool = True
    command: str | None = None  # for the card

    def __post_init__(self) -> None:
        check_threads(self.threads)
        check_device_name(self.device)
        if self.resume and not self.sync:
            raise WeightsmithError(
                "`resume=True` cannot go with `sync=False`: it trusts only files that reached the disk."
            )
        if self.ray == "":
            raise WeightsmithError("`ray` needs a cluster's address, or local. Is a shell variable unset?")
        if self.imatrix is not None and self.quantize is None:
            raise WeightsmithError("`imatrix` only guides quantising, so it needs `quantize`, such as Q4_K_M.")


def check_threads(threads: int | None) -> None:
    if threads is not None and not 1 <= threads <= 1024:
        raise WeightsmithError(f"The number of threads must be from 1 to 1024, not {threads}.")


def parse_dtype(dtype: object) -> DType:
    """Read a dtype from its name, or from a dtype of NumPy or torch."""
    name = str(getattr(dtype, "__name__", dtype)).lower().removeprefix("torch.")
    if name not in NAMED_FLOATS:
        raise WeightsmithError(f"Unknown dtype {name}. Use bfloat16, float16, float32 or float64.")
    return NAMED_FLOATS[name]


def parse_size(size: int | str) -> int:
    if not (match := _SIZE.fullmatch(str(size).strip().lower())) or not float(match[1]):
        raise WeightsmithError(f"Cannot read {size} as a size. Write it like 5GB, 500MB or 2GiB.")
    power = "kmgt".index(match[2]) + 1 if match[2] else 0
    return int(float(match[1]) * (1024 if match[3] else 1000) ** power)
