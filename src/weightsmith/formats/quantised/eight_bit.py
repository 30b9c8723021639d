"""FP8 and int8 weights with one scale for the tensor, for each row, or for each block."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from weightsmith.codecs.groups import describe_float
from weightsmith.codecs.scaled import E8M0, Integers, ScaledCodes
from weightsmith.errors import WeightsmithError
from weightsmith.formats.quantised.packed_integers import list_weight_settings
from weightsmith.formats.quantised.weights import USE_16_BITS, Declaration, QuantisedWeight
from weightsmith.kernels.dtypes import FLOAT8, Array, DType
from weightsmith.tensors.boxes import Box, Shape
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import permute, reshape

_SCALES = ("_scale_inv", "_scale")  # despite the first's name, both multiply
_FOR_ACTIVATIONS = re.compile(r"(.*)[._](input_(global_scale|scale(_ub)?|zero_point)|activation_scale|output_scale)")
_FOR_THE_CACHE = (".k_scale", ".v_scale", ".kv_scale")


@dataclass(frozen=True)
class UnscaledCodes(Tensor):
    """FP8 codes whose scales are stored in an unknown way. They can be copied, but have no values to compute with."""

    codes: Tensor
    complaint: str = field(compare=False)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        if dtype is None or dtype != self.dtype:
            raise WeightsmithError(self.complaint)
        return self.codes.fetch(box, dtype, evaluator)


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    tensors = model.tensors
    for name, codes in tensors.items():
        if codes.dtype.itemsize > 1:
            continue
        scales = next((name + ending for ending in _SCALES if name + ending in tensors), "")
        if codes.dtype == np.int8 and (module := name.removesuffix("weight")) + "SCB" in tensors:
            yield _read_bitsandbytes(model, module)
        elif (scales and codes.dtype in FLOAT8) or (
            scales
            and codes.dtype == np.int8
            and tensors[scales].dtype.itemsize > 1
            and model.method == "compressed-tensors"
        ):
            yield _read(model, name, scales)


def _read(model: Declaration, name: str, scales_name: str) -> QuantisedWeight:
    codes, scales, zeros = model.tensors[name], model.tensors[scales_name], model.tensors.get(f"{name}_zero_point")
    has_inputs_first = (
        str(model.checkpoint.files.setting("model_type")).startswith("llama4") or model.method == "fbgemm_fp8"
    )
    is_turned = has_inputs_first and name.endswith("experts.down_proj") and len(codes.shape) == 3
    if is_turned := is_turned and scales.shape == (codes.shape[0], codes.shape[2], 1):
        scales = permute(scales, (0, 2, 1))  # fbgemm's [experts, outputs, 1], for [experts, inputs, outputs]
    if scales.size == 1 or scales.shape == codes.shape[: len(scales.shape)]:
        scales = reshape(scales, (*scales.shape, *[1] * len(codes.shape))[: len(codes.shape)])
    block = _infer_block_size(codes.shape, scales.shape, _list_block_sizes(model.settings))
    if not (block and (scales.is_float or (scales.dtype in E8M0 and model.method))):
        raise WeightsmithError(
            f"In {model.checkpoint.label}, {scales_name} ({scales.dtype} {list(scales.shape)}) is not a grid of "
            f"scales for a weight of shape {list(codes.shape)}. {USE_16_BITS}"
        )
    is_float, indices = codes.dtype in FLOAT8, model.tensors.get(f"{name}_g_idx")
    if zeros and (is_float or zeros.dtype != codes.dtype or zeros.size != scales.size):
        raise WeightsmithError(f"{model.checkpoint.label} has zero points ({name}_zero_point). {USE_16_BITS}")
    model.require(not indices or indices.shape == codes.shape[-1:], name)
    bits: Any = max((group.get("num_bits") for group in list_weight_settings(model.settings)), key=str, default=8)
    half = 1 << bits - 1 if bits in range(2, 9) else 128
    scaled = ScaledCodes(
        describe_float(codes.dtype) if is_float else Integers(-half, half - 1),
        codes,
        scales,
        block,
        zeros and reshape(zeros, scales.shape),
        group_indices=indices and reshape(indices, (*[1] * (len(block) - 1), indices.size)),
    )
    scheme = "FP8" if is_float else "int8"
    values = scaled.decode(model.choose_dtype(None if is_float else scales), scheme)
    parts = (
        name,
        scales_name,
        *(f"{name}_{part}" for part in ("zero_point", "g_idx") if f"{name}_{part}" in model.tensors),
    )
    can_store = not is_turned and len(block) > 1
    return QuantisedWeight(
        name, values, parts, scheme, scaled if can_store else None, partial(_store, name, scales_name)
    )


def _read_bitsandbytes(model: Declaration, module: str) -> QuantisedWeight:
    names = [module + part for part in ("weight", "SCB", "weight_format") if module + part in model.tensors]
    codes, peaks, *layout = map(model.tensors.__getitem__, names)
    model.require(len(codes.shape) == 2 and peaks.shape == codes.shape[:1] and peaks.is_float and codes.size, names[0])
    if layout and (layout[0].size != 1 or layout[0].read().any()):
        raise model.make_scheme_error("bitsandbytes int8 (in the layout of one kind of GPU)")
    scales, scheme = reshape(peaks, (peaks.size, 1)), "bitsandbytes int8"
    scaled = ScaledCodes(Integers(-127, 127), codes, scales, (1, codes.shape[1]), last_factor=1 / 127)
    values = scaled.decode(model.choose_dtype(), scheme)
    return QuantisedWeight(names[0], values, tuple(names), scheme, scaled, partial(_store, names[0], names[1]))


def _store(name: str, scales_name: str, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    return {name: codes, scales_name: scales}


def list_activation_scales(names: Collection[str], weights: Collection[str]) -> list[str]:
    """List the scales for the KV cache, and for a layer's inputs or outputs. Some real parameters end alike."""
    layers = {name.removesuffix(".weight") for name in names if name.endswith(".weight")}
    layers.update(*((name, name.removesuffix("_weight"), name.rpartition(".")[0]) for name in weights))
    matches = ((name, _FOR_ACTIVATIONS.fullmatch(name)) for name in names)
    return [name for name, match in matches if (match and match[1] in layers) or name.endswith(_FOR_THE_CACHE)]


