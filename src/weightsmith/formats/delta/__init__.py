"""Exact deltas, and the hashes that our additive deltas carry. docs/delta-format.md specifies both."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.folders import Request
from weightsmith.formats.output import OutputFile

MAGIC = b"\x89WSDELTA"
STEM, SUFFIX = "delta", ".wsdelta"
_MODEL_STEMS = ("model.", "model-", "pytorch_model")


def recognises(request: Request) -> bool:
    """Recognise a delta. One that lies in its base's folder has to be named, since the folder is still a model."""
    if request.entry:
        return request.entry.endswith(SUFFIX) or request.folder.file(request.entry).head(len(MAGIC)) == MAGIC
    top = [name for name in request.folder.names if "/" not in name and not name.startswith(".")]
    return any(name.endswith(SUFFIX) for name in top) and not any(name.startswith(_MODEL_STEMS) for name in top)


def read(request: Request) -> Checkpoint:
    from weightsmith.formats.delta import reading  # every open comes past `recognises`, and few need pydantic

    return reading.read(request)


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    from weightsmith.formats.delta import writing

    return writing.lay_out(checkpoint, max_shard_size)
