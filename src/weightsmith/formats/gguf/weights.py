"""A model's tensors, between transformers' names and layouts and llama.cpp's."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.families import EXPERTS, ROUTER
from weightsmith.formats.gguf.settings import Settings
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.naming.experts import find_orientations, interleave_rows, unstack
from weightsmith.naming.layers import find_position
from weightsmith.tensors.products import multiply_elements
from weightsmith.tensors.stored import constant
from weightsmith.tensors.sums import add_number
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, permute, reshape, split, take, transpose

_NAME = re.compile(r"(?:blk\.(\d{1,6})\.)?(\w+)\.(weight|bias)")
_FUSED = re.compile(r"(?:mlp|block_sparse_moe)\.experts\.(gate_up|down)_proj(_bias)?")
_GATE, _UP, _DOWN = EXPERTS


class GgufName(NamedTuple):
    layer: int | None
    module: str
    kind: str  # weight or bias

    def __str__(self) -> str:
        return f"{self.module}.{self.kind}" if self.layer is None else f"blk.{self.layer}.{self.module}.{self.kind}"


def parse_name(name: str) -> GgufName | None:
    return GgufName(match[1] and int(match[1]), match[2], match[3]) if (match := _NAME.fullmatch(name)) else None  # type: ignore[arg-type]


def find_gguf_name(name: str, settings: Settings) -> GgufName | None:
    """Find the place of any tensor but an expert's, whatever prefix its model gives it."""
    family, position = settings.family, find_position(name)
    path, _, kind = (position.rest if position else name).rpartition(".")
    if kind == "sinks":
        path, kind = f"{path}.{kind}", "weight"
    if position:
        path = family.layer.get(ROUTER, path) if path == "mlp.gate" else path  # as transformers 5 renames Mixtral's
        module = next((module for module, known in family.layer.items() if known == path), None)
    else:
        last = path.rpartition(".")[2]
        module = next((module for module, known in family.outside.items() if known.rpartition(".")[2] == last), None)
    is_known = module and (kind == "weight" or (kind == "bias" and settings.has_bias(module)))
    return GgufName(position.layer if position else None, module, kind) if module and is_known else None


