"""An exact delta as a checkpoint, from the tables and indexes alone."""

import itertools
import math
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from weightsmith import limits
from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.contents import Contents, check_shape, make_damage_error
from weightsmith.formats.containers.detect import describe_impostor
from weightsmith.formats.containers.safetensors import DTYPES, METADATA
from weightsmith.formats.delta import MAGIC, SUFFIX, schema
from weightsmith.formats.delta.paths import check_side_files
from weightsmith.formats.file_roles import Rule, SortedFiles
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.shards import SHARD, read_weights
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import Bytes, Folder, Source, parse_json
from weightsmith.tensors.boxes import Grid
from weightsmith.tensors.chunks import hash_content
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.exact_delta import BaseTensor, Chunk, ExactDelta, decompress
from weightsmith.tensors.graph import Node
from weightsmith.tensors.stored import Stored


@dataclass(frozen=True)
class Payloads(Node):
    """The chunks of one tensor or side file."""

    name: str
    data: Stored  # all of the payloads, as a node, so that remote ones are fetched ahead
    rows: bytes = field(repr=False)

    @cached_property
    def edges(self) -> list[int]:
        return list(itertools.accumulate((row[0] for row in schema.ROW.iter_unpack(self.rows)), initial=0))

    @property
    def complaint(self) -> str:
        return str(make_damage_error(self.data.source, f"the data for {self.name} does not match its hash"))

    def read_chunk(self, index: int, evaluator: Evaluator) -> Chunk:
        _, payload_hash, base_hash, target_hash = schema.ROW.unpack_from(self.rows, index * schema.ROW.size)
        payload = self.data.read((slice(*self.edges[index : index + 2]),), evaluator=evaluator).tobytes()
        if hash_content(payload) != payload_hash:
            raise WeightsmithError(self.complaint)
        return Chunk(payload, base_hash, target_hash)


@dataclass(frozen=True)
class StoredDelta(ExactDelta):
    payloads: Payloads

    @property
    def computed(self) -> bool:
        return self.payloads.data.size > 0

    def read_chunk(self, index: int, evaluator: Evaluator) -> Chunk:
        return self.payloads.read_chunk(index, evaluator)

    def read_sample(self) -> bytes:
        return self.payloads.rows


