"""An exact delta as files, each written front to back with its table and index last."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import zstandard

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.safetensors import TAGS
from weightsmith.formats.delta import MAGIC, STEM, SUFFIX, schema
from weightsmith.formats.delta.paths import check_side_files, choose_version
from weightsmith.formats.output import OutputFile, sort_naturally, split_into_shards
from weightsmith.formats.record import describe_history
from weightsmith.storage.sink import Sink
from weightsmith.storage.source import Source
from weightsmith.tensors.boxes import Box, Grid
from weightsmith.tensors.chunks import hash_content
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.exact_delta import Chunk, ExactDelta

SIDE_FILE_LEVEL = 6


@dataclass(frozen=True)
class DeltaFile:
    name: str
    version: int
    index: bytes = field(repr=False)
    chunk_elements: int
    tensors: Mapping[str, ExactDelta]  # in the order of the index, as the side files are
    files: Mapping[str, Source]

    @cached_property
    def size(self) -> int:
        """The size if nothing compresses."""
        chunks = sum(len(tensor.grid) for tensor in self.tensors.values())
        chunks += sum(len(self._make_grid(file)) for file in self.files.values())
        data = sum(tensor.nbytes for tensor in self.tensors.values()) + sum(f.size for f in self.files.values())
        overhead = chunks * (schema.ROW.size + schema.bound_payload(0)) + schema.HEADER.size + schema.FOOTER.size
        return schema.bound_payload(data) + overhead + len(self.index)

    def write(self, sink: Sink, evaluator: Evaluator) -> None:
        sink.write(schema.HEADER.pack(MAGIC, self.version))
        table = bytearray()
        for payload, base_hash, target_hash in self._encode_chunks(evaluator.uncounted):
            sink.write(payload)
            table += schema.ROW.pack(len(payload), hash_content(payload), base_hash, target_hash)
        ending = bytes(table) + self.index
        sink.write(ending + schema.FOOTER.pack(len(table), len(self.index), hash_content(ending), MAGIC))

    def _encode_chunks(self, evaluator: Evaluator) -> Iterator[Chunk]:
        def encode(name: str, box: Box, worker: Evaluator) -> Chunk:
            return self.tensors[name].read_chunk(self.tensors[name].grid.find_chunks(box)[0], worker)

        groups = {name: [tensor] for name, tensor in self.tensors.items() if tensor.size}
        yield from (chunk for _, _, chunk in evaluator.map_tiles(encode, groups, self.chunk_elements))
        pieces = ((file, index) for file in self.files.values() for index in range(len(self._make_grid(file))))
        yield from evaluator.map(self._compress, pieces)

    def _make_grid(self, file: Source) -> Grid:
        return Grid((file.size,), self.chunk_elements)

    def _compress(self, piece: tuple[Source, int], _: Evaluator) -> Chunk:
        file, index = piece
        (span,) = self._make_grid(file).locate(index)
        data = file.read(span.start, span.stop - span.start)
        return Chunk(zstandard.compress(data.data, SIDE_FILE_LEVEL), hash_content(b""), hash_content(data))


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    version = choose_version(checkpoint.files)
    check_side_files(checkpoint.files, checkpoint.label, version)
    names: dict[ExactDelta, list[str]] = {}
    for name, tensor in sort_naturally(checkpoint.tensors).items():
        if not isinstance(tensor, ExactDelta):
            raise WeightsmithError("An exact delta keeps the target's dtypes. Give `dtype` when you apply it.")
        if tensor.dtype not in TAGS:
            raise WeightsmithError(f"{name} is {tensor.dtype}, which a delta cannot hold.")
        names.setdefault(tensor, []).append(name)
    unique = {shared[0]: tensor for tensor, shared in names.items()}
    info = checkpoint.delta
    assert info
    groups = split_into_shards(unique, max_shard_size)
    identity = _identify(checkpoint, unique) if len(groups) > 1 else ""

    def make_part(number: int, tensors: dict[str, ExactDelta]) -> DeltaFile:
        files = dict(sorted(checkpoint.files.items())) if number == 1 else {}
        index = schema.Index(
            part=number,
            parts=len(groups),
            id=identity,
            base=str(info.base),
            layout="paddle" if info.layout == "paddle" else "huggingface",
            chunk_elements=next(iter(tensors.values())).grid.elements,
            tensors=[_make_entry(names[tensor], tensor) for tensor in tensors.values()],
            files=[schema.FileEntry(name=name, size=file.size) for name, file in files.items()],
        )
        numbering = f"-{number:05}-of-{len(groups):05}" if len(groups) > 1 else ""
        text = json.dumps(index.model_dump(), separators=(",", ":")).encode()
        return DeltaFile(STEM + numbering + SUFFIX, version, text, index.chunk_elements, tensors, files)

    return [make_part(number, {name: unique[name] for name in group}) for number, group in enumerate(groups, 1)]


def _make_entry(names: list[str], tensor: ExactDelta) -> schema.TensorEntry:
    base = tensor.reference and schema.BaseEntry(
        name=tensor.reference.name, dtype=TAGS[tensor.reference.dtype], shape=list(tensor.reference.shape)
    )
    return schema.TensorEntry(names=names, dtype=TAGS[tensor.dtype], shape=list(tensor.shape), base=base)


def _identify(checkpoint: Checkpoint, tensors: Mapping[str, ExactDelta]) -> str:
    """Make an id that tells two releases' parts apart. It comes from samples, since each part is written alone."""
    history = json.dumps(describe_history(checkpoint.history)["history"]).encode()
    return hash_content(history + b"".join(hash_content(tensor.read_sample()) for tensor in tensors.values())).hex()
