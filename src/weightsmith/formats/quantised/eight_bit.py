"""FP8 weights with one scale for the tensor, for each row, or for each block."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, Array, DType
from weightsmith.tensors.boxes import Box, Shape
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.tensor import Computed, Tensor
from weightsmith.tensors.views import permute, reshape

METHODS = ("fp8", "fbgemm_fp8", "compressed-tensors")

_SCALES = ("_scale_inv", "_scale")  # despite the first's name, both multiply
_FOR_ACTIVATIONS = re.compile(r"(.*)[._](input_scale(_ub)?|activation_scale|output_scale)")
_FOR_THE_CACHE = (".k_scale", ".v_scale", ".kv_scale")
_ALL_CODES = np.arange(256, dtype=np.uint8)


@dataclass(frozen=True)
class BlockScaled(Computed):
    codes: Tensor
    scales: Loaded
    block: Shape

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        codes = self.codes.read(box, evaluator=evaluator)
        values = _ALL_CODES.view(codes.dtype).astype(FLOAT32).take(codes.view(np.uint8))
        blocks = (np.arange(axis.start, axis.stop) // size for axis, size in zip(box, self.block, strict=True))
        scales = self.scales.evaluate(evaluator)
        for axis, indices in enumerate(blocks):
            scales = scales.take(indices, axis) if scales.shape[axis] > 1 else scales
        return np.asarray(values * scales, self.precision)


@dataclass(frozen=True)
class UnscaledCodes(Tensor):
    """FP8 codes whose scales are stored in an unknown way. They can be copied, but have no values to compute with."""

    codes: Tensor
    complaint: str = field(compare=False)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        if dtype is None or dtype != self.dtype:
            raise WeightsmithError(self.complaint)
        return self.codes.fetch(box, dtype, evaluator)


def find_unsupported(settings: Mapping[str, Any]) -> str | None:
    if settings.get("quant_method") != "compressed-tensors":
        return None
    if settings.get("format") not in ("float-quantized", "naive-quantized"):
        return str(settings.get("format"))
    return "with transforms" if settings.get("transform_config") else None


def dequantise(tensors: dict[str, Tensor], checkpoint: Checkpoint, settings: Mapping[str, Any]) -> list[str]:
    """Replace codes and scales by weights, in place, and return the weights' names."""
    stated = checkpoint.files.setting("dtype") or checkpoint.files.setting("torch_dtype")
    dtype = FLOAT16 if stated == "float16" else FLOAT32 if stated == "float32" else BFLOAT16
    model_type = str(checkpoint.files.setting("model_type"))
    has_inputs_first = model_type.startswith("llama4") or settings.get("quant_method") == "fbgemm_fp8"
    done = []
    for name, codes in list(tensors.items()):
        scale_name = next((name + s for s in _SCALES if name + s in tensors), None) if codes.dtype in FLOAT8 else None
        if scale_name:
            scales = tensors.pop(scale_name)
            is_turned = has_inputs_first and name.endswith("experts.down_proj") and len(codes.shape) == 3
            if is_turned and scales.shape == (codes.shape[0], codes.shape[2], 1):
                scales = permute(scales, (0, 2, 1))  # fbgemm's [experts, outputs, 1], for [experts, inputs, outputs]
            if scales.size == 1 or scales.shape == codes.shape[: len(scales.shape)]:
                scales = reshape(scales, (*scales.shape, *[1] * len(codes.shape))[: len(codes.shape)])
            if not scales.is_float or not (
                block := _infer_block_size(codes.shape, scales.shape, _read_block_size(settings))
            ):
                raise WeightsmithError(
                    f"In {checkpoint.label}, {scale_name} ({scales.dtype} {list(scales.shape)}) is not a grid of "
                    f"scales for a weight of shape {list(codes.shape)}. Use the model's 16-bit release."
                )
            tensors[name] = BlockScaled(dtype, codes.shape, codes, Loaded(scales), block)
            done.append(name)
    if done and (name := next((name for name in tensors if name.endswith("weight_zero_point")), "")):
        raise WeightsmithError(f"{checkpoint.label} has zero points ({name}). Use the model's 16-bit release.")
    return done


def list_activation_scales(names: Collection[str], weights: Collection[str]) -> list[str]:
    """List the scales for the KV cache, and for a layer's inputs or outputs. Some real parameters end alike."""
    layers = {name.removesuffix(".weight") for name in names if name.endswith(".weight")}
    layers.update(*((name, name.removesuffix("_weight"), name.rpartition(".")[0]) for name in weights))
    matches = ((name, _FOR_ACTIVATIONS.fullmatch(name)) for name in names)
    return [name for name, match in matches if (match and match[1] in layers) or name.endswith(_FOR_THE_CACHE)]


def list_unscaled_codes(tensors: Mapping[str, Tensor], is_declared: bool) -> list[str]:
    """List the FP8 tensors that are codes rather than plain values, going by a declaration or a scale beside them."""
    scaled = {parent for parent, _, last in (name.rpartition(".") for name in tensors) if "scale" in last}
    eight_bits = (name for name, tensor in tensors.items() if tensor.dtype in FLOAT8)
    return [name for name in eight_bits if is_declared or name in scaled or name.rpartition(".")[0] in scaled]


def _read_block_size(settings: Mapping[str, Any]) -> list[int]:
    groups = settings.get("config_groups")
    weights = [g.get("weights") for g in groups.values() if isinstance(g, dict)] if isinstance(groups, dict) else []
    stated = [settings.get("weight_block_size"), *(w.get("block_structure") for w in weights if isinstance(w, dict))]
    return next((b for b in stated if isinstance(b, list) and all(type(n) is int and n > 0 for n in b)), [])


def _infer_block_size(shape: Shape, grid: Shape, stated: list[int]) -> Shape | None:
    """Find the size of a block, which only the config tells where the last one is short."""
    if len(shape) != len(grid) or 0 in grid:
        return None
    block = (*[1] * len(shape), *stated)[len(stated) :]
    if stated and all(-(-size // step) == count for size, step, count in zip(shape, block, grid, strict=True)):
        return block
    evenly = [divmod(size, count) for size, count in zip(shape, grid, strict=True)]
    return None if any(rest for _, rest in evenly) else tuple(step for step, _ in evenly)
