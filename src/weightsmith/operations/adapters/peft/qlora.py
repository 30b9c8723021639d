"""A 16-bit base as QLoRA training saw it."""

import re
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.quantised.four_bit import is_four_bit, round_trip
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.key_mapping import list_key_mappings
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.heads import USUAL_HEADS
from weightsmith.tensors.views import transpose

# Matrices that are not linear layers. A checkpoint does not record classes, so this goes by name.
_NOT_LINEAR = re.compile(
    r"(.*\.)?(\w*embed(?!\w*(proj|mapping))\w*|shared|w[tp]e|relative_attention_bias|rel_pos\w*)\.weight"
)


def as_trained(base: Checkpoint, adapter: Checkpoint, qlora: str | None) -> Checkpoint:
    """transformers quantises every linear layer but the head, whether it is adapted or not."""
    if qlora is None:
        return base
    if any(map(is_four_bit, base.tensors.values())):
        raise WeightsmithError(f"{base.label} is stored in 4 bits already, so `qlora` is not needed.")
    architecture, per_token = Architecture(base.files.config), find_roles(base.tensors).token_axes
    # transformers 5 fuses experts into bare parameters, which stay as they are.
    is_fused = PeftConfig(adapter).version >= (0, 18, 0) and not any(map(_is_an_expert, adapter.tensors))
    slots = next(list_key_mappings(base.tensors, architecture, None)).values() if is_fused else ()
    fused = {name for slot in slots if slot.stacked for name in slot.names}
    rounded = {}
    for name, tensor in base.tensors.items():
        is_matrix = name.endswith(".weight") and len(tensor.shape) == 2 and tensor.is_float
        if is_matrix and not (name in per_token or name in fused or _is_exempt(name, is_fused)):
            if name.split(".")[-2] in architecture.transposed_layers:
                rounded[name] = transpose(round_trip(transpose(tensor), qlora))
            else:
                rounded[name] = round_trip(tensor, qlora)
    result = replace(base, tensors={**base.tensors, **rounded})
    return result.with_note(f"rounded through {qlora} first, as in training", rounded)


def _is_an_expert(name: str) -> bool:
    return bool(re.search(r"\.experts\.\d", name))


def _is_exempt(name: str, is_fused: bool) -> bool:
    """Routers were linear layers until experts were fused."""
    is_router = name.endswith((".gate.weight", ".router.weight"))
    return is_fused if is_router else name.startswith(USUAL_HEADS) or bool(_NOT_LINEAR.fullmatch(name))
