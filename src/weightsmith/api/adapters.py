"""Merging adapters, and extracting one from a fine-tune."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from weightsmith.api.arguments import as_list, to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.embedded_adapters import separate_adapter
from weightsmith.formats.registry import normalise_checkpoint
from weightsmith.operations.adapters.dialects import EXPERT_LAYOUTS, AdapterOptions, import_dialect
from weightsmith.operations.adapters.merging import merge_adapters
from weightsmith.operations.adapters.named_base import compare_with_named_base
from weightsmith.operations.adapters.own_base import fit_to_base
from weightsmith.operations.extraction import lora
from weightsmith.sidefiles import CONFIG

_UNSLOTH_REVISION = "@unsloth"  # older Unsloth wrote it into every adapter's config; there is no such branch


def merge_adapter(
    base: ModelLike | None,
    *adapters: ModelLike,
    weights: Sequence[float] | None = None,
    rename: Mapping[str, str] | None = None,
    qlora: str | None = None,
    ignore_options: Sequence[str] = (),
    expert_layout: str | None = None,
    alpha: float | None = None,
) -> Model:
    """Return `base + sum(weight * (base with that adapter alone - base))`, with the adapters' tokenizer, if any.

    With None for the base, it is the model that the adapters name. `rename` replaces parts of the adapters' names
    to give the base's. `qlora` ("nf4", "fp4", "nf4-double", "fp4-double") first rounds the base as training did.
    `ignore_options` lets those unknown keys of the adapters' configs through. `expert_layout` ("rank_major",
    "grouped_by_expert") says how lora_B holds fused experts, in adapters that do not record it. `alpha` is LoRA's,
    for adapters that do not store it.

    An adapter may be a trainer's checkpoint of a PEFT model, or a model with LoRA layers in it, which is its own base.
    """
    if not adapters:
        raise WeightsmithError("merge_adapter needs the base, or None, and then at least one adapter.")
    if expert_layout not in (None, *EXPERT_LAYOUTS):
        raise WeightsmithError(f"`expert_layout` is {' or '.join(EXPERT_LAYOUTS)}, not {expert_layout}.")
    separated = [separate_adapter(to_checkpoint(adapter, adapter=True), alpha) for adapter in adapters]
    own_base = separated[0].base and normalise_checkpoint(separated[0].base)
    model = _choose_base([one.adapter for one in separated], own_base) if base is None else to_checkpoint(base)
    opened = [fit_to_base(one, model) for one in separated]
    weights = [1.0] * len(opened) if weights is None else [float(weight) for weight in as_list(weights)]
    options = AdapterOptions(rename or {}, qlora, as_list(ignore_options), expert_layout)
    merged = merge_adapters(model, opened, weights, options)
    notes = () if base is None else filter(None, (compare_with_named_base(model, adapter) for adapter in opened))
    return to_model(replace(merged, notes=(*merged.notes, *notes)))


def _choose_base(adapters: Sequence[Checkpoint], own_base: Checkpoint | None) -> Checkpoint:
    if own_base and CONFIG in own_base.files:
        return own_base
    if model := open_named_base(adapters, to_checkpoint) or own_base:
        return model
    raise WeightsmithError("The adapter names no base. Give the model with `base`.")


def open_named_base(adapters: Sequence[Checkpoint], open_base: Callable[[str], Checkpoint]) -> Checkpoint | None:
    """Open the base that the adapters name, or return None if they name none."""
    stated = {name for adapter in adapters if (name := import_dialect(adapter).find_base_name(adapter))}
    if not (names := sorted({name.removesuffix(_UNSLOTH_REVISION) for name in stated})):
        return None
    if len(names) > 1:
        raise WeightsmithError(f"The adapters name different bases: {abridge(names)}. Give the model with `base`.")
    try:
        base = open_base(names[0])
    except WeightsmithError as error:
        raise WeightsmithError(f"{error}\nThat is the base that the adapter names. Give another with `base`.") from None
    base = base.with_headline(f"the base is {base.name}, which the adapter names")
    if names[0] + _UNSLOTH_REVISION in stated:
        return base.with_note(
            'the adapter\'s revision "unsloth" is only a mark of Unsloth, so the default branch is used'
        )
    return base


def extract_adapter(tuned: ModelLike, *, base: ModelLike, rank: int, exclude: Sequence[str] = ()) -> Model:
    """Find the PEFT LoRA of this rank that is nearest to `tuned - base`. What is not a linear layer is saved whole.

    The report of `save` tells how much of the change it captures. Tensors that match `exclude` are left out.
    """
    return to_model(lora.extract_adapter(to_checkpoint(tuned), to_checkpoint(base), to_integer(rank), as_list(exclude)))
