"""Derived buffers that old checkpoints stored and transformers now drops on load."""

import re
from collections.abc import Mapping
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.kernels.dtypes import DType
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast

STALE_BUFFERS = "stale derived buffers"  # the rule's name in summaries

_ALWAYS = re.compile(r"(.*\.)?(rotary_emb\.inv_freq|masked_bias|causal_mask|position_ids)")
_CAUSAL_MASK = re.compile(r"(.*\.)?(attn|attention|crossattention)\.bias")


def is_stale_buffer(name: str, tensor: Tensor) -> bool:
    """Tell a buffer that is never computed on, never a reason to refuse, and dropped where it has no place."""
    if not name.endswith(("bias", "freq", "mask", "ids")):  # spares most names the patterns
        return False
    return bool(_ALWAYS.fullmatch(name) or (len(tensor.shape) > 1 and _CAUSAL_MASK.fullmatch(name)))


def cast_weights(tensors: Mapping[str, Tensor], dtype: DType) -> dict[str, Tensor]:
    return {n: cast(t, dtype) if t.is_float and not is_stale_buffer(n, t) else t for n, t in tensors.items()}


def drop_stale_buffers(model: Checkpoint) -> Checkpoint:
    kept = {name: tensor for name, tensor in model.tensors.items() if not is_stale_buffer(name, tensor)}
    return replace(model, tensors=kept).with_note(f"dropped, as {STALE_BUFFERS}", sorted(model.tensors.keys() - kept))