@dataclass(frozen=True)
class PackedFile(Source):
    step: int
    payloads: Payloads

    @property
    def identity(self) -> str:
        return hash_content(self.payloads.rows).hex()

    def read(self, offset: int, size: int) -> Bytes:
        indices = range(offset // self.step, -(-(offset + size) // self.step))
        return np.frombuffer(b"".join(map(self._unpack, indices)), np.uint8, size, offset % self.step).copy()

    def _unpack(self, index: int) -> bytes:
        chunk, complaint = self.payloads.read_chunk(index, SERIAL), self.payloads.complaint
        data = decompress(chunk.payload, min(self.step, self.size - index * self.step), complaint)
        if hash_content(data) != chunk.target_hash:
            raise WeightsmithError(complaint)
        return data


class Part:
    """One file of a delta. Every byte of it is covered by a hash, or has only one valid value."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._table, self.index, end = _read_ending(source)
        self.version: int = schema.HEADER.unpack(source.head(schema.HEADER.size))[1]
        self._offset, self._row = schema.HEADER.size, 0
        self.tensors = [item for entry in self.index.tensors for item in self._read_tensor(entry)]
        self.files = [(entry.name, self._read_file(entry)) for entry in self.index.files]
        if self._offset != end or self._row != len(self._table):
            raise make_damage_error(source, "bytes were added to it or lost")

    def _read_tensor(self, entry: schema.TensorEntry) -> list[tuple[str, StoredDelta]]:
        name, dtype, shape = entry.names[0], DTYPES[entry.dtype], check_shape(entry.shape, self.source)
        base = entry.base
        reference = BaseTensor(base.name, DTYPES[base.dtype], tuple(base.shape)) if base else None
        if METADATA in entry.names or (reference and not reference.can_predict(dtype, shape)):
            raise make_damage_error(self.source, f"the entry for {name} is not valid")
        grid = Grid(shape, self.index.chunk_elements)
        tensor = StoredDelta(dtype, shape, grid, reference, self._take(name, grid, dtype.itemsize))
        return [(name, tensor) for name in entry.names]

    def _read_file(self, entry: schema.FileEntry) -> PackedFile:
        grid = Grid((entry.size,), self.index.chunk_elements)
        label = f"{entry.name} in {self.source.label}"
        return PackedFile(label, entry.size, grid.elements, self._take(entry.name, grid, 1))

    def _take(self, name: str, grid: Grid, width: int) -> Payloads:
        start, self._row = self._row, self._row + len(grid) * schema.ROW.size
        rows = self._table[start : self._row]
        largest = schema.bound_payload(width * min(grid.elements, math.prod(grid.shape)))
        sizes = [row[0] for row in schema.ROW.iter_unpack(rows)]
        if self._row > len(self._table) or any(size > largest for size in sizes):
            raise make_damage_error(self.source, f"the chunks of {name} do not fit its size")
        data = Stored(DTYPES["U8"], (sum(sizes),), self.source, self._offset)
        self._offset += data.size
        return Payloads(name, data, rows)


def _read_ending(source: Source) -> tuple[bytes, schema.Index, int]:
    """Read the table, the index, and where the payloads end."""
    head, footer = source.head(256), source.size - schema.FOOTER.size
    if not head or not MAGIC.startswith(head[: len(MAGIC)]):
        if head[:1] in (b"", b"\0", b"v", b"<", b"{"):
            raise WeightsmithError(f"{source.label} is {describe_impostor(head)}")
        raise make_damage_error(source, "it does not start as a delta does")
    cut_short = WeightsmithError(f"{source.label} is cut short, or its end is damaged. Download or copy it again.")
    if footer < schema.HEADER.size:
        raise cut_short
    if (version := schema.HEADER.unpack_from(head)[1]) not in schema.VERSIONS:
        raise WeightsmithError(
            f"{source.label} has format version {version}. Upgrade weightsmith; if that fails, the file is damaged."
        )
    table_size, index_size, digest, magic = schema.FOOTER.unpack(source.read(footer, schema.FOOTER.size).data)
    size = table_size + index_size
    if magic != MAGIC or table_size % schema.ROW.size or size > footer - schema.HEADER.size:
        raise cut_short
    where = f"The index of {source.label}"
    limits.JSON_FILE.check(size, where)
    ending = source.read(footer - size, size).tobytes()
    if hash_content(ending) != digest:
        raise make_damage_error(source, "its index does not match its hash")
    index = schema.parse(schema.Index, parse_json(ending[table_size:], where), where)
    return ending[:table_size], index, footer - size


def read(request: Request) -> Checkpoint:
    folder, parts = request.folder, []

    def read_part(source: Source) -> Contents:
        parts.append(Part(source))
        return Contents(dict(parts[-1].tensors))

    weights = read_weights(folder, request.entry or _find_entry(folder), read_part)
    others = {name: Rule("not part of the delta") for name in folder.names if name not in weights.sources}
    checkpoint = assemble(
        request, weights, None if request.entry else SortedFiles(left_out=others), Kind.EXACT_DELTA, "delta"
    )
    _check_parts(parts, checkpoint.label)
    files = [file for part in parts for file in part.files]
    check_side_files([name for name, _ in files], checkpoint.label, min(part.version for part in parts))
    info = DeltaInfo(base=parts[0].index.base, layout=parts[0].index.layout)
    return replace(checkpoint, files=SideFiles(dict(files)), delta=info, verbatim=True)


def _find_entry(folder: Folder) -> str:
    found = (name for name in folder.names if name.endswith(SUFFIX) and "/" not in name and name[0] != ".")
    deltas = {(shard["stem"],) if (shard := SHARD.fullmatch(name)) else name: name for name in found}
    if len(deltas) > 1:
        raise WeightsmithError(f"{folder.label} holds several deltas: {abridge(deltas.values())}. Name one file.")
    return next(iter(deltas.values()))


def _check_parts(parts: list[Part], label: str) -> None:
    indexes = [part.index for part in parts]
    if len({(index.id, index.parts, index.base, index.layout, index.chunk_elements) for index in indexes}) > 1:
        raise WeightsmithError(f"{label} mixes the parts of different deltas. Download all of them again.")
    if len(parts) != indexes[0].parts or {index.part for index in indexes} != set(range(1, len(parts) + 1)):
        raise WeightsmithError(
            f"{label} does not have each of the {indexes[0].parts} parts of the delta. "
            "Put all of them in one folder, under their own names."
        )
    names = Counter(name for part in parts for name, _ in part.tensors)
    if twice := [name for name, count in names.items() if count > 1]:
        raise make_damage_error(parts[0].source, f"it lists {abridge(twice)} twice")
