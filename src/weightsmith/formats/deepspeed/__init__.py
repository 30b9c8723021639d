"""DeepSpeed's checkpoints. Pipeline and ZeRO saves open under the model's own names; pipeline ones are written."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.deepspeed.saves import find_save, recognises
from weightsmith.formats.folders import Request
from weightsmith.formats.output import OutputFile

__all__ = ["lay_out", "read", "recognises"]

# Every open asks `recognises`, so what needs YAML and pydantic is imported late.


def read(request: Request) -> Checkpoint:
    from weightsmith.formats.deepspeed import pipeline, zero

    save = find_save(request)
    return pipeline.read(save) if save.is_pipeline else zero.read(save)


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    from weightsmith.formats.deepspeed.writing import lay_out_pipeline

    return lay_out_pipeline(checkpoint)
