"""Lazy tensors to and from ggml's types."""

from weightsmith.codecs.blockwise import Decoded, Encoded, along_rows
from weightsmith.codecs.ggml.layouts import LAYOUTS, dequantise
from weightsmith.codecs.ggml.quantisers import quantise
from weightsmith.codecs.ggml.types import GgmlType
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT16, FLOAT32, Array
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, without_casts


def encode(tensor: Tensor, type: GgmlType, importance: Array | None = None) -> Tensor:
    """Give the tensor as it is stored. `importance` weighs each column's error, with one row for each expert."""
    if not type.is_quantised:
        return cast(tensor, type.dtype)
    if isinstance(inner := without_casts(tensor), Decoded) and inner.arguments == (type.name,):
        return inner.sources[0][0]  # quantising again could only add error
    *leading, columns = tensor.shape
    blocks, rest = divmod(columns, type.block_values)
    assert not rest, f"rows of {columns} are not whole {type.name} blocks"
    # The unit is a row, since some types weigh a value against its row's mean square.
    sources, row_bytes = [(tensor, along_rows(tensor, columns))], blocks * type.block_bytes
    if importance is not None:
        weights = constant(importance.astype(FLOAT32).reshape(*leading[:-1], 1, columns))
        sources.append((weights, along_rows(tensor, columns)))
    return Encoded(type.dtype, (*leading, row_bytes), along_rows(tensor, row_bytes), tuple(sources), quantise, (type,))


def decode(stored: Tensor, type: GgmlType) -> Tensor:
    """Give the values, to be stored as float16 like a block's scales. A type with no decoder is refused when read."""
    if not type.is_quantised:
        return stored
    shape = (*stored.shape[:-1], stored.shape[-1] // type.block_bytes * type.block_values)
    block, sources = along_rows(stored, type.block_values), ((stored, along_rows(stored, type.block_bytes)),)
    return Decoded(
        FLOAT16, shape, block, sources, dequantise if type.name in LAYOUTS else _refuse, (type.name,), type.name
    )


def _refuse(name: str, _: Array) -> Array:
    raise WeightsmithError(
        f"weightsmith cannot read the values of GGUF's type {name}. Use a file of another type, such as Q8_0 or "
        "Q4_K_M, or the model's safetensors release."
    )
