"""Saves of FSDP and of torch.distributed.checkpoint, in which each rank wrote its own pieces of the tensors."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.folders import Request
from weightsmith.formats.fsdp.saves import find_save, recognises
from weightsmith.formats.huggingface import lay_out

__all__ = ["lay_out", "read", "recognises"]


def read(request: Request) -> Checkpoint:
    from weightsmith.formats.fsdp import chunks, rank_files, safetensors_shards

    save = find_save(request)
    readers = {"chunks": chunks.read, "ranks": rank_files.read, "shards": safetensors_shards.read}
    return readers[save.kind](save)
