"""Writing FP8, with a scale for each row or for each block, in the forms that vLLM and transformers load."""

import re
from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.groups import E4M3
from weightsmith.codecs.scaled import ScaledCodes, encode_fp8
from weightsmith.codecs.survival import describe_lost_update
from weightsmith.errors import WeightsmithError
from weightsmith.formats.quantised.declarations import SETTINGS
from weightsmith.formats.quantised.modules import HEAD, group_fused, name_modules
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32
from weightsmith.naming.layers import TEXT, find_part, find_position
from weightsmith.naming.structure import Structure
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.tensor import Tensor

BLOCK = 128

# Routers, embeddings and state-space layers are not called as plain linear layers, or are too sensitive.
_LINEAR = re.compile(
    r"(?!.*(mixer|mamba|linear_attn|conv|router))(.*\.)?"
    r"(\w*_proj\w*|proj|w[123qkvo]|wi(_\d)?|[qkvo]|fc_?\w+|dense\w*|linear\d?|query|key|value|query_key_value)\.weight"
)


def to_fp8(model: Checkpoint, by_block: bool) -> Checkpoint:
    structure = Structure(model)
    matrices = [name for name, tensor in model.tensors.items() if len(tensor.shape) > 1 and tensor.is_float]
    chosen = [name for name in matrices if _is_linear(name, structure)]
    ragged = [name for names in group_fused(chosen) if by_block and _are_ragged(names, model) for name in names]
    if not chosen:
        raise WeightsmithError(f"{model.label} has no linear layers that loaders take in FP8. Leave `quantize` out.")
    if 2 * sum(model.tensors[name].size for name in ragged) > sum(model.tensors[name].size for name in chosen):
        raise WeightsmithError(
            f"Most matrices of {model.label} have a side that is no multiple of {BLOCK}, and loaders misread such "
            "blocks. Give `quantize='fp8'`, which has a scale for each row."
        )
    weights = {name: model.tensors[name] for name in set(chosen).difference(ragged)}
    tensors: dict[str, Tensor] = {}
    for name, tensor in model.tensors.items():
        names = name, name + ("_scale_inv" if by_block else "_scale")
        tensors |= zip(names, _encode(tensor, by_block)[:2], strict=True) if name in weights else {name: tensor}
    left = [name for name in matrices if name not in weights and name.endswith((".weight", "_proj"))]
    settings = _describe(by_block, list(dict.fromkeys([HEAD, *name_modules(left, structure)])))
    fused = [name for name in left if ".experts." in name and len(model.tensors[name].shape) == 3]
    lost = describe_lost_update((model.tensors[n], lambda t: _encode(t, by_block)[2]) for n in chosen if n in weights)
    return (
        replace(model, tensors=tensors, files=model.files.patch(CONFIG, {SETTINGS: settings}), verbatim=False)
        .with_note(
            f"left in 16 bits, since they or the layers fused with them have a side that is no multiple of {BLOCK}",
            ragged,
        )
        .with_warning("left in 16 bits, since loaders do not agree on FP8 for fused experts", fused)
        .with_warning(f"{lost}; start from the 16-bit base, or leave --quantize out", None if lost else ())
    )


def _is_linear(name: str, model: Structure) -> bool:
    is_in_layer = find_position(name) and find_part(name) == TEXT and len(model.tensors[name].shape) == 2
    return (
        bool(is_in_layer and _LINEAR.fullmatch(name))
        and name.split(".")[-2] not in model.architecture.transposed_layers
    )


def _are_ragged(names: list[str], model: Checkpoint) -> bool:
    return any(side % BLOCK for name in names for side in model.tensors[name].shape)


def _encode(tensor: Tensor, by_block: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Give the codes, the scales, and the values that they stand for. transformers casts a row's scale to 16 bits."""
    block = (BLOCK, BLOCK) if by_block else (1, tensor.shape[1])
    is_narrow = not by_block and tensor.dtype in (BFLOAT16, FLOAT16)
    codes, scales = encode_fp8(tensor, block, tensor.dtype if is_narrow else FLOAT32)
    return codes, scales, ScaledCodes(E4M3, codes, scales, block).decode(FLOAT32, "FP8")


def _describe(by_block: bool, skipped: list[str]) -> dict[str, Any]:
    if by_block:
        blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [BLOCK, BLOCK]}
        return {"quant_method": "fp8", **blocks, "modules_to_not_convert": skipped}
    floats = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": floats | {"strategy": "channel", "dynamic": False},
        "input_activations": floats | {"strategy": "token", "dynamic": True},
    }
    layout = {"format": "float-quantized", "quantization_status": "compressed"}
    return {"quant_method": "compressed-tensors", **layout, "config_groups": {"group_0": group}, "ignore": skipped}
