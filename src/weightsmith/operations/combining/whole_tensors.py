"""What adapters save whole: modules_to_save, trainable tokens, biases and resized embeddings.

Their updates are differences from the base. Without it they add up only where the weights sum to 1, and it cancels.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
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
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

_COPY, _ROWS, _IN_BASE = "as a module to save", "as trainable tokens", "as a part of the base"
_INEXACT = (
    "saved whole, so without the base these are the adapters' weighted mean, and not the sum of their updates; "
    "weights that sum to 1, or merge-adapter, would be exact"
)
_NEW_ROWS = (
    "if the adapters added tokens, the rows of those differ here from what merge-adapter gives, since only the base "
    "tells which rows are new"
)
_UNTRAINED = "taken to be untrained, as PEFT saves them; otherwise only weights that sum to 1 are exact"

Holders = Mapping[Lora, Tensor]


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
    vocabularies = {lora: found for lora in loras if (found := read_vocabulary(lora.adapter.files))}
    tensors, inexact, untrained, unsure = dict(result.tensors), list[str](), list[str](), list[str]()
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
        is_mean = abs(sum(lora.weight for lora in holders) - 1) < 1e-9
        is_frozen = way == _IN_BASE and _is_frozen(name, holders, vocabularies)
        tensors[ROOT + key] = _average(name, holders, can_subtract=is_mean and not is_frozen)
        if not is_mean:
            (untrained if is_frozen else inexact).append(name)
        elif not is_frozen and (way == _ROWS or _is_per_token(name, holders)):
            # merge-adapter leaves a subtracted adapter out of a new row, and counts one that left the row untrained.
            bystanders = held.get((_IN_BASE, f"{name}.weight" if way == _ROWS else name), {}).keys() - holders.keys()
            if any(lora in vocabularies for lora in (*bystanders, *(lora for lora in holders if lora.weight < 0))):
                unsure.append(name)
    result = replace(result, tensors=tensors).with_warning(_INEXACT, inexact).with_warning(_NEW_ROWS, unsure)
    result = _warn_of_tied_head(result, loras).with_note(_UNTRAINED, untrained)
    averaged = (name for _, name in held if name not in (*inexact, *untrained))
    return result.with_note("saved whole, so the adapters' weighted mean", averaged)


def _is_per_token(name: str, holders: Holders) -> bool:
    return bool(find_roles({name: next(iter(holders.values()))}).matrix)


def _is_frozen(name: str, holders: Holders, vocabularies: Mapping[Lora, Vocabulary]) -> bool:
    """Tell an embedding that PEFT saved untrained, since it has factors or new rows. Only those rows can differ."""
    if not _is_per_token(name, holders):
        return False
    if len(holders) == 1:  # with nothing to compare, look for PEFT's reason to save it
        return all(lora.touches_embeddings or lora in vocabularies for lora in holders)
    rows = min(tensor.shape[0] for tensor in holders.values())
    for vocabulary in (vocabularies[lora] for lora in holders if lora in vocabularies):
        ordinary = (id for id, text in vocabulary.tokens.items() if text not in vocabulary.added)
        rows = min(rows, 1 + max(ordinary, default=rows))
    first, *others = (narrow(tensor, 0, 0, rows) for tensor in holders.values())
    return all(are_equal(first, other, choose_working_dtype(first.dtype, other.dtype)) for other in others)


def _average(name: str, holders: Holders, can_subtract: bool) -> Tensor:
    """Return the weighted mean. Unless it can subtract, adapters with negative weights yield, as for new tokens."""
    first, *others = holders.values()
    if all(are_equal(first, other, choose_working_dtype(first.dtype, other.dtype)) for other in others):
        return first
    if not first.is_float or any(other.shape != first.shape for other in others):
        shapes = abridge(f"{list(tensor.shape)} in {lora.adapter.label}" for lora, tensor in holders.items())
        raise WeightsmithError(f"The adapters save {name} whole, and it has no mean: it is {shapes}. {MERGE_INSTEAD}")
    weights = [to_fraction(lora.weight) for lora in holders]
    if not can_subtract and max(weights) > 0:
        weights = [max(weight, Fraction()) for weight in weights]
    shares = (weight / sum(weights) for weight in weights)
    return sum_weighted(zip(shares, holders.values(), strict=True), choose_working_dtype(first.dtype))


def _warn_of_tied_head(result: Checkpoint, loras: Sequence[Lora]) -> Checkpoint:
    """PEFT hands trainable tokens on to a tied head, which then cannot also be a module to save."""
    if not any(lora.keys.token_rows for lora in loras):
        return result
    heads = (find_roles(lora.keys.copies).head for lora in loras if not lora.keys.token_rows)
    text = (
        "if the base ties its head to the embedding, merge-adapter takes the result but PEFT cannot load it, since it "
        "has trainable tokens and saves this whole"
    )
    return result.with_warning(text, dict.fromkeys(filter(None, heads)))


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
