"""One GGUF file, written front to back."""

import io
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.container.fields import (
    ALIGNMENT,
    ALIGNMENT_KEY,
    ARRAY,
    MAGIC,
    MOST_AXES,
    NUMBERS,
    STRING,
    VERSION,
    GgufTensor,
    Metadata,
    align,
)
from weightsmith.formats.output import write_tensors
from weightsmith.storage.sink import Sink
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor

LONGEST_NAME = 63  # bytes; llama.cpp's limit for a tensor

_TAGS = {dtype: tag for tag, dtype in NUMBERS.items()}


@dataclass(frozen=True)
class GgufFile:
    name: str
    header: bytes
    tensors: Mapping[str, Tensor]

    @cached_property
    def size(self) -> int:
        return len(self.header) + sum(align(tensor.nbytes, ALIGNMENT) for tensor in self.tensors.values())

    def write(self, sink: Sink, evaluator: Evaluator) -> None:
        sink.write(self.header)
        parts: dict[str, Tensor] = {}
        for name, tensor in self.tensors.items():
            parts[name] = tensor
            if padding := -tensor.nbytes % ALIGNMENT:
                parts[f"{name}, padding"] = zeros(np.dtype(np.uint8), (padding,))
        write_tensors(parts, len(self.header), sink, evaluator)


def lay_out_file(name: str, metadata: Metadata, tensors: Mapping[str, GgufTensor]) -> GgufFile:
    keys = {key: value for key, value in metadata.items() if key != ALIGNMENT_KEY}
    header = io.BytesIO()
    header.write(MAGIC + struct.pack("<IQQ", VERSION, len(tensors), len(keys)))
    for key, value in keys.items():
        header.write(_pack_string(key))
        _write_value(header, key, value)
    offset = 0
    for tensor_name, tensor in tensors.items():
        shape = tensor.shape
        if len(tensor_name.encode()) > LONGEST_NAME or len(shape) > MOST_AXES:
            raise WeightsmithError(
                f"GGUF cannot hold {tensor_name}: a name has at most {LONGEST_NAME} bytes, "
                f"and a tensor at most {MOST_AXES} axes. Write a folder instead."
            )
        header.write(_pack_string(tensor_name))
        header.write(struct.pack(f"<I{len(shape)}QIQ", len(shape), *reversed(shape), tensor.type.id, offset))
        offset += align(tensor.data.nbytes, ALIGNMENT)
    header.write(bytes(-header.tell() % ALIGNMENT))
    limits.GGUF_HEADER.check(header.tell(), name)
    return GgufFile(name, header.getvalue(), {name: tensor.data for name, tensor in tensors.items()})


def _pack_string(text: str) -> bytes:
    data = text.encode(errors="backslashreplace")
    return len(data).to_bytes(8, "little") + data


def _write_value(header: io.BytesIO, key: str, value: Any) -> None:
    if isinstance(value, str):
        header.write(struct.pack("<I", STRING) + _pack_string(value))
    elif isinstance(value, list):
        header.write(struct.pack("<IIQ", ARRAY, STRING, len(value)))
        encoded = [text.encode(errors="backslashreplace") for text in value]
        header.writelines(
            chain.from_iterable(zip(map(struct.Struct("<Q").pack, map(len, encoded)), encoded, strict=True))
        )
    elif isinstance(value, np.ndarray):
        header.write(struct.pack("<IIQ", ARRAY, _TAGS[value.dtype], value.size) + value.tobytes())
    else:
        number = _to_numpy(key, value)
        header.write(struct.pack("<I", _TAGS[number.dtype]) + number.tobytes())


def _to_numpy(key: str, value: np.generic | float) -> np.generic:
    if isinstance(value, np.generic):
        return value
    try:
        with np.errstate(over="raise"):
            return {bool: np.bool_, int: np.uint32, float: np.float32}[type(value)](value)  # type: ignore[no-any-return]
    except (ArithmeticError, KeyError):
        raise WeightsmithError(f"GGUF cannot hold {value!r} as {key}. Correct the model's config.") from None
