"""A model in one file, or in llama.cpp's numbered files, of which only the first has the model's keys."""

import re
from collections.abc import Mapping

import numpy as np

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.contents import make_damage_error
from weightsmith.formats.gguf.container.fields import GgufTensor, Metadata
from weightsmith.formats.gguf.container.reading import read_gguf
from weightsmith.formats.gguf.container.writing import lay_out_file
from weightsmith.formats.output import OutputFile, split_into_shards
from weightsmith.storage.source import Folder, Source

_NUMBER, _FILES, _TENSORS = _SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"
_SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf")


def lay_out_gguf(
    name: str, metadata: Metadata, tensors: Mapping[str, GgufTensor], max_size: int | None = None
) -> list[OutputFile]:
    """Lay out the file `name`, or split files if the tensors take more than `max_size` bytes."""
    metadata = _without_split_keys(metadata)
    groups = split_into_shards({key: tensor.data for key, tensor in tensors.items()}, max_size) if max_size else []
    if len(groups) < 2:
        return [lay_out_file(name, metadata, tensors)]
    if len(groups) > np.iinfo(np.uint16).max:
        raise WeightsmithError(f"GGUF cannot number {len(groups):,} files. Give a larger `max_shard_size`.")
    totals = {_FILES: np.uint16(len(groups)), _TENSORS: np.int32(len(tensors))}
    names = _name_split_files(name.removesuffix(".gguf"), len(groups))
    return [
        lay_out_file(
            names[number],
            ({} if number else metadata) | {_NUMBER: np.uint16(number)} | totals,
            {key: tensors[key] for key in group},
        )
        for number, group in enumerate(groups)
    ]


def list_split_files(name: str) -> list[str]:
    """List the files of the model that a file belongs to, as its name tells them."""
    match = _SPLIT_NAME.fullmatch(name)
    return _name_split_files(match[1], int(match[3])) if match and 0 < int(match[2]) <= int(match[3]) else [name]


def read_gguf_files(folder: Folder, name: str) -> tuple[Metadata, dict[str, GgufTensor], dict[str, Source]]:
    """Read the whole model that a file belongs to: its keys, its tensors, and its files by name."""
    source = folder.file(name)
    given = read_gguf(source)
    # llama.cpp's merged files keep the keys, with a count of 0.
    if (count := _read_count(given[0], _FILES, source)) < 2:
        return _without_split_keys(given[0]), given[1], {name: source}
    if len(names := list_split_files(name)) != count:
        raise WeightsmithError(
            f"{source.label} is one of {count:,} files, but its name does not say so. "
            f"Give the files their names back, as in {_name_split_files('model', count)[0]}."
        )
    if missing := sorted(set(names) - set(folder.names)):
        raise WeightsmithError(f"{folder.label} lacks {abridge(missing)}. Download or copy the rest of the model.")
    sources = {other: source if other == name else folder.file(other) for other in names}
    metadata: Metadata = {}
    tensors: dict[str, GgufTensor] = {}
    total = _read_count(given[0], _TENSORS, source)
    for number, file in enumerate(sources.values()):
        keys, part = given if file is source else read_gguf(file)
        if [_read_count(keys, key, file) for key in _SPLIT_KEYS] != [number, count, total] or part.keys() & tensors:
            raise WeightsmithError(f"{file.label} does not fit the files beside it. Download them all again.")
        metadata = metadata if number else _without_split_keys(keys)
        tensors |= part
        limits.TENSORS.check(len(tensors), file.label)
    if len(tensors) != total:
        raise make_damage_error(source, f"it and the files beside it hold {len(tensors):,} of {total:,} tensors")
    return metadata, tensors, sources


def _name_split_files(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _without_split_keys(metadata: Metadata) -> Metadata:
    return {key: value for key, value in metadata.items() if key not in _SPLIT_KEYS}


def _read_count(metadata: Metadata, key: str, source: Source) -> int:
    value = metadata.get(key, np.uint16(0))
    if not isinstance(value, np.integer) or (key == _FILES and value > np.iinfo(np.uint16).max):
        raise make_damage_error(source, f"its {key} is not a count")
    return int(value)
