"""Extracting an adapter from a fine-tune."""

from collections.abc import Sequence

from weightsmith.api.arithmetic import as_list
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.operations.extraction import lora


def extract_adapter(tuned: ModelLike, *, base: ModelLike, rank: int, exclude: Sequence[str] = ()) -> Model:
    """Find the PEFT LoRA of this rank that is nearest to `tuned - base`. What is not a linear layer is saved whole.

    The report of `save` tells how much of the change it captures. Tensors that match `exclude` are left out.
    """
    return to_model(lora.extract_adapter(to_checkpoint(tuned), to_checkpoint(base), rank, as_list(exclude)))
