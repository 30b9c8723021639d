"""Folders as PaddleNLP saves them. Tensors keep Paddle's names, and linear weights its `[in, out]` layout."""

import re
from collections import Counter
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats import huggingface
from weightsmith.formats.containers import pdparams
from weightsmith.formats.containers.contents import Contents
from weightsmith.formats.containers.detect import describe_impostor, read_weights_file
from weightsmith.formats.containers.safetensors import SafetensorsFile
from weightsmith.formats.file_roles import sort_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.output import OutputFile
from weightsmith.formats.paddle_ranks import DEGREE, RANK_FILE, name_joined_file, read_ranks
from weightsmith.formats.shards import INDEX, find_entry, read_weights, strip_shard_number
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from weightsmith.naming.paddle import ADAPTER_CONFIGS, FORMAT, with_stored_head
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.storage.locate import WEIGHTS_SUFFIXES
from weightsmith.storage.source import Folder, Source
from weightsmith.tensors.stored import Stored

SAFETENSORS = huggingface.MODEL_FILES[0]
MODEL_FILES = (SAFETENSORS, "model_state.pdparams")  # in the order that PaddleNLP prefers
ADAPTER_FILES = (
    "peft_model.safetensors",
    "vera_model_state.pdparams",
    "lora_model_state.pdparams",
    "peft_model.pdparams",
)
METADATA = {"format": "np"}  # PaddleNLP refuses any other

_FORMAT_TAG = re.compile(rb'"format" *: *"(\w+)"')
_PADDLE_NAME = re.compile(rb'"(llama|qwen2|mistral|mixtral|gemma)\.(layers|embed_tokens|norm)\.')
_ADAPTER_TENSOR = re.compile(r".*\.(lora_(A|B|AB)|vera_[ABbd])")


def recognises(request: Request) -> bool:
    top = [name for name in request.folder.names if "/" not in name]
    wholes = {strip_shard_number(name) for name in ([request.entry] if request.entry else top)}
    configured = not set(ADAPTER_CONFIGS).isdisjoint(top)
    if configured and wholes.intersection(ADAPTER_FILES) and (request.adapter or SAFETENSORS not in wholes):
        return True
    if request.entry and request.entry.endswith(".safetensors"):
        return _is_paddle_safetensors(request.folder, request.entry)
    if request.adapter and wholes.intersection(huggingface.ADAPTER_FILES):
        return False
    if SAFETENSORS in wholes:
        shards = [name for name in top if strip_shard_number(name) == SAFETENSORS and not name.endswith(INDEX)]
        return bool(shards) and _is_paddle_safetensors(request.folder, shards[0])
    if wholes.intersection(huggingface.MODEL_FILES + huggingface.ADAPTER_FILES):
        return False  # PaddleNLP leaves its own conversion beside weights that it took from torch
    weights = [name for name in wholes if name.endswith(WEIGHTS_SUFFIXES)]
    return any(name.endswith(pdparams.SUFFIX) for name in weights) if weights else configured


def _is_paddle_safetensors(folder: Folder, name: str) -> bool:
    """Tell PaddleNLP's file from transformers' by its header, since names and square weights give no hint."""
    head = folder.file(name).head(4096)
    if tag := _FORMAT_TAG.search(head):
        return tag[1] in (b"np", b"pd")
    if _PADDLE_NAME.search(head):
        return True
    has_config = strip_shard_number(name) == SAFETENSORS and CONFIG in folder.names
    return has_config and b'"model.' not in head and b'"paddlenlp_version"' in folder.file(CONFIG).head(1 << 16)


def read(request: Request) -> Checkpoint:
    folder = request.folder
    usual = ADAPTER_FILES + MODEL_FILES if request.adapter else MODEL_FILES + ADAPTER_FILES
    entry = request.entry or _find_entry(folder, usual)
    is_split = bool(RANK_FILE.fullmatch(entry))
    weights = (read_ranks if is_split else read_weights)(folder, entry, _read_file)
    whole_name = name_joined_file(strip_shard_number(entry))
    if packed := [name for name in weights.tensors if name.endswith(".quant_weight")]:
        raise WeightsmithError(
            f"{folder.label} was saved while PaddleNLP had it quantised: {abridge(packed)}. "
            "Use the 16-bit model that it was loaded from."
        )
    is_adapter = whole_name in ADAPTER_FILES or any(map(_ADAPTER_TENSOR.fullmatch, weights.tensors))
    stands_alone = request.entry is not None and whole_name not in usual and not is_adapter
    files = None if stands_alone else sort_files(folder, weights.sources, ADAPTER_CONFIGS if is_adapter else ())
    model = assemble(request, weights, files, Kind.ADAPTER if is_adapter else Kind.WEIGHTS, FORMAT)
    return replace(model, files=model.files.patch(CONFIG, {DEGREE: 1})) if is_split else model


def _find_entry(folder: Folder, usual: tuple[str, ...]) -> str:
    if not any(strip_shard_number(name) in usual for name in folder.names):
        ranks = {name_joined_file(name): name for name in folder.names if RANK_FILE.fullmatch(name)}
        if entry := next((ranks[name] for name in usual if name in ranks), None):
            return entry
        for config in set(ADAPTER_CONFIGS).intersection(folder.names):
            if not any(name.endswith(pdparams.SUFFIX) for name in folder.names):
                weights = config.replace("config.json", "model_state.pdparams")
                raise WeightsmithError(f"{folder.label} has {config} but no {weights}. Copy the whole adapter.")
    return find_entry(folder, usual)


def _read_file(source: Source) -> Contents:
    if source.label.endswith(pdparams.SUFFIX):
        if not (head := source.head(256)).startswith(b"\x80"):
            raise WeightsmithError(f"{source.label} is {describe_impostor(head, 'not a file that Paddle saved.')}")
        return pdparams.read(source)
    contents = read_weights_file(source)
    for name, tensor in contents.tensors.items():
        if isinstance(tensor, Stored) and tensor.dtype.name == "uint16":  # Paddle's spelling of bfloat16
            contents.tensors[name] = replace(tensor, dtype=BFLOAT16)
    return contents


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    """Lay the model out as safetensors, which PaddleNLP prefers and which runs no code when it is loaded."""
    if checkpoint.kind is Kind.ADAPTER:
        raise WeightsmithError(
            f"{checkpoint.label} is a PaddleNLP adapter, which weightsmith does not write. "
            "Merge it into its base with `weightsmith merge-adapter`."
        )
    if checkpoint.kind is Kind.WEIGHTS and not checkpoint.verbatim:
        checkpoint = replace(with_stored_head(checkpoint), files=_state_dtype(checkpoint))
    files = huggingface.lay_out(checkpoint, max_shard_size)
    return [replace(file, metadata=METADATA) if isinstance(file, SafetensorsFile) else file for file in files]


def _state_dtype(checkpoint: Checkpoint) -> SideFiles:
    """Put the weights' dtype in the config, since PaddleNLP takes one that states none to mean float32."""
    sizes: Counter[DType] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype] += tensor.size
    dtype = max((FLOAT32, BFLOAT16, FLOAT16), key=sizes.__getitem__)
    stated = checkpoint.files.config.get("torch_dtype") or checkpoint.files.config.get("dtype") or FLOAT32.name
    return checkpoint.files if stated == dtype.name else checkpoint.files.patch(CONFIG, {"dtype": dtype.name})
