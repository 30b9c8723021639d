"""One GGUF file's header, as keys and lazy tensors."""

from typing import Any

import numpy as np

from weightsmith import limits
from weightsmith.codecs.ggml import GGML_TYPES, GgmlType
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import check_shape, make_damage_error, make_length_error
from weightsmith.formats.containers.detect import describe_impostor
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
from weightsmith.storage.reader import open_reader
from weightsmith.storage.source import COPY_CHUNK, Source
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.stored import Stored

_TYPES = {type.id: type for type in GGML_TYPES.values()}
_LONGEST_KEY = 65_535  # bytes, by the specification


class _Header:
    """Reads the fields in order. No length is believed before it is compared with the file and the limits."""

    def __init__(self, source: Source) -> None:
        self.source, self.position = source, 0
        self._read, self._strings = open_reader(source, COPY_CHUNK).read, 0
        self._end = min(source.size, limits.GGUF_HEADER.most)

    def read_bytes(self, size: int) -> bytes:
        self.position += size
        if self.position > self._end:
            if self.position > self.source.size:
                raise make_length_error(self.source, self.position)
            raise _make_limit_error(limits.GGUF_HEADER, self.source)
        return self._read(size)

    def read_count(self, width: int) -> int:
        return int.from_bytes(self.read_bytes(width), "little")

    def read_name(self) -> str:
        size = self.read_count(8)
        name = self.read_bytes(size).decode(errors="replace") if size <= _LONGEST_KEY else ""
        if not name or not name.isprintable():
            raise make_damage_error(self.source, f"the name before byte {self.position:,} is not text")
        return name

    def read_strings(self, count: int) -> list[str]:
        self._strings += count
        if self._strings > limits.GGUF_STRINGS.most:
            raise _make_limit_error(limits.GGUF_STRINGS, self.source)
        strings, read, longest = [], self.read_bytes, limits.GGUF_STRING.most
        for _ in range(count):
            if (size := int.from_bytes(read(8), "little")) > longest:
                raise _make_limit_error(limits.GGUF_STRING, self.source)
            strings.append(read(size).decode("utf-8", "replace"))
        return strings

    def read_value(self, key: str) -> Any:
        is_array = (tag := self.read_count(4)) == ARRAY
        tag, count = (self.read_count(4), self.read_count(8)) if is_array else (tag, 1)
        if tag == STRING:
            return self.read_strings(count) if is_array else self.read_strings(1)[0]
        if tag not in NUMBERS:
            fault = "is an array of arrays" if tag == ARRAY else f"has the unknown type {tag}"
            raise make_damage_error(self.source, f"the key {key} {fault}")
        values = np.frombuffer(self.read_bytes(count * NUMBERS[tag].itemsize), NUMBERS[tag])
        if values.dtype == bool:
            return values.view(np.uint8) != 0 if is_array else bool(values[0])
        return values if is_array else values[0]


def read_gguf(source: Source) -> tuple[Metadata, dict[str, GgufTensor]]:
    """Read one file's header. Its tensors stay in the file."""
    if not (head := source.head(256)).startswith(MAGIC):
        raise WeightsmithError(f"{source.label} is {describe_impostor(head, 'not a GGUF file.')}")
    header = _Header(source)
    _check_version(header.read_bytes(8)[4:], source)
    tensor_count, key_count = header.read_count(8), header.read_count(8)
    if tensor_count + key_count > limits.GGUF_ENTRIES.most:
        raise _make_limit_error(limits.GGUF_ENTRIES, source)
    metadata: Metadata = {}
    for _ in range(key_count):
        if (key := header.read_name()) in metadata:
            raise make_damage_error(source, f"it has the key {key} twice")
        metadata[key] = header.read_value(key)
    alignment = metadata.get(ALIGNMENT_KEY, np.uint32(ALIGNMENT))
    if type(alignment) is not np.uint32 or int(alignment).bit_count() != 1:
        raise make_damage_error(source, f"its {ALIGNMENT_KEY} is not a power of 2 of type u32")
    entries = [_read_entry(header) for _ in range(tensor_count)]
    return metadata, _locate_tensors(entries, header, int(alignment))


def _make_limit_error(limit: limits.Limit, source: Source) -> WeightsmithError:
    return WeightsmithError(f"{limit.refusal(source.label)} It is probably damaged: download or save it again.")


def _check_version(field: bytes, source: Source) -> None:
    if int.from_bytes(field, "big") in (2, VERSION):
        raise WeightsmithError(f"{source.label} is for big-endian machines. Use the model's little-endian file.")
    if (version := int.from_bytes(field, "little")) not in (2, VERSION):
        raise WeightsmithError(
            f"{source.label} is of GGUF version {version}, and weightsmith reads versions 2 and 3. "
            "Use the model's safetensors release."
        )


def _read_entry(header: _Header) -> tuple[str, Shape, GgmlType, int]:
    source, name = header.source, header.read_name()
    if (axes := header.read_count(4)) > MOST_AXES:
        raise make_damage_error(source, f"{name} has {axes:,} axes, and GGUF allows {MOST_AXES}")
    shape = check_shape([header.read_count(8) for _ in range(axes)][::-1], source)
    if (id := header.read_count(4)) not in _TYPES:
        raise WeightsmithError(
            f"{source.label} stores {name} as the type {id}, which weightsmith cannot read. "
            "Use a file of another type, such as Q8_0 or Q4_K_M, or the model's safetensors release."
        )
    return name, shape, _TYPES[id], header.read_count(8)


def _locate_tensors(
    entries: list[tuple[str, Shape, GgmlType, int]], header: _Header, alignment: int
) -> dict[str, GgufTensor]:
    source, end = header.source, header.position
    start = align(end, alignment)
    tensors: dict[str, GgufTensor] = {}
    for name, shape, type, offset in entries:
        if name in tensors:
            raise make_damage_error(source, f"it has the tensor {name} twice")
        if (first := start + offset) != align(end, alignment):
            fault = "overlaps another tensor" if first < end else "does not follow the tensor before it"
            raise make_damage_error(source, f"{name} {fault}")
        if not type.is_quantised:
            data = Stored(type.dtype, shape, source, first)
        elif shape and shape[-1] % type.block_values == 0:
            row_bytes = shape[-1] // type.block_values * type.block_bytes
            data = Stored(type.dtype, (*shape[:-1], row_bytes), source, first)
        else:
            raise make_damage_error(source, f"the rows of {name} are not whole {type.name} blocks")
        tensors[name], end = GgufTensor(type, data), first + data.nbytes
    if end > source.size:
        raise make_length_error(source, end)
    # With a wrong count of tensors all data would seem to start elsewhere, and only the file's length tells.
    if source.size > align(end, alignment):
        raise make_damage_error(source, f"it should have {align(end, alignment):,} bytes and has {source.size:,}")
    return tensors
