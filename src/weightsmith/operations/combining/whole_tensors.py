"""What adapters save whole: modules_to_save, trainable tokens, biases and resized embeddings.

Their updates are differences from the base. Without it they add up only where the weights sum to 1, and it cancels.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.peft import ROOT
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.peft.keys import TOKEN_ROWS
from weightsmith.operations.combining.loras import MERGE_INSTEAD, Lora
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import narrow

_COPY, _ROWS, _IN_BASE = "as a module to save", "as trainable tokens", "as a part of the base"
_INEXACT = (
    "saved whole, so without the base these are the adapters' weighted mean, and not the sum of their updates; "
    "weights that sum to 1, or merge-adapter, would be exact"
)


def with_whole_tensors(result: Checkpoint, loras: Sequence[Lora]) -> Checkpoint:
    held: dict[tuple[str, str], dict[Lora, Tensor]] = defaultdict(dict)
    for lora in loras:
        keys = lora.keys
        for way, saved in ((_COPY, keys.copies), (_ROWS, keys.token_rows), (_IN_BASE, keys.overwritten)):
            for name, tensor in saved.items():
                held[way, name][lora] = tensor
        result = result.with_note(
            f"left out of {lora.adapter.name}, since a saved copy runs in their place", keys.unused
        )
    _check_no_clash(loras)
    adapted = {module for lora in loras for module in lora.keys.layers}
    tensors, inexact = dict(result.tensors), []
    for (way, name), holders in held.items():
        module, _, leaf = name.rpartition(".")
        if way == _ROWS:
            key = f"{name}.token_adapter.{TOKEN_ROWS}"
        elif (_ROWS, module) in held:
            key = f"{module}.token_adapter.base_layer.{leaf}"
        elif way == _IN_BASE and (_COPY, name) in held:
            key = f"{module}.original_module.{leaf}"
        else:
            key = f"{module}.base_layer.{leaf}" if module in adapted else name
        tensors[ROOT + key], is_exact = _average(name, holders)
        inexact += [] if is_exact or (way == _IN_BASE and _is_frozen(name, list(holders.values()))) else [name]
    result = replace(result, tensors=tensors).with_warning(_INEXACT, inexact)
    return result.with_note("saved whole, so the adapters' weighted mean", (n for _, n in held if n not in inexact))


def _is_frozen(name: str, tensors: Sequence[Tensor]) -> bool:
    """Tell an embedding that PEFT saved untrained, since it has factors or new rows. Only those rows can differ."""
    if not find_roles({name: tensors[0]}).matrix:
        return False
    first, *others = (narrow(tensor, 0, 0, tensor.shape[0] // 2) for tensor in tensors)
    return all(are_equal(first, other) for other in others)


def _average(name: str, holders: dict[Lora, Tensor]) -> tuple[Tensor, bool]:
    """Return the weighted mean, and whether the weights sum to 1. As for new tokens, subtracted adapters yield."""
    first, *others = holders.values()
    weights = [to_fraction(lora.weight) for lora in holders]
    is_exact = abs(sum(map(float, weights)) - 1) < 1e-9
    if all(are_equal(first, other, choose_working_dtype(first.dtype, other.dtype)) for other in others):
        return first, is_exact
    if not first.is_float or any(other.shape != first.shape for other in others):
        shapes = abridge(f"{list(tensor.shape)} in {lora.adapter.label}" for lora, tensor in holders.items())
        raise WeightsmithError(f"The adapters save {name} whole, and it has no mean: it is {shapes}. {MERGE_INSTEAD}")
    if not is_exact and max(weights) > 0:
        weights = [max(weight, Fraction()) for weight in weights]
    shares = (weight / sum(weights) for weight in weights)
    return sum_weighted(zip(shares, holders.values(), strict=True), choose_working_dtype(first.dtype)), is_exact


def _check_no_clash(loras: Sequence[Lora]) -> None:
    """Refuse a module that the adapters train in different ways, since PEFT wraps each in one way only."""
    seen: dict[str, tuple[Lora, str]] = {}
    for lora in loras:
        keys = lora.keys
        ways = {name.rpartition(".")[0]: _IN_BASE for name in keys.overwritten}
        ways |= dict.fromkeys(keys.layers, "with factors") | dict.fromkeys(keys.token_rows, _ROWS)
        ways |= {name.rpartition(".")[0]: _COPY for name in keys.copies}
        for module, way in ways.items():
            first, other = seen.setdefault(module, (lora, way))
            if way != other and (_COPY in (way, other) or _IN_BASE not in (way, other)):
                raise WeightsmithError(
                    f"{first.adapter.label} has {module} {other}, and {lora.adapter.label} has it {way}, which one "
                    f"adapter cannot do at once. {MERGE_INSTEAD}"
                )
            seen[module] = (lora, way) if other == _IN_BASE else (first, other)
