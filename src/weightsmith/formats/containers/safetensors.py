"""safetensors: an 8-byte length, a JSON header, then each tensor's bytes with no gaps."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import Contents, check_shape, make_damage_error, make_length_error
from weightsmith.formats.output import write_tensors
from weightsmith.kernels.dtypes import DType
from weightsmith.storage.sink import Sink
from weightsmith.storage.source import Source, parse_json
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.tensor import Tensor

DTYPES = {
    tag: np.dtype(name)
    for tag, name in {
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        "BF16": "bfloat16",
        "BOOL": "bool",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2": "float8_e5m2",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
        "F8_E8M0": "float8_e8m0fnu",
    }.items()
}
TAGS = {dtype: tag for tag, dtype in DTYPES.items()}
METADATA = "__metadata__"
PYTORCH = {"format": "pt"}  # transformers 4 refuses a file without this metadata


def read(source: Source) -> Contents:
    length = int.from_bytes(source.head(8), "little")
    limits.HEADER.check(length, source.label)
    start = 8 + length
    if start > source.size:
        raise make_length_error(source, start)
    header = parse_json(source.read(8, length).tobytes(), f"The header of {source.label}")
    metadata = header.pop(METADATA, None) or {}
    if not isinstance(metadata, dict) or not all(isinstance(value, str) for value in metadata.values()):
        raise make_damage_error(source, "its metadata is not text")
    limits.TENSORS.check(len(header), source.label)
    end = start
    tensors: dict[str, Tensor] = {}
    forms: dict[str, tuple[DType, Shape, int]] = {}  # a model has many tensors but few forms, so each is checked once
    for first, last, name in sorted(_read_offsets(name, entry, source) for name, entry in header.items()):
        form = header[name].get("dtype"), header[name].get("shape")
        dtype, shape, size = forms.get(key := repr(form)) or forms.setdefault(key, _read_form(name, *form, source))
        if last - first != size:
            raise make_damage_error(source, f"the offsets of {name} do not fit its shape")
        if start + first != end:
            fault = "overlaps another tensor" if start + first < end else "has unused bytes before it"
            raise make_damage_error(source, f"{name} {fault}")
        tensors[name] = Stored(dtype, shape, source, end)
        end += size
    if end > source.size:
        raise make_length_error(source, end)
    if end < source.size:
        raise make_damage_error(source, f"it should have {end:,} bytes and has {source.size:,}")
    return Contents(tensors, metadata)


def _read_offsets(name: str, entry: Any, source: Source) -> tuple[int, int, str]:
    match isinstance(entry, dict) and entry.get("data_offsets"):
        case [int(first), int(last)] if 0 <= first <= last:
            return first, last, name
    raise make_damage_error(source, f"{name} has no valid offsets")


def _read_form(name: str, tag: Any, shape: Any, source: Source) -> tuple[DType, Shape, int]:
    if not isinstance(tag, str):
        raise make_damage_error(source, f"{name} has no dtype")
    if tag not in DTYPES:
        raise WeightsmithError(f"{source.label} stores {name} as {tag}, which weightsmith cannot read.")
    return DTYPES[tag], check_shape(shape, source), math.prod(shape) * DTYPES[tag].itemsize


@dataclass(frozen=True)
class SafetensorsFile:
    name: str
    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, str]

    @cached_property
    def _ordered(self) -> dict[str, Tensor]:
        """Widest elements first, which keeps every tensor aligned."""
        return dict(sorted(self.tensors.items(), key=lambda item: -item[1].dtype.itemsize))

    @cached_property
    def _header(self) -> bytes:
        header: dict[str, Any] = {METADATA: dict(self.metadata)}
        end = 0
        for name, tensor in self._ordered.items():
            if tensor.dtype not in TAGS:
                raise WeightsmithError(f"{name} is {tensor.dtype}, which safetensors cannot hold.")
            start, end = end, end + tensor.nbytes
            header[name] = {"dtype": TAGS[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > limits.HEADER.most:
            raise WeightsmithError(f"{self.name} would hold too many tensors. Give a smaller `max_shard_size`.")
        return len(text).to_bytes(8, "little") + text

    @cached_property
    def size(self) -> int:
        return len(self._header) + sum(tensor.nbytes for tensor in self.tensors.values())

    def write(self, sink: Sink, evaluator: Evaluator) -> None:
        sink.write(self._header)
        write_tensors(self._ordered, len(self._header), sink, evaluator)
