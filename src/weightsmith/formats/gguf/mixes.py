"""llama.cpp's mixes: which type each tensor gets."""

from typing import NamedTuple

from weightsmith.codecs.ggml import GGML_TYPES, GgmlType
from weightsmith.formats.gguf.families import EMBEDDING, HEAD, ROUTER
from weightsmith.formats.gguf.weights import GgufName
from weightsmith.tensors.boxes import Shape

# With the number of each in general.file_type.
MIXES = {"F32": 0, "F16": 1, "BF16": 32, "Q8_0": 7, "Q6_K": 18, "Q5_K_M": 17, "Q5_K_S": 16, "Q4_K_M": 15, "Q4_K_S": 14}
MIXES |= {"Q4_0": 2, "Q3_K_M": 12, "Q2_K": 10}
_FOR_SHORT_ROWS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}


class Outline(NamedTuple):
    """What the choice depends on, besides the tensor."""

    architecture: str
    layers: int
    heads_per_kv_head: int
    experts: int
    has_head: bool
    has_importance: bool


def is_matrix(name: GgufName, shape: Shape) -> bool:
    """Tell a tensor that may have any type from those that llama.cpp needs in float32."""
    return name.kind == "weight" and len(shape) > 1 and not name.module.startswith((ROUTER, "position_embd"))


def choose_type(mix: str, name: GgufName, shape: Shape, model: Outline) -> GgmlType:
    chosen = mix if mix.endswith(("F32", "F16")) else _choose_by_role(mix, name, model)
    if shape[-1] % GGML_TYPES[chosen].block_values:
        chosen = _FOR_SHORT_ROWS.get(chosen, "F16")
    return GGML_TYPES["F16" if shape[-1] % GGML_TYPES[chosen].block_values else chosen]


def _choose_by_role(mix: str, name: GgufName, model: Outline) -> str:
    own, layer, eighth = mix[:4], name.layer or 0, model.layers // 8
    gets_more = mix in ("Q4_K_M", "Q5_K_M") and (
        layer < eighth or layer >= 7 * model.layers // 8 or (layer - eighth) % 3 == 2
    )
    if name.module == (HEAD if model.has_head else EMBEDDING):
        return "Q8_0" if mix == "Q8_0" else "Q6_K"
    if model.experts == 8 and name.module in ("attn_k", "attn_v", "attn_qkv"):
        return "Q8_0"
    if name.module in ("attn_v", "attn_qkv"):
        chosen = {
            "Q4_K_S": "Q5_K" if layer < 4 else own,
            "Q3_K_M": "Q5_K" if layer < 2 else "Q4_K",
            "Q2_K": "Q4_K" if model.heads_per_kv_head >= 4 else "Q3_K",
        }.get(mix, "Q6_K" if gets_more else own)
        is_llama_70b = model.architecture == "llama" and model.heads_per_kv_head > 1
        is_70b = model.layers == 80 and (is_llama_70b or model.architecture == "qwen2")
        return "Q5_K" if is_70b and chosen in ("Q3_K", "Q4_K") else chosen
    if name.module.startswith("ffn_down"):
        return {
            "Q4_K_S": "Q5_K" if layer < eighth else own,
            "Q4_0": "Q4_1" if layer < eighth and model.has_importance else own,
            "Q3_K_M": "Q5_K" if layer < model.layers // 16 else "Q4_K",
            "Q2_K": "Q3_K",
        }.get(mix, "Q6_K" if gets_more else own)
    if name.module == "attn_output":
        if model.experts == 8:
            return "Q5_K" if mix in ("Q2_K", "Q3_K_M", "Q4_K_S", "Q4_K_M") else own
        return {"Q3_K_M": "Q4_K", "Q2_K": "Q3_K"}.get(mix, own)
    return own