def list_unscaled_codes(tensors: Mapping[str, Tensor]) -> list[str]:
    """List the FP8 tensors that are codes rather than plain values, going by a scale beside them."""
    scaled = {parent for parent, _, last in (name.rpartition(".") for name in tensors) if "scale" in last}
    eight_bits = (name for name, tensor in tensors.items() if tensor.dtype in FLOAT8)
    return [name for name in eight_bits if name in scaled or name.rpartition(".")[0] in scaled]


def _list_block_sizes(settings: Mapping[str, Any]) -> list[list[int]]:
    groups = list_weight_settings(settings)
    stated = [
        settings.get("weight_block_size"),
        *(group.get("block_structure") or [group.get("group_size")] for group in groups),
    ]
    return [
        sizes for sizes in stated if isinstance(sizes, list) and sizes and all(type(n) is int and n > 0 for n in sizes)
    ]


def _infer_block_size(shape: Shape, grid: Shape, stated: list[list[int]]) -> Shape | None:
    """Find the size of a block, which only the config tells where the last one is short."""
    if len(shape) != len(grid) or 0 in grid:
        return None
    for block in ((*[1] * len(shape), *sizes)[len(sizes) :] for sizes in stated):
        if all(-(-size // step) == count for size, step, count in zip(shape, block, grid, strict=True)):
            return block
    evenly = [divmod(size, count) for size, count in zip(shape, grid, strict=True)]
    return None if any(rest for _, rest in evenly) else tuple(step for step, _ in evenly)
