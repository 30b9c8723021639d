"""vera_config.json and lora_config.json."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.kernels.dtypes import DType
from weightsmith.naming.paddle import ADAPTER_CONFIGS, LORA_CONFIG, VERA_CONFIG

_DTYPES = ("float32", "float16", "bfloat16")
_FLAGS = {VERA_CONFIG: ("pissa_init",), LORA_CONFIG: ("pissa", "rslora", "lora_use_mixer", "loraga", "use_mora")}
_VALUES = ("r", "vera_alpha", "lora_alpha", "dtype", "base_model_name_or_path")
# These steer training only, or show in which tensors were saved.
_WITHOUT_EFFECT = (
    *("target_modules", "trainable_modules", "trainable_bias", "vera_dropout", "lora_dropout", "lora_plus_scale"),
    *("tensor_parallel_degree", "head_dim", "merge_weights", "use_quick_lora", "enable_lora_list", "scaling"),
)


@dataclass(frozen=True)
class PaddleConfig:
    method: str  # "vera" or "lora", as the tensors' names have it
    rank: int
    alpha: float
    dtype: DType  # of the base while it was trained
    flags: frozenset[str]

    @property
    def pissa(self) -> bool:
        return bool(self.flags & {"pissa", "pissa_init"})

    @property
    def scale(self) -> float:
        if self.pissa or "use_mora" in self.flags:
            return 1.0
        return self.alpha / (math.sqrt(self.rank) if "rslora" in self.flags else self.rank)


def find_config_name(adapter: Checkpoint) -> str:
    present = [name for name in ADAPTER_CONFIGS if name in adapter.files]
    if len(present) != 1:
        raise WeightsmithError(
            f"{adapter.label} needs either {VERA_CONFIG} or {LORA_CONFIG} beside its weights, and has "
            f"{'both' if present else 'neither'}. Use the folder as PaddleNLP saved it."
        )
    return present[0]


def list_unknown_options(adapter: Checkpoint) -> list[str]:
    name = find_config_name(adapter)
    known = (*_FLAGS[name], *_VALUES, *_WITHOUT_EFFECT)
    return [key for key, value in adapter.files.json(name).items() if value and key not in known]


def read_config(adapter: Checkpoint) -> PaddleConfig:
    name = find_config_name(adapter)
    config, where, method = adapter.files.json(name), adapter.files[name].label, name.partition("_")[0]
    rank, alpha = config.get("r", 8), config.get(f"{method}_alpha", 8)
    dtype = config.get("dtype") or "float32"
    flags = frozenset(flag for flag in _FLAGS[name] if config.get(flag))
    faults = {
        f"has r = {rank}, which is not a positive whole number": type(rank) is not int or not 0 < rank < 2**31,
        f"has {method}_alpha = {alpha}, which is not a number": not _is_number(alpha),
        f"has dtype = {dtype}, which is none of {', '.join(_DTYPES)}": dtype not in _DTYPES,
        "has pissa_init with a vera_alpha other than r, which PaddleNLP rejects": "pissa_init" in flags
        and alpha != rank,
        f"combines {' and '.join(sorted(flags))}, which has no defined merge": bool(flags & {"use_mora", "loraga"})
        and len(flags - {"rslora"}) > 1,
    }
    refuse(f"{where} {fault}." for fault, found in faults.items() if found)
    return PaddleConfig(method, rank, float(alpha), np.dtype(dtype), flags)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e30
