"""Files from `paddle.save`, without Paddle: one pickle of NumPy arrays, with their data inside it."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers import pickles
from weightsmith.formats.containers.contents import Contents, check_shape, make_damage_error
from weightsmith.formats.containers.pickles import Blob, Global, Opaque
from weightsmith.kernels.dtypes import BFLOAT16, DType
from weightsmith.storage.reader import open_reader
from weightsmith.storage.source import Bytes, Source, memory_file
from weightsmith.tensors.boxes import c_strides
from weightsmith.tensors.stored import Stored, make_strided
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, reshape

SUFFIX = ".pdparams"
LONGEST_INLINE = 1 << 10  # bytes: room for any name, while an adapter's many small arrays stay in the file
TEXT_CHUNK = 1 << 16

_INTERNAL_NAMES, _SLICED = "StructuredToParameterName@@", "UnpackBigParamInfor@@"
_ARRAY_MAKERS = [Global(f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
_CODES = ("f2", "f4", "f8", "i1", "i2", "i4", "i8", "u1", "b1", "c8")
_DTYPES = {code: np.dtype(code) for code in _CODES} | {"u2": BFLOAT16}  # NumPy has no bfloat16, Paddle no uint16


def read(source: Source) -> Contents:
    file = open_reader(source)
    entries = pickles.load(file, source, longest_inline=LONGEST_INLINE)
    if file.tell() < source.size:
        raise make_damage_error(source, f"it should have {file.tell():,} bytes and has {source.size:,}")
    if not isinstance(entries, dict):
        raise WeightsmithError(f"{source.label} is not a state dict. Save `model.state_dict()` with `paddle.save`.")
    limits.TENSORS.check(len(entries), source.label)
    entries.pop(_INTERNAL_NAMES, None)
    sliced = entries.pop(_SLICED, {})
    try:
        arrays = {key: found for key in entries if isinstance(key, str) and (found := _find_array(entries[key]))}
        tensors: dict[str, Tensor] = {name: _build_tensor(array, source) for name, array in arrays.items()}
        for name, layout in sliced.items():
            parts = [tensors.pop(part) for part in layout["slices"]]
            tensors[_require_text(name)] = _join_slices(parts, check_shape(layout["OriginShape"], source))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise make_damage_error(source, "it holds an array whose parts do not fit together") from None
    others = {key: entry for key, entry in entries.items() if key not in arrays}
    names = [key for key in others if isinstance(key, str)]
    if any(_holds_data(inner) for inner in pickles.walk(others, source)):
        raise WeightsmithError(
            f"{source.label} keeps arrays inside other objects ({abridge(names)}), so it is not a plain state dict. "
            "Save `model.state_dict()` with `paddle.save`."
        )
    return Contents(tensors, ignored=names)


def _find_array(entry: Any) -> Opaque | None:
    """Return the array in an entry. Beside other values, Paddle wraps each as `tuple((internal name, array))`."""
    match entry:
        case Opaque(maker=Global("builtins.tuple"), arguments=[[str(), inner]]) | [str(), inner]:
            entry = inner
    return entry if isinstance(entry, Opaque) and entry.maker in _ARRAY_MAKERS else None


def _holds_data(value: Any) -> bool:
    name = value.maker.name if isinstance(value, Opaque) and isinstance(value.maker, Global) else ""
    return name.endswith(("._reconstruct", "._frombuffer")) or name.startswith("torch.")


def _require_text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _build_tensor(array: Opaque, source: Source) -> Stored:
    _version, shape, described, in_fortran_order, data = array.state
    dtype, shape = _read_dtype(described, source), check_shape(shape, source)
    strides = c_strides(shape[::-1])[::-1] if in_fortran_order else c_strides(shape)
    return make_strided(dtype, shape, *_locate_data(data, math.prod(shape) * dtype.itemsize, source), strides)


def _read_dtype(described: Opaque, source: Source) -> DType:
    code, byte_order = _require_text(described.arguments[0]), _require_text(described.state[1])
    if code not in _DTYPES or byte_order not in ("<", "|"):
        raise WeightsmithError(f"{source.label} stores an array as {byte_order}{code}, which weightsmith cannot read.")
    return _DTYPES[code]


def _locate_data(data: Any, size: int, source: Source) -> tuple[Source, int]:
    """Find where an array's bytes are. Protocol 2 has no bytes, so there they are text to be encoded as Latin-1."""
    match data:
        case Opaque(maker=Global("_codecs.encode"), arguments=[Blob(is_text=True) as text, "latin1"]):
            if size <= text.size <= 2 * size:
                return Latin1Text(source.label, size, source, text), 0
        case Opaque(maker=Global("_codecs.encode"), arguments=[str() as short, "latin1"]):
            return _locate_data(_encode_latin1(short), size, source)
        case Opaque(maker=Global("builtins.bytes"), arguments=[]):
            return _locate_data(b"", size, source)
        case Blob(is_text=False) if data.size == size:
            return source, data.offset
        case bytes() if len(data) == size:
            return memory_file(source.label, data), 0
    raise ValueError


@lru_cache(maxsize=1024)
def _encode_latin1(text: str) -> bytes:
    """Encode a string once, since a pickle can refer to it any number of times."""
    return text.encode("latin-1")


def _join_slices(parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    flat = all(len(part.shape) == 1 and part.dtype == parts[0].dtype for part in parts)
    if not flat or sum(part.size for part in parts) != math.prod(shape):
        raise ValueError
    return reshape(concatenate(parts), shape)


@dataclass(frozen=True)
class Latin1Text(Source):
    """Bytes that lie in a file as UTF-8 text, one or two bytes for each. The first read indexes them."""

    file: Source
    text: Blob

    @cached_property
    def _starts(self) -> list[int]:
        starts = [0]
        for index in range(math.ceil(self.text.size / TEXT_CHUNK)):
            starts.append(starts[-1] + len(self._read_chunk(index)))
        if starts[-1] != self.size:
            raise make_damage_error(self.file, "an array's data does not fit its shape")
        return starts

    def _read_chunk(self, index: int) -> bytes:
        """Decode the characters that start in one stretch of the file."""
        start = index * TEXT_CHUNK
        data = self.file.read(self.text.offset + start, min(TEXT_CHUNK + 1, self.text.size - start)).tobytes()
        first, last = (at + (b"\x80" <= data[at : at + 1] < b"\xc0") for at in (0, TEXT_CHUNK))
        try:
            return data[first:last].decode().encode("latin-1")
        except UnicodeError:
            raise make_damage_error(self.file, "an array's data is not Latin-1 text") from None

    def read(self, offset: int, size: int) -> Bytes:
        first, last = (bisect_right(self._starts, at) - 1 for at in (offset, offset + size - 1))
        data = b"".join(map(self._read_chunk, range(first, last + 1)))
        return np.frombuffer(data, np.uint8, size, offset - self._starts[first]).copy()