def to_gguf(name: str, tensors: Mapping[str, Tensor], settings: Settings) -> dict[GgufName, Tensor]:
    """Give what llama.cpp has in place of one tensor, which is nothing if it has no place. Experts must be fused."""
    tensor, position = tensors[name], find_position(name)
    if position and (fused := _FUSED.fullmatch(position.rest)) and _DOWN in settings.family.layer:
        is_gpt_oss, kind = settings.family.architecture == "gpt-oss", "bias" if fused[2] else "weight"
        pair = {key: tensors[key] for part in ("gate_up", "down") if (key := name.replace(fused[1], part)) in tensors}
        if len(tensor.shape) != (2 if fused[2] else 3) or (fused[2] and not is_gpt_oss):
            return {}
        tensor = permute(tensor, (0, 2, 1)) if find_orientations(pair).get(name) else tensor
        if fused[1] == "down":
            return {GgufName(position.layer, _DOWN, kind): tensor}
        rows = tensor.shape[1]
        halves = (
            [take(tensor, range(i, rows, 2), 1) for i in (0, 1)] if is_gpt_oss else split(tensor, 1, [rows // 2] * 2)
        )
        return {GgufName(position.layer, module, kind): half for module, half in zip((_GATE, _UP), halves, strict=True)}
    if not (place := find_gguf_name(name, settings)):
        return {}
    if _is_transposed(place, tensor, settings):
        tensor = transpose(tensor)
    if settings.family.norms_add_one and place.module.endswith("_norm"):
        tensor = add_number(tensor, 1, FLOAT32)
    return {place: adapt_rows(place, tensor, settings)}


def adapt_rows(place: GgufName, tensor: Tensor, settings: Settings) -> Tensor:
    """Reorder and scale the outputs of a weight, a bias or a LoRA factor as llama.cpp needs them."""
    if (order := _order_rows(place, tensor, settings)) is not None:
        tensor = take(tensor, order)
    return _scale_queries(place, tensor, settings, 1)


def from_gguf(
    tensors: Mapping[GgufName, Tensor], settings: Settings, undo_factors: bool
) -> Iterator[tuple[GgufName, str, Tensor]]:
    """Yield transformers' tensors, each with the name that it came from. Any without a place is left out."""
    family = settings.family
    for place, tensor in tensors.items():
        path = (family.outside if place.layer is None else family.layer).get(place.module)
        if not path or not tensor.shape or (place.kind == "bias" and not settings.has_bias(place.module)):
            continue
        path = path if place.layer is None else f"{family.stack}.{place.layer}.{path}"
        if place.module in EXPERTS:
            yield from ((place, *pair) for pair in _restore_experts(place, path, tensors, settings))
            continue
        if undo_factors:
            tensor = _scale_queries(place, tensor, settings, -1)
        if (order := _order_rows(place, tensor, settings)) is not None:
            tensor = take(tensor, np.argsort(order))
        if family.norms_add_one and place.module.endswith("_norm"):
            tensor = add_number(tensor, -1, FLOAT32)
        if place.module == f"{ROUTER}_shexp":
            tensor = reshape(tensor, (1, tensor.size))
        name = path if place.module == "attn_sinks" else f"{path}.{place.kind}"
        yield place, name, transpose(tensor) if _is_transposed(place, tensor, settings) else tensor


def _restore_experts(
    place: GgufName, path: str, tensors: Mapping[GgufName, Tensor], settings: Settings
) -> Iterator[tuple[str, Tensor]]:
    tensor = tensors[place]
    if len(tensor.shape) != (3 if place.kind == "weight" else 2) or (len(tensor.shape) == 3 and not tensor.size):
        return
    if settings.family.architecture != "gpt-oss":
        yield from ((f"{path.format(expert)}.weight", one) for expert, one in enumerate(unstack(tensor)))
        return
    if place.module != _DOWN:
        gate, up = (tensors.get(place._replace(module=module)) for module in (_GATE, _UP))
        if not (gate and up and gate.shape == up.shape):
            return
        tensor = interleave_rows(gate, up)
    name = f"{path}.{'down' if place.module == _DOWN else 'gate_up'}_proj"
    yield (f"{name}_bias", tensor) if place.kind == "bias" else (name, permute(tensor, (0, 2, 1)))


def _is_transposed(place: GgufName, tensor: Tensor, settings: Settings) -> bool:
    return settings.family.architecture == "gpt2" and place.layer is not None and len(tensor.shape) == 2


def _order_rows(place: GgufName, tensor: Tensor, settings: Settings) -> list[int] | None:
    if not (settings.family.interleaves_rope and place.module in ("attn_q", "attn_k")):
        return None
    if settings.head_size % 2 or tensor.shape[0] % settings.head_size:
        raise WeightsmithError(
            f"In {settings.label}, {place} has {tensor.shape[0]:,} rows, which are not heads of size "
            f"{settings.head_size}. Is it another model's config? Take the right one with `config`."
        )
    return np.arange(tensor.shape[0]).reshape(-1, 2, settings.head_size // 2).swapaxes(1, 2).reshape(-1).tolist()


def _scale_queries(place: GgufName, tensor: Tensor, settings: Settings, power: int) -> Tensor:
    module = next(name for name in ("attn_q_norm", "attn_q", "attn_qkv") if name in settings.family.layer)
    if place.module != module or (factor := settings.compute_query_factor(place.layer or 0)) == 1:
        return tensor
    factors = np.ones((tensor.shape[0], *[1] * (len(tensor.shape) - 1)), FLOAT32)
    factors[: settings.hidden if module == "attn_qkv" else None] = factor**power
    return cast(multiply_elements(tensor, constant(factors)), tensor.dtype)
