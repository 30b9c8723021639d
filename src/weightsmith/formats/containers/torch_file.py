"""Files from `torch.save`, in the zip and the legacy container, without torch."""

import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers import pickles
from weightsmith.formats.containers.contents import (
    Contents,
    are_counts,
    check_shape,
    make_damage_error,
    make_length_error,
)
from weightsmith.formats.containers.distributed_tensors import Distributed, rebuild_distributed
from weightsmith.formats.containers.pickles import Global, Opaque
from weightsmith.formats.containers.safetensors import TAGS
from weightsmith.formats.containers.state_dicts import take_state_dict
from weightsmith.kernels.dtypes import DType
from weightsmith.storage.reader import open_reader
from weightsmith.storage.source import Source
from weightsmith.tensors.stored import Stored, count_span, make_strided

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"  # after the pickle's protocol and frame

STORAGE_DTYPES = {
    f"torch.{kind}Storage": np.dtype(name)
    for kind, name in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
} | {"torch.storage.UntypedStorage": np.dtype("uint8")}
_NAMED_DTYPES = {f"torch.{dtype.name}": dtype for dtype in TAGS}


@dataclass(frozen=True)
class _Storage(pickles.Persistent):
    dtype: DType
    offset: int
    size: int


def read(source: Source, wanted: str | None = None) -> Contents:
    """Read the state dict in the file. `wanted` picks one of several."""
    contents = take_state_dict(load(source), source, wanted)
    if parts := [name for name, tensor in contents.tensors.items() if isinstance(tensor, Distributed)]:
        raise WeightsmithError(
            f"{source.label} holds only one rank's part of {abridge(parts)}. If every rank saved its own file, name "
            "their folder. Otherwise gather each tensor with `.full_tensor()`, and save again."
        )
    return contents


def load(source: Source) -> Any:
    """Load the saved object, with lazy tensors in it and inert placeholders for unknown classes."""
    return _load_zip(source) if source.head(4) == ZIP_MAGIC else _load_legacy(source)


def _load_zip(source: Source) -> Any:
    file = open_reader(source)
    try:
        members = {info.filename.partition("/")[2]: info for info in zipfile.ZipFile(file).infolist()}
    except (zipfile.BadZipFile, OSError, ValueError, OverflowError, NotImplementedError, struct.error):
        raise WeightsmithError(
            f"{source.label} is cut short or damaged: its {source.size:,} bytes do not end in a zip directory. "
            "Download or copy it again."
        ) from None
    if "data.pkl" not in members or "constants.pkl" in members:
        raise WeightsmithError(f"{source.label} is a zip archive, but not a state dict saved by torch.")

    def locate(name: str) -> tuple[int, int]:
        info = members[name]
        if info.compress_type != zipfile.ZIP_STORED:
            raise WeightsmithError(
                f"{source.label} was compressed after torch saved it, so it cannot be read in place. "
                "Load it with `torch.load` and save it again."
            )
        inside = 0 <= info.header_offset <= source.size - 30
        header = source.read(info.header_offset, 30).tobytes() if inside else b""
        if not header.startswith(ZIP_MAGIC):
            raise make_damage_error(source, f"its zip directory does not lead to {name}")
        start = info.header_offset + 30 + sum(struct.unpack("<HH", header[26:]))
        if start + info.file_size > source.size:
            raise make_length_error(source, start + info.file_size)
        return start, info.file_size

    if "byteorder" in members:
        file.seek(locate("byteorder")[0])
        if file.read(3) == b"big":
            raise _make_endian_error(source)
    file.seek(locate("data.pkl")[0])
    return _unpickle(file, source, lambda key, _: locate(f"data/{key}"))


