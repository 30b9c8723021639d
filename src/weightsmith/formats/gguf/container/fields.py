"""What a GGUF file holds, and the constants that reading and writing share."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.codecs.ggml import GgmlType
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor

# Values are str, bool, NumPy scalars, NumPy vectors or lists of str. An int is written as u32 and a float as f32.
Metadata = dict[str, Any]

MAGIC = b"GGUF"
VERSION = 3
ALIGNMENT_KEY, ALIGNMENT = "general.alignment", 32
MOST_AXES = 4

STRING, ARRAY = 8, 9
NUMBERS = {
    tag: np.dtype(code)
    for tag, code in enumerate(("u1", "i1", "<u2", "<i2", "<u4", "<i4", "<f4", "?", "", "", "<u8", "<i8", "<f8"))
    if code
}


@dataclass(frozen=True)
class GgufTensor:
    """`data` is the tensor as it is stored: for a block type, the bytes of each row."""

    type: GgmlType
    data: Tensor

    @property
    def shape(self) -> Shape:
        """The shape of the values."""
        if self.type.block_values == 1:
            return self.data.shape
        *leading, row_bytes = self.data.shape
        return (*leading, row_bytes // self.type.block_bytes * self.type.block_values)


def align(size: int, alignment: int) -> int:
    return size + -size % alignment
