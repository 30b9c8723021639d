"""A 16-bit base as QLoRA training saw it."""

import re
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.quantised.four_bit import is_four_bit, round_trip
from weightsmith.naming.layers import split_indices
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.heads import USUAL_HEADS
from weightsmith.tensors.views import transpose

# Matrices that are not linear layers. A checkpoint does not record classes, so this goes by name.
_NOT_LINEAR = re.compile(
    r"(.*\.)?(\w*embed(?!\w*(proj|mapping))\w*|shared|w[tp]e|relative_attention_bias|rel_pos\w*)\.weight"
)


def as_trained(base: Checkpoint, adapter: Checkpoint, qlora: str | None) -> Checkpoint:
    """Round every linear layer but the head through 4 bits, as transformers does whether it is adapted or not."""
    if qlora is None:
        return base
    if any(map(is_four_bit, base.tensors.values())):
        raise WeightsmithError(f"{base.label} is stored in 4 bits already, so `qlora` is not needed.")
    structure = Structure(base)
    # transformers 5 fuses experts into bare parameters, which stay as they are.
    is_fused = PeftConfig(adapter).version >= (0, 18, 0) and not any(
        len(split_indices(n)[1]) > 1 and ".experts." in n for n in adapter.tensors
    )
    fused = {name for view in structure.parameters.values() if is_fused and view.stacked for name in view.names}
    rounded = {}
    for name, tensor in base.tensors.items():
        is_matrix = name.endswith(".weight") and len(tensor.shape) == 2 and tensor.is_float
        if is_matrix and not (name in structure.roles.token_axes or name in fused or _is_exempt(name, is_fused)):
            if name.split(".")[-2] in structure.architecture.transposed_layers:
                rounded[name] = transpose(round_trip(transpose(tensor), qlora))
            else:
                rounded[name] = round_trip(tensor, qlora)
    result = replace(base, tensors={**base.tensors, **rounded})
    result = result.with_headline(f"the base is rounded through {qlora} first, as in training")
    return result.with_note(f"rounded through {qlora}", rounded)


def _is_exempt(name: str, is_fused: bool) -> bool:
    """Tell a matrix that is not quantised. Routers were linear layers until experts were fused."""
    is_router = name.endswith((".gate.weight", ".router.weight"))
    return is_fused if is_router else name.startswith(USUAL_HEADS) or bool(_NOT_LINEAR.fullmatch(name))