def _load_legacy(source: Source) -> Any:
    """Read the pickle twice, first for sizes, since the data follows the pickle that describes it."""
    file = open_reader(source)
    *_, system = (pickles.load(file, source) for _ in range(3))
    if isinstance(system, dict) and system.get("little_endian") is False:
        raise _make_endian_error(source)
    start = file.tell()
    sizes: dict[str, int] = {}

    def measure(key: str, size: int) -> tuple[int, int]:
        return 0, sizes.setdefault(key, size)

    _unpickle(file, source, measure)
    keys = pickles.load(file, source)
    if not isinstance(keys, list) or not all(isinstance(key, str) and key in sizes for key in keys):
        raise make_damage_error(source, "its list of storages does not match its tensors")
    end, places = file.tell(), {}
    for key in keys:
        places[key] = (end + 8, sizes[key])  # after a count of elements
        end += 8 + sizes[key]
    if end > source.size:
        raise make_length_error(source, end)
    if end < source.size:
        raise make_damage_error(source, f"it should have {end:,} bytes and has {source.size:,}")
    file.seek(start)
    return _unpickle(file, source, lambda key, _: places[key])


def _make_endian_error(source: Source) -> WeightsmithError:
    return WeightsmithError(f"{source.label} was saved on a big-endian machine. Save it as safetensors instead.")


def _unpickle(file: Any, source: Source, locate: Callable[[str, int], tuple[int, int]]) -> Any:
    def storage(identity: Any) -> _Storage:
        _, kind, key, _, count, *view = identity
        if not isinstance(kind, Global) or not isinstance(key, str) or not are_counts([count]) or any(view):
            raise ValueError
        dtype = _look_up_dtype(kind, STORAGE_DTYPES, source)
        return _Storage(dtype, *locate(key, count * dtype.itemsize))

    def tensor(storage: _Storage, offset: Any, shape: Any, strides: Any, *rest: Any) -> Stored:
        extra = list(rest[2:])  # past requires_grad and hooks
        named = extra.pop(0) if extra and isinstance(extra[0], Global) else None
        dtype = _look_up_dtype(named, _NAMED_DTYPES, source) if named else storage.dtype
        shape = check_shape(shape, source)
        if not isinstance(storage, _Storage) or len(strides) != len(shape) or not are_counts((offset, *strides)):
            raise ValueError
        if 0 not in shape and (offset + count_span(shape, strides)) * dtype.itemsize > storage.size:
            raise make_damage_error(source, "a tensor reaches past the end of its storage")
        if any(extra):
            raise WeightsmithError(
                f"{source.label} holds a conjugated or negated view. Save it after `.resolve_conj().resolve_neg()`."
            )
        steps = tuple(stride if size > 1 else 0 for size, stride in zip(shape, strides, strict=True))
        return make_strided(dtype, shape, source, storage.offset + offset * dtype.itemsize, steps)

    def meta_tensor(*_: Any) -> None:
        raise WeightsmithError(
            f"{source.label} holds meta tensors, which have a shape but no values. "
            "The model was saved while offloaded or before it was loaded."
        )

    def with_attributes(maker: Global, kind: Any, arguments: Any, attributes: Any) -> Any:
        if kind not in (Global("torch.Tensor"), Global("torch.nn.parameter.Parameter")):
            subclass = Opaque(kind, arguments, attributes)  # whose storage need not hold its values
            return rebuild_distributed(subclass, source) or subclass
        return rebuilders[maker.name](*arguments)

    rebuilders: dict[str, Callable[..., Any]] = {
        **{f"torch._utils._rebuild_tensor{version}": tensor for version in ("", "_v2", "_v3")},
        **{f"torch._utils._rebuild_parameter{form}": lambda data, *_: data for form in ("", "_with_state")},
        "torch._utils._rebuild_meta_tensor_no_storage": meta_tensor,
    }
    others: dict[str, Callable[..., Any]] = {
        "torch._tensor._rebuild_from_type_v2": with_attributes,
        "torch.Size": lambda sizes: sizes,
    }
    return pickles.load(file, source, rebuilders | others, storage)


def _look_up_dtype(kind: Global, table: dict[str, DType], source: Source) -> DType:
    if kind.name not in table:
        raise WeightsmithError(f"{source.label} stores {kind.name} data, which weightsmith cannot read.")
    return table[kind.name]
