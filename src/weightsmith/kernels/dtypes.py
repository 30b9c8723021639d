"""Element types: NumPy's, with ml_dtypes for those that NumPy lacks."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
FLOAT8 = frozenset(np.dtype(f"float8_{layout}") for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"))
FLOATS = frozenset({BFLOAT16, FLOAT16, FLOAT32, FLOAT64}) | FLOAT8
NAMED_FLOATS: dict[str, DType] = {
    **dict.fromkeys(("bfloat16", "bf16"), BFLOAT16),
    **dict.fromkeys(("float16", "fp16", "half"), FLOAT16),
    **dict.fromkeys(("float32", "fp32", "float"), FLOAT32),
    **dict.fromkeys(("float64", "fp64", "double"), FLOAT64),
}


def as_bytes(array: Array) -> memoryview:
    """Return the array's bytes in C order, without a copy where it is contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def have_same_bits(first: Array, second: Array) -> bool:
    word = np.uint8 if first.nbytes % 8 else np.uint64
    return np.array_equal(np.frombuffer(as_bytes(first), word), np.frombuffer(as_bytes(second), word))
