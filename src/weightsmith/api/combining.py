"""Several adapters as one."""

from collections.abc import Sequence

from weightsmith.api.arguments import as_list, to_float, to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.errors import WeightsmithError
from weightsmith.operations.combining import stacking


def combine_adapters(*adapters: ModelLike, weights: Sequence[float] | None = None, rank: int | None = None) -> Model:
    """Return one LoRA whose update is the weighted sum of the adapters' updates. It needs no base.

    Its rank is the sum of theirs. A lower `rank` gives the nearest LoRA of that rank, and the report of `save` tells
    how much of the update that keeps.
    """
    if not adapters:
        raise WeightsmithError("combine_adapters needs at least one adapter.")
    opened = [to_checkpoint(adapter, adapter=True) for adapter in adapters]
    numbers = [1.0] * len(opened) if weights is None else list(map(to_float, as_list(weights)))
    return to_model(stacking.combine_adapters(opened, numbers, None if rank is None else to_integer(rank)))
