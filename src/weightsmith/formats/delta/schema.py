"""The fixed structures and the JSON of a delta. Released versions of these never change."""

import struct
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.safetensors import DTYPES

VERSIONS = (1, 2)
HEADER = struct.Struct("<8sI")  # magic, version
ROW = struct.Struct("<I16s16s16s")  # a chunk: its payload's size, and the hashes of payload, base and target
FOOTER = struct.Struct("<QQ16s8s")  # the sizes of the table and of the index, the hash of both, magic
LARGEST_CHUNK = 1 << 22  # elements


def bound_payload(size: int) -> int:
    """Return the most that so many bytes compress to. zstd stores what it cannot compress, at 3 bytes a block."""
    return size + size // 128 + 128


def _check_tag(tag: str) -> str:
    if tag not in DTYPES:
        raise ValueError(f"{tag} is not a dtype that this weightsmith knows")
    return tag


Count = Annotated[int, Field(ge=0, le=limits.ELEMENTS.most)]
ChunkElements = Annotated[int, Field(ge=1, le=LARGEST_CHUNK)]
Tag = Annotated[str, AfterValidator(_check_tag)]


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, frozen=True, extra="forbid", defer_build=True)


class Shaped(Strict):
    dtype: Tag
    shape: Annotated[list[Count], Field(max_length=limits.AXES.most)]


class BaseEntry(Shaped):
    name: str


class TensorEntry(Shaped):
    names: Annotated[list[str], Field(min_length=1)]  # several where they shared their storage
    base: BaseEntry | None


class FileEntry(Strict):
    name: str
    size: Count


class Index(Strict):
    part: Count
    parts: Count
    id: str
    base: str
    layout: Literal["huggingface", "paddle"]
    chunk_elements: ChunkElements
    tensors: list[TensorEntry]
    files: list[FileEntry]


class Signature(Shaped):
    hashes: Annotated[str, Field(pattern="^([0-9a-f]{32})*$")]


class AdditiveEntry(Strict):
    target_dtype: Tag
    delta: Signature | None
    base: Signature | None


class AdditiveHashes(Strict):
    """In the record of an additive delta."""

    version: Literal[1]
    base: str
    chunk_elements: ChunkElements
    tensors: dict[str, AdditiveEntry]


Parsed = TypeVar("Parsed", bound=Strict)


def parse(schema: type[Parsed], value: Mapping[str, Any], where: str) -> Parsed:
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        raise WeightsmithError(
            f"{where} is not valid ({place}: {first['msg']}). Upgrade weightsmith, or ask for a new copy."
        ) from None
