"""torch.distributed.checkpoint: `.distcp` files of chunks, each of which is a small torch file of its own."""

from dataclasses import dataclass, replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers import torch_file
from weightsmith.formats.containers.contents import Contents, make_damage_error, make_length_error
from weightsmith.formats.containers.distributed_tensors import Piece, place_at
from weightsmith.formats.containers.state_dicts import take_state_dict
from weightsmith.formats.fsdp.metadata import Chunk, Entry, read_metadata
from weightsmith.formats.fsdp.pieces import join_pieces
from weightsmith.formats.fsdp.safetensors_shards import read_pieces
from weightsmith.formats.fsdp.saves import CHUNK_FILE, METADATA, Save
from weightsmith.formats.trainers import make_missing_error
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.storage.source import Bytes, Source
from weightsmith.tensors.stored import Stored, zeros

LONGEST_HEAD = 1 << 12  # bytes of a chunk before its values; about 700 in practice


def read(save: Save) -> Checkpoint:
    entries, advice = _read_entries(save)
    contents, chosen = _choose_tensors(save, entries)
    files = {chunk.file for name in chosen.values() for chunk in entries[name].chunks if 0 not in chunk.shape}
    if missing := sorted(files - set(save.request.folder.names)):
        raise make_missing_error(save.label, missing)
    reader = _ChunkReader(save)
    for name, stored in chosen.items():
        chunks = [chunk for chunk in entries[stored].chunks if chunk.file in files]
        held = [(chunk.file, reader.read(stored, chunk)) for chunk in chunks]
        save.weights.tensors[name] = join_pieces(stored, entries[stored].shape, held, save.label, advice)
    save.weights.leave_out_the_rest(contents, save.request.folder.name)
    return save.to_checkpoint()


def _read_entries(save: Save) -> tuple[dict[str, Entry], str]:
    """Read the metadata, or that of every rank. Also return what to advise if a tensor turns out not to be whole."""
    ranks = {int(match["rank"] or -1) for match in save.match(METADATA)}
    if not ranks:
        raise WeightsmithError(
            f"{save.label} has no .metadata, without which its .distcp files cannot be read. The file is hidden, so "
            "`cp *` leaves it behind; and it is written last, so a save that was cut off has none."
        )
    if -1 in ranks:
        return read_metadata(save.source(".metadata"), len(save.match(CHUNK_FILE))), "The save is damaged; use another."
    if missing := [f"__{rank}.metadata" for rank in range(max(ranks)) if rank not in ranks]:
        raise make_missing_error(save.label, missing)
    entries: dict[str, Entry] = {}
    for rank in sorted(ranks):
        for name, entry in read_metadata(save.source(f"__{rank}.metadata")).items():
            entries.setdefault(name, replace(entry, chunks=[])).chunks.extend(entry.chunks)
    return entries, f"Is __{max(ranks) + 1}.metadata missing, or are the files from different saves?"


def _choose_tensors(save: Save, entries: dict[str, Entry]) -> tuple[Contents, dict[str, str]]:
    """Find the model in an outline of what was saved, so that no chunk of an optimizer is opened.

    Return its outline, and the name in the metadata of each of its tensors.
    """
    outline: dict[Any, Any] = {}
    names = {}
    for name, entry in entries.items():
        inner = outline
        for key in entry.path[:-1]:
            inner = inner[key] if isinstance(inner.get(key), dict) else inner.setdefault(key, {})
            if not isinstance(inner, dict):
                raise WeightsmithError(f"In {save.label}, {name} lies inside another entry. The save is damaged.")
        inner[entry.path[-1]] = None if entry.shape is None else zeros(FLOAT32, entry.shape)
        names[id(inner[entry.path[-1]])] = name
    source = replace(next(iter(save.weights.sources.values())), label=save.label)
    contents = take_state_dict(outline, source, save.request.part)
    return contents, {name: names[id(tensor)] for name, tensor in contents.tensors.items()}


@dataclass(frozen=True)
class _Window(Source):
    """A range of a file, as a file."""

    file: Source
    start: int

    def read(self, offset: int, size: int) -> Bytes:
        return self.file.read(self.start + offset, size)


class _ChunkReader:
    """Chunks of one form start with the same bytes, so only the first is parsed, and each other costs one read."""

    def __init__(self, save: Save) -> None:
        self._save = save
        self._forms: dict[int, list[tuple[bytes, Stored]]] = {}  # by the length of the chunk
        self._safetensors: dict[str, dict[str, Piece]] = {}

    def read(self, name: str, chunk: Chunk) -> Piece:
        source = self._save.source(chunk.file)
        if chunk.is_transformed:
            raise WeightsmithError(
                f"{source.label} was compressed or encrypted by an extension, so it cannot be read in place. "
                "Convert the save with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch`."
            )
        if chunk.file not in self._safetensors:
            self._safetensors[chunk.file] = read_pieces(source) if source.head(9)[8:] == b"{" else {}
        pieces = self._safetensors[chunk.file]
        tensor = pieces[name].tensor if name in pieces else self._read_zip(source, chunk, name)
        if tensor is None or tensor.shape != chunk.shape or len(chunk.offsets) != len(chunk.shape):
            raise make_damage_error(source, f"its chunk of {name} is not the one that the metadata describes")
        return place_at(tensor, chunk.offsets)

    def _read_zip(self, source: Source, chunk: Chunk, name: str) -> Stored | None:
        if chunk.start + chunk.length > source.size:
            raise make_length_error(source, chunk.start + chunk.length)
        window = _Window(f"The chunk of {name} in {source.label}", chunk.length, source, chunk.start)
        head, forms = window.head(LONGEST_HEAD), self._forms.setdefault(chunk.length, [])
        if not (tensor := next((tensor for start, tensor in forms[-16:] if head.startswith(start)), None)):
            tensor = torch_file.load(window) if head.startswith(torch_file.ZIP_MAGIC) else None
            if not isinstance(tensor, Stored):
                return None
            if tensor.offset <= len(head) and b"data.pkl" in head[: tensor.offset]:
                forms.append((head[: tensor.offset], tensor))
        return replace(tensor, source=source, offset=chunk.start + tensor.offset)
