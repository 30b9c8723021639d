"""GGUF, the format of llama.cpp. It is read like any format, and written when the output's name asks for it."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.folders import Request
from weightsmith.formats.output import OutputFile
from weightsmith.storage.locate import GGUF_SUFFIX, WEIGHTS_SUFFIXES


def recognises(request: Request) -> bool:
    if request.entry:  # Ollama's blobs have no suffix
        may_be = not request.entry.endswith((*WEIGHTS_SUFFIXES, ".json"))
        return is_gguf(request.entry) or (may_be and request.folder.open_in_place(request.entry).head(4) == b"GGUF")
    top = [name for name in request.folder.names if "/" not in name]
    return any(map(is_gguf, top)) and not any(name.endswith(WEIGHTS_SUFFIXES) for name in request.folder.names)


def is_gguf(name: str) -> bool:
    return name.lower().endswith(GGUF_SUFFIX)


def read(request: Request) -> Checkpoint:
    from weightsmith.formats.gguf.reading import read_model  # most runs never need it

    return read_model(request)


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    raise WeightsmithError(
        f"{checkpoint.label} is a GGUF file. Write it as a folder first, with `weightsmith convert`."
    )
