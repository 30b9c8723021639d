"""The files of a pipeline checkpoint that holds weights only."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.torch_writer import TorchFile
from weightsmith.formats.deepspeed.saves import LATEST, name_layer_file, name_rank_file
from weightsmith.formats.extra_weights import lay_out_side_files
from weightsmith.formats.output import CopiedFile, OutputFile
from weightsmith.naming.pipeline_layouts.entries import place_tensors
from weightsmith.naming.pipeline_layouts.schema import choose_layout
from weightsmith.storage.source import memory_file

TAG = "global_step001"


def lay_out_pipeline(checkpoint: Checkpoint) -> list[OutputFile]:
    pipeline = checkpoint.pipeline
    if not (pipeline and pipeline.pp and pipeline.tp):
        raise WeightsmithError("This model was computed from one converted to DeepSpeed. Call `convert` last.")
    layers = place_tensors(checkpoint, choose_layout(checkpoint), pipeline.tp)
    ranks = pipeline.pp * pipeline.tp
    counters = dict.fromkeys(("global_steps", "skipped_steps", "iteration"), 0)
    states = {"dp_world_size": 1, "mp_world_size": ranks, "module": None, "optimizer": None, **counters}
    return [
        *(TorchFile(f"{TAG}/{name_layer_file(*place)}", tensors) for place, tensors in layers.items()),
        *(TorchFile(f"{TAG}/{name_rank_file(rank)}", states) for rank in range(ranks)),
        *lay_out_side_files(checkpoint.files),
        CopiedFile(LATEST, memory_file(LATEST, TAG.encode())),
    ]
