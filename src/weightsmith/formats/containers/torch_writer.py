"""Writing what `torch.save` would, front to back and without torch: a pickle and its storages in a zip."""

import pickle
import struct
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby

from zlib_ng.zlib_ng import crc32  # the standard library's would take longer than the disk

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.torch_file import STORAGE_DTYPES, ZIP_MAGIC
from weightsmith.storage.sink import Sink
from weightsmith.tensors.boxes import c_strides
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor

ALIGNMENT = 64  # of each member's data, so that `mmap=True` gives aligned tensors

_STORAGES = {dtype: name for name, dtype in STORAGE_DTYPES.items() if not name.endswith("UntypedStorage")}
_ZIP64, _HAS_DESCRIPTOR, _FIRST_OF_1980, _SEE_ZIP64 = 45, 8, 0x21, 0xFFFFFFFF


@dataclass(frozen=True)
class TorchFile:
    """A flat dict of tensors, integers and None."""

    name: str
    contents: Mapping[str, Tensor | int | None]

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return {key: value for key, value in self.contents.items() if isinstance(value, Tensor)}

    @cached_property
    def _preamble(self) -> dict[str, bytes]:
        numbers = {key: number for number, key in enumerate(self.tensors)}
        items = (
            _pickle_text(key)
            + (_pickle_tensor(key, value, numbers[key]) if isinstance(value, Tensor) else _pickle_number(value))
            for key, value in self.contents.items()
        )
        state = pickle.EMPTY_DICT + pickle.MARK + b"".join(items) + pickle.SETITEMS
        return {"data.pkl": pickle.PROTO + b"\2" + state + pickle.STOP, "byteorder": b"little", "version": b"3\n"}

    @cached_property
    def _members(self) -> list["_ZipMember"]:
        sizes = {name: len(data) for name, data in self._preamble.items()}
        sizes |= {f"data/{number}": tensor.nbytes for number, tensor in enumerate(self.tensors.values())}
        members: list[_ZipMember] = []
        for name, size in sizes.items():
            members.append(_ZipMember(f"archive/{name}".encode(), size, members[-1].end if members else 0))
        return members

    @cached_property
    def size(self) -> int:
        return self._members[-1].end + len(_pack_directory(self._members, [0] * len(self._members)))

    def write(self, sink: Sink, evaluator: Evaluator) -> None:
        runs = groupby(evaluator.stream_bytes(self.tensors), lambda pair: pair[0])
        storages = ((data for _, data in run) for _, run in runs)
        bodies: Iterator[Iterable[bytes | memoryview]] = chain(([data] for data in self._preamble.values()), storages)
        checksums = []
        for member, chunks in zip(self._members, bodies, strict=True):
            sink.write(member.header)
            checksum = 0
            for chunk in chunks:
                checksum = crc32(chunk, checksum)
                sink.write(chunk)
            sink.write(member.pack_descriptor(checksum))
            checksums.append(checksum)
        sink.write(_pack_directory(self._members, checksums))


def _pickle_tensor(key: str, tensor: Tensor, number: int) -> bytes:
    if tensor.dtype not in _STORAGES:
        raise WeightsmithError(f"{key} is {tensor.dtype}, which weightsmith cannot write for torch. Give `dtype`.")
    kind = _pickle_global(_STORAGES[tensor.dtype])
    storage = _pickle_tuple(
        [_pickle_text("storage"), kind, _pickle_text(str(number)), _pickle_text("cpu"), _pickle_number(tensor.size)]
    )
    shape, strides = (_pickle_tuple(map(_pickle_number, sizes)) for sizes in (tensor.shape, c_strides(tensor.shape)))
    no_hooks = _pickle_call("collections.OrderedDict", [])
    arguments = [storage + pickle.BINPERSID, _pickle_number(0), shape, strides, pickle.NEWFALSE, no_hooks]
    return _pickle_call("torch._utils._rebuild_tensor_v2", arguments)


def _pickle_call(function: str, arguments: Iterable[bytes]) -> bytes:
    return _pickle_global(function) + _pickle_tuple(arguments) + pickle.REDUCE


def _pickle_global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _pickle_tuple(items: Iterable[bytes]) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _pickle_text(text: str) -> bytes:
    data = text.encode(errors="surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(data)) + data


def _pickle_number(number: int | None) -> bytes:
    return pickle.NONE if number is None else pickle.LONG1 + struct.pack("<Bq", 8, number)


@dataclass(frozen=True)
class _ZipMember:
    """Always in the 64-bit form, so that small files take the same path as huge ones.

    `zipfile` would not do: it cannot tell the size beforehand, and it seals an unfinished file.
    """

    name: bytes
    size: int
    start: int

    def _pack_fields(self, checksum: int, extra: bytes) -> bytes:
        form = (_ZIP64, _HAS_DESCRIPTOR, 0, 0, _FIRST_OF_1980)
        return struct.pack("<5H3I2H", *form, checksum, _SEE_ZIP64, _SEE_ZIP64, len(self.name), len(extra))

    @property
    def header(self) -> bytes:
        extra = struct.pack("<2H2Q", 1, 16, self.size, self.size) + b"FB"  # torch's tag for padding
        padding = -(self.start + 30 + len(self.name) + len(extra) + 2) % ALIGNMENT
        extra += struct.pack("<H", padding) + bytes(padding)
        return ZIP_MAGIC + self._pack_fields(0, extra) + self.name + extra

    def pack_descriptor(self, checksum: int) -> bytes:
        return b"PK\7\x08" + struct.pack("<I2Q", checksum, self.size, self.size)

    def pack_directory_entry(self, checksum: int) -> bytes:
        extra = struct.pack("<2H3Q", 1, 24, self.size, self.size, self.start)
        place = struct.pack("<3H2I", 0, 0, 0, 0, _SEE_ZIP64)
        return b"PK\1\2" + struct.pack("<H", _ZIP64) + self._pack_fields(checksum, extra) + place + self.name + extra

    @property
    def end(self) -> int:
        return self.start + len(self.header) + self.size + len(self.pack_descriptor(0))


def _pack_directory(members: list[_ZipMember], checksums: list[int]) -> bytes:
    entries = b"".join(map(_ZipMember.pack_directory_entry, members, checksums))
    count, start = len(members), members[-1].end
    return (
        entries
        + struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, _ZIP64, _ZIP64, 0, 0, count, count, len(entries), start)
        + struct.pack("<4sIQI", b"PK\6\7", 0, start + len(entries), 1)
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _SEE_ZIP64, _SEE_ZIP64, 0)
    )
