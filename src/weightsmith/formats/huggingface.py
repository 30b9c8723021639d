"""Folders as transformers and PEFT save them, and weights files that stand alone."""

import json
from collections.abc import Sequence
from functools import partial

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.containers.safetensors import PYTORCH, SafetensorsFile
from weightsmith.formats.extra_weights import lay_out_side_files, read_extra_weights
from weightsmith.formats.file_roles import sort_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.output import CopiedFile, OutputFile, sort_naturally, split_into_shards
from weightsmith.formats.quantised.declarations import RECIPE_FILE
from weightsmith.formats.record import RECORD_KEY, build_record
from weightsmith.formats.shards import INDEX, find_entry, point_to_subfolders, read_weights, strip_shard_number
from weightsmith.history import LedgerEntry
from weightsmith.naming.peft import ADAPTER_CONFIG, ROOT, holds_adapter
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.source import Folder, json_file

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
DIFFUSERS_FILES = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
GATHERED_BY_FSDP = "pytorch_model_fsdp.bin"
LARGEST_VALUE_HEAD = 1 << 20  # bytes


def recognises(request: Request) -> bool:
    return True


def read(request: Request) -> Checkpoint:
    try:
        return _read(request)
    except WeightsmithError as error:
        saved = tuple(f"/{name}" for name in ADAPTER_FILES if name in request.folder.names)
        if not (advice := point_to_subfolders(request.folder, saved)):
            raise
        raise WeightsmithError(f"{error} {advice}") from None


def _read(request: Request) -> Checkpoint:
    folder = request.folder
    value_heads = [name for name in MODEL_FILES if _holds_value_head_of_adapter(folder, name)]
    usual = ADAPTER_FILES + MODEL_FILES if request.adapter or value_heads else MODEL_FILES + ADAPTER_FILES
    entry = request.entry or find_entry(folder, usual + DIFFUSERS_FILES)
    weights = read_weights(folder, entry, partial(read_weights_file, wanted=request.part))
    whole_name = strip_shard_number(entry)
    stands_alone = request.entry is not None and whole_name not in (*usual, *DIFFUSERS_FILES, GATHERED_BY_FSDP)
    is_adapter = (
        whole_name in ADAPTER_FILES
        or any(name.startswith(ROOT) for name in weights.tensors)
        or (ADAPTER_CONFIG in folder.names and CONFIG not in folder.names and not stands_alone)
    )
    also = [ADAPTER_CONFIG, *value_heads] if is_adapter else _list_quantisation_recipe(folder)
    if ADAPTER_CONFIG in folder.names and holds_adapter(weights.tensors) and not _has_own_code(folder):
        also.append(ADAPTER_CONFIG)  # it describes the layers that were left inside the model
    files = None if stands_alone else sort_files(folder, weights.sources, also)
    return assemble(request, weights, files, Kind.ADAPTER if is_adapter else Kind.WEIGHTS, "huggingface")


def _has_own_code(folder: Folder) -> bool:
    return CONFIG in folder.names and b'"auto_map"' in folder.file(CONFIG).head(1 << 20)


def _list_quantisation_recipe(folder: Folder) -> list[str]:
    """llm-compressor's recipe tells what was folded into the weights. Another file of that name is anyone's."""
    has_both = RECIPE_FILE in folder.names and CONFIG in folder.names
    return [RECIPE_FILE] if has_both and b"compress" in folder.file(CONFIG).head(1 << 20) else []


def is_value_head(tensor: str) -> bool:
    return "v_head" in tensor.split(".")


def _holds_value_head_of_adapter(folder: Folder, name: str) -> bool:
    """Tell the file in which TRL saves a value head beside an adapter from a model, whose name it has."""
    if name not in folder.names or set(ADAPTER_FILES).isdisjoint(folder.names):
        return False
    file = folder.open_in_place(name)
    tensors = read_extra_weights(file) if file.size <= LARGEST_VALUE_HEAD else None
    return tensors is not None and all(map(is_value_head, tensors))


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    side_files = lay_out_side_files(checkpoint.files)
    if checkpoint.kind is Kind.ADAPTER:  # PEFT reads no shards
        return [SafetensorsFile(ADAPTER_FILES[0], sort_naturally(checkpoint.tensors), PYTORCH), *side_files]
    groups, name = split_into_shards(checkpoint.tensors, max_shard_size), _name_weights(checkpoint)
    if len(groups) == 1:
        return [SafetensorsFile(name, groups[0], PYTORCH), *side_files]
    files = [
        SafetensorsFile(name.replace(".", f"-{number:05}-of-{len(groups):05}."), group, PYTORCH)
        for number, group in enumerate(groups, 1)
    ]
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in checkpoint.tensors.values())},
        "weight_map": {name: file.name for file in files for name in file.tensors},
    }
    return [*files, CopiedFile(name + INDEX, json_file(name + INDEX, index)), *side_files]


def _name_weights(checkpoint: Checkpoint) -> str:
    """Choose the file that the model's library looks for."""
    stored = (name.startswith("diffusion_pytorch_model") for name in checkpoint.history.first_origin.weights_by_name)
    is_diffusers = any(stored) or (
        CONFIG in checkpoint.files and b'"_diffusers_version"' in checkpoint.files[CONFIG].head(4096)
    )
    return DIFFUSERS_FILES[0] if is_diffusers else MODEL_FILES[0]


def lay_out_alone(checkpoint: Checkpoint, name: str, ledger: Sequence[LedgerEntry]) -> OutputFile:
    metadata = PYTORCH | {RECORD_KEY: json.dumps(build_record(checkpoint, ledger))}
    return SafetensorsFile(name, sort_naturally(checkpoint.tensors), metadata)
