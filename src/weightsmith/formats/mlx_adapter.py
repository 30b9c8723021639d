"""The adapters that mlx-lm trains. Tensors keep MLX's names and layouts."""

import re

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.file_roles import sort_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.huggingface import ADAPTER_FILES, MODEL_FILES
from weightsmith.formats.output import OutputFile
from weightsmith.formats.shards import read_weights, strip_shard_number
from weightsmith.naming.peft import ADAPTER_CONFIG

FORMAT = "mlx_adapter"
WEIGHTS = "adapters.safetensors"

_ANY_STEP = re.compile(r"(\d+_)?adapters\.safetensors")  # those saved on the way start with their step


def recognises(request: Request) -> bool:
    if request.entry:
        return bool(_ANY_STEP.fullmatch(request.entry))
    preferred = ADAPTER_FILES if request.adapter else ADAPTER_FILES + MODEL_FILES
    names = request.folder.names
    return WEIGHTS in names and not any(strip_shard_number(name) in preferred for name in names)


def read(request: Request) -> Checkpoint:
    weights = read_weights(request.folder, request.entry or WEIGHTS, read_weights_file)
    files = sort_files(request.folder, weights.sources, [ADAPTER_CONFIG])
    return assemble(request, weights, files, Kind.ADAPTER, FORMAT)


def lay_out(checkpoint: Checkpoint, max_shard_size: int) -> list[OutputFile]:
    raise make_unwritable_error(checkpoint)


def make_unwritable_error(adapter: Checkpoint) -> WeightsmithError:
    return WeightsmithError(
        f"{adapter.label} is an adapter of mlx-lm, which weightsmith does not write or convert. "
        "Merge it into its base with `weightsmith merge-adapter`."
    )
