"""MLX's quantised models, in all their modes, and the layouts of its own that mlx-lm gives some tensors."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.groups import E2M1, E4M3
from weightsmith.codecs.packing import Packing
from weightsmith.codecs.scaled import Integers, ScaledCodes
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.quantised.weights import USE_16_BITS, Declaration, QuantisedWeight
from weightsmith.naming.experts import interleave_rows, unstack
from weightsmith.tensors.products import swap_last_axes
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.sums import add_number
from weightsmith.tensors.tensor import Tensor

_FLOAT_MODES = {"mxfp4": (E2M1, 32), "nvfp4": (E2M1, 16), "mxfp8": (E4M3, 32)}
_STACKED = re.compile(r"(.*)\.switch_mlp\.(\w+)\.(weight|bias)")
_GPT_OSS = re.compile(r"(.*\.experts)\.(gate|up|down)_proj\.(weight|bias)")
_MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
_NORMS_PLUS_ONE = (".input_layernorm", ".post_attention_layernorm", "model.norm", ".q_norm", ".k_norm")


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    for name, words in model.tensors.items():
        module = name.removesuffix(".weight")
        if words.dtype == np.uint32 and f"{module}.scales" in model.tensors:
            yield _read(model, module)


def _read(model: Declaration, module: str) -> QuantisedWeight:
    names = [f"{module}.{part}" for part in ("weight", "scales", "biases")]
    words, scales, offsets = model.tensors[names[0]], model.tensors[names[1]], model.tensors.get(names[2])
    settings = {**model.settings, **(own if isinstance(own := model.settings.get(module), dict) else {})}
    mode = "affine" if offsets else str(settings.get("mode") or "affine")
    if mode != "affine" and mode not in _FLOAT_MODES:
        raise model.make_scheme_error(f"MLX ({mode})")
    element, size = _FLOAT_MODES.get(mode, (None, settings.get("group_size", 0)))
    bits = element.bits if element else settings.get("bits", 0)
    model.require(bits in range(2, 9) and type(size) is int and len(words.shape) > 1, names[0])
    model.require(
        scales.shape[:-1] == words.shape[:-1] and scales.shape[-1] * size * bits == 32 * words.shape[-1], names[0]
    )
    model.require(scales.dtype == np.uint8 if element else offsets and offsets.shape == scales.shape, names[0])
    if mode == "nvfp4" and isinstance(scales, Stored):
        scales = replace(scales, dtype=np.dtype(E4M3.dtype))
    codes = Packing(int(bits), words.dtype).unpack(words, scales.shape[-1] * size)
    block = (*[1] * (len(words.shape) - 1), size)
    scaled = ScaledCodes(element or Integers(0, 255), codes, scales, block, offsets=offsets)
    scheme = mode.upper() if element else f"MLX int{bits}"
    return QuantisedWeight(
        names[0], scaled.decode(model.choose_dtype(scales), scheme), tuple(names[: 2 + bool(offsets)]), scheme
    )


def has_own_layouts(tensors: Mapping[str, Tensor]) -> bool:
    """Tell whether a model that is not quantised is stored as mlx-lm converts it, where that differs."""
    return any(
        _STACKED.fullmatch(name) or _GPT_OSS.fullmatch(name) or _has_channels_last(name, tensor)
        for name, tensor in tensors.items()
    )


def _has_channels_last(name: str, tensor: Tensor) -> bool:
    return bool(re.search(r"conv(1d)?\.weight$", name)) and len(tensor.shape) == 3 and tensor.shape[2] == 1


def undo_layouts(model: Checkpoint) -> Checkpoint:
    """Put the tensors of a dequantised model as transformers has them."""
    if split := [name for name in model.tensors if ".embed_q." in name or ".unembed_out." in name]:
        raise WeightsmithError(f"mlx-lm has split up kv_b_proj in {model.label}: {abridge(split)}. {USE_16_BITS}")
    has_norms_plus_one = str(model.files.setting("model_type")).startswith(("qwen3_next", "qwen3_5"))
    tensors: dict[str, Tensor] = {}
    changed = []
    for name, tensor in model.tensors.items():
        if match := _STACKED.fullmatch(name):
            part = _MIXTRAL_NAMES.get(match[2], match[2]) if match[1].endswith("block_sparse_moe") else match[2]
            found = {
                f"{match[1]}.experts.{expert}.{part}.{match[3]}": one for expert, one in enumerate(unstack(tensor))
            }
        elif (match := _GPT_OSS.fullmatch(name)) and model.files.setting("model_type") == "gpt_oss":
            found = _fuse_gpt_oss(match, model.tensors)
        elif _has_channels_last(name, tensor):
            found = {name: swap_last_axes(tensor)}
        elif has_norms_plus_one and name.removesuffix(".weight").endswith(_NORMS_PLUS_ONE) and len(tensor.shape) == 1:
            found = {name: add_number(tensor, -1, tensor.dtype)}
        else:
            found = {name: tensor}
        tensors |= found
        changed += [name] * (found.get(name) is not tensor)
    return replace(model, tensors=tensors).with_note(f"put back from MLX's layout in {model.name}", changed)


def _fuse_gpt_oss(match: re.Match[str], tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    module, part, kind = match.groups()
    tensor, pair = tensors[match[0]], [tensors.get(f"{module}.{half}_proj.{kind}") for half in ("gate", "up")]
    if part != "down":
        if not (pair[0] and pair[1] and pair[0].shape == pair[1].shape):
            return {match[0]: tensor}
        tensor = interleave_rows(pair[0], pair[1])
    name = f"{module}.{'down' if part == 'down' else 'gate_up'}_proj"
    return {name: swap_last_axes(tensor)} if kind == "weight" else {f"{name}_bias": tensor}
