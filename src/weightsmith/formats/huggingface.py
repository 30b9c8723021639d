"""Folders as transformers and PEFT save them, and weights files that stand alone."""

import json

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.containers.safetensors import SafetensorsFile
from weightsmith.formats.file_roles import read_side_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.output import CopiedFile, OutputFile, sort_naturally, split_into_shards
from weightsmith.formats.record import RECORD_KEY, build_record
from weightsmith.formats.shards import INDEX, find_entry, read_weights, strip_shard_number
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.source import json_file

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
METADATA = {"format": "pt"}  # transformers 4 refuses a file without it


def recognises(request: Request) -> bool:
    return True


def read(request: Request) -> Checkpoint:
    folder = request.folder
    usual = ADAPTER_FILES + MODEL_FILES if request.adapter else MODEL_FILES + ADAPTER_FILES
    entry = request.entry or find_entry(folder, usual)
    weights, whole_name = read_weights(folder, entry, read_weights_file), strip_shard_number(entry)
    stands_alone = request.entry is not None and whole_name not in usual
    is_adapter = (
        whole_name in ADAPTER_FILES
        or any(name.startswith("base_model.model.") for name in weights.tensors)
        or (ADAPTER_CONFIG in folder.names and CONFIG not in folder.names and not stands_alone)
    )
    files = None if stands_alone else read_side_files(folder, also=[ADAPTER_CONFIG] if is_adapter else [])
    return assemble(request, weights, files, Kind.ADAPTER if is_adapter else Kind.WEIGHTS, "huggingface")


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    side_files = [CopiedFile(name, source) for name, source in checkpoint.files.items()]
    if checkpoint.kind is Kind.ADAPTER:  # PEFT reads no shards
        return [SafetensorsFile(ADAPTER_FILES[0], sort_naturally(checkpoint.tensors), METADATA), *side_files]
    groups = split_into_shards(checkpoint.tensors, max_shard_size)
    if len(groups) == 1:
        return [SafetensorsFile(MODEL_FILES[0], groups[0], METADATA), *side_files]
    files = [
        SafetensorsFile(f"model-{number:05}-of-{len(groups):05}.safetensors", group, METADATA)
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in checkpoint.tensors.values())},
        "weight_map": {name: file.name for file in files for name in file.tensors},
    }
    index_name = MODEL_FILES[0] + INDEX
    return [*files, CopiedFile(index_name, json_file(index_name, index)), *side_files]


def lay_out_alone(checkpoint: Checkpoint, name: str) -> OutputFile:
    metadata = METADATA | {RECORD_KEY: json.dumps(build_record(checkpoint))}
    return SafetensorsFile(name, sort_naturally(checkpoint.tensors), metadata)
