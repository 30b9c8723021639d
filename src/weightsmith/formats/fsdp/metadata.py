"""The `.metadata` of torch.distributed.checkpoint: every entry of the state dict, and where its chunks are."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from weightsmith import limits
from weightsmith.formats.containers import pickles
from weightsmith.formats.containers.contents import are_counts, check_shape, make_damage_error
from weightsmith.formats.containers.pickles import Opaque
from weightsmith.storage.reader import open_reader
from weightsmith.storage.source import Source
from weightsmith.tensors.boxes import Shape

STEPS_PER_CHUNK, STEPS_PER_FILE = 100, 500_000  # of the pickle; a chunk takes about 70


class Chunk(NamedTuple):
    offsets: Shape
    shape: Shape
    file: str
    start: int
    length: int
    is_transformed: bool  # compressed or encrypted by an extension


@dataclass
class Entry:
    path: tuple[Any, ...]  # its keys in the nested dicts that were saved
    shape: Shape | None  # None for what is not a tensor
    chunks: list[Chunk] = field(default_factory=list)


def read_metadata(source: Source, files: int = 1) -> dict[str, Entry]:
    """Read the description of that many files of chunks. It grows with the job, and so does its limit."""
    steps = min(max(limits.PICKLE_STEPS.most, files * STEPS_PER_FILE), limits.CHUNKS.most * STEPS_PER_CHUNK)
    limit = limits.PICKLE_STEPS._replace(most=steps)
    metadata = pickles.load(open_reader(source), source, {"torch.Size": lambda sizes: sizes}, steps=limit)
    try:
        return _list_entries(metadata.state, source)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise make_damage_error(source, "it does not describe a distributed checkpoint") from None


def _list_entries(metadata: dict[str, Any], source: Source) -> dict[str, Entry]:
    described, paths = metadata["state_dict_metadata"], metadata.get("planner_data")
    limits.TENSORS.check(len(described), source.label)
    places = {_identify_chunk(index): place.state for index, place in metadata["storage_data"].items()}
    entries, chunks = {}, 0
    for name, description in described.items():
        path = paths.get(name, (name,)) if isinstance(paths, dict) else (name,)
        limits.PICKLE_NESTING.check(len(path), source.label)
        if not (isinstance(name, str) and path and all(isinstance(key, str) or are_counts([key]) for key in path)):
            raise ValueError
        if not description.name.endswith(".TensorStorageMetadata"):
            entries[name] = Entry(tuple(path), None)
            continue
        entry = entries[name] = Entry(tuple(path), check_shape(description["size"], source))
        limits.CHUNKS.check(chunks := chunks + len(description["chunks"]), source.label)
        for chunk in description["chunks"]:
            offsets, shape = (check_shape(chunk[key], source) for key in ("offsets", "sizes"))
            if place := places.get((name, offsets)):  # without it, the chunk is found missing when they are joined
                file, start, length = place["relative_path"], place["offset"], place["length"]
                if not isinstance(file, str) or not are_counts((start, length)):
                    raise ValueError
                is_transformed = bool(place.get("transform_descriptors"))
                entry.chunks.append(Chunk(offsets, shape, file, start, length, is_transformed))
    return entries


def _identify_chunk(index: Opaque) -> tuple[str, Shape | None]:
    name, offsets = index["fqn"], index.state.get("offset")
    if not isinstance(name, str):
        raise ValueError
    return name, tuple(offsets) if are_counts(offsets) and len(offsets) <= limits.AXES.most else None
