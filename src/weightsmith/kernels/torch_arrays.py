"""Between NumPy's arrays and torch's tensors. They go as integers, since neither takes the other's bfloat16."""

from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array, DType


def to_torch_dtype(dtype: DType) -> Any:
    import torch

    return getattr(torch, dtype.name)


def from_torch_dtype(dtype: Any) -> DType:
    try:
        return np.dtype(str(dtype).removeprefix("torch."))
    except TypeError:
        raise WeightsmithError(f"{dtype} is not supported. Convert the tensors to a plain dtype first.") from None


def to_torch(array: Array) -> Any:
    """Return a tensor on the CPU, which shares the array's memory where torch allows it."""
    import torch

    if min(array.strides, default=0) < 0 or not (array.flags.writeable and array.flags.aligned):
        array = array.copy()  # torch takes none of these
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(to_torch_dtype(array.dtype))


def from_torch(tensor: Any) -> Array:
    """Return an array, which shares the tensor's memory if that is contiguous and on the CPU."""
    dtype = from_torch_dtype(tensor.dtype)
    integers = tensor.detach().contiguous().view(to_torch_dtype(np.dtype(f"i{dtype.itemsize}")))
    return np.asarray(integers.cpu().numpy()).view(dtype)


def to_array(values: Any) -> Array:
    """Return a torch tensor, or anything that NumPy takes, as an array."""
    return from_torch(values) if hasattr(values, "detach") else np.asarray(values)
