"""`sum(weight * scale * B @ A)` as one LoRA, whose factors are those of all the adapters side by side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import permutations

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.formats.embedded_adapters import separate_adapter
from weightsmith.history import SaveChecks
from weightsmith.naming.layers import find_part, find_position
from weightsmith.naming.matching import find_prefix_change
from weightsmith.operations.adapters.edits import make_zero_alpha_warning
from weightsmith.operations.adapters.merging import check_weights
from weightsmith.operations.combining.loras import MERGE_INSTEAD, Layout, Lora, Site
from weightsmith.operations.combining.settings import with_side_files
from weightsmith.operations.combining.whole_tensors import with_whole_tensors
from weightsmith.operations.extraction.factors import Captured, Energies, Pair, pad_to_rank, refactorise
from weightsmith.operations.slips import LARGEST_USUAL_FACTOR, warn_of_large_values
from weightsmith.tensors.sums import Change, WeightedSum
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import cast, concatenate


def combine_adapters(adapters: Sequence[Checkpoint], weights: Sequence[float], rank: int | None) -> Checkpoint:
    """Stack the adapters, and shrink the result to `rank` if that is less. The first gives the other settings."""
    check_weights(adapters, weights)
    if rank is not None and rank < 1:
        raise WeightsmithError(f"The rank must be at least 1, not {rank}.")
    adapters = list(map(_take_out_adapter, adapters))
    if not (loras := [lora for lora in map(Lora, adapters, weights) if lora.weight]):
        raise WeightsmithError("The result would change nothing: every weight is 0.")
    _check_same_names(loras)
    stacks = {site: _stack(site, loras) for site in dict.fromkeys(site for lora in loras for site in lora.updates)}
    full = max(pairs[0][1].shape[0] for _, pairs in stacks.values())
    final = min(full, rank or full)
    if list(weights) == [1] and final == full:
        raise WeightsmithError(
            f"Nothing would change: {adapters[0].label} has rank {full}. Give another adapter, `weights` or a lower "
            "`rank`."
        )
    tensors: dict[str, Tensor] = {}
    energies: list[tuple[str, Energies]] = []
    for site, (layout, pairs) in stacks.items():
        if final < full:
            shrunk = [refactorise(up, down, final) for up, down in pairs]
            energies += [(site.module, factors.energies) for factors in shrunk]
            tensors |= layout.store(site, [(factors.up, factors.down) for factors in shrunk])
        else:  # every module gets one rank, since servers such as vLLM read no rank_pattern
            tensors |= layout.store(site, [pad_to_rank(up, down, final) for up, down in pairs])
    result = with_whole_tensors(replace(loras[0].adapter, tensors=tensors), loras)
    result = with_side_files(result, loras, final)
    if not energies:
        result = result.with_headline(f"the factors are stacked to rank {full}, which loses nothing")
    result = _warn_of_zero_updates(result, loras)
    result = warn_of_large_values(result, (("--weight", weight, LARGEST_USUAL_FACTOR) for weight in weights))
    inputs = {f"adapter{number}": adapter for number, adapter in enumerate(adapters, 1)}
    idle = {role: "its weight is 0" for role, weight in zip(inputs, weights, strict=True) if not weight}
    findings = (Captured(final, tuple(energies)),) if energies else ()
    checks = SaveChecks(findings=findings, unused_tensors=idle, unused_files=idle)
    return result.with_step("combine-adapters", {"weights": list(weights), "rank": rank}, inputs, checks)


def _take_out_adapter(save: Checkpoint) -> Checkpoint:
    """A trainer's checkpoint may hold the base too, and without the original nothing tells whether that was trained."""
    adapter, base, _ = separate_adapter(save, None)
    if base is None:
        return adapter
    text = f"the base's weights in {adapter.name} are left out, which matters if any, such as biases, were trained"
    return replace(adapter, notes=tuple(dict.fromkeys((*base.notes, *adapter.notes)))).with_warning(text, base.tensors)


def _stack(site: Site, loras: Sequence[Lora]) -> tuple[Layout, list[Pair]]:
    """Stack one site's factors in float32, where the scales can go into them without a second rounding."""
    updates = {lora: lora.updates[site] for lora in loras if site in lora.updates}
    first, (layout, _, pairs) = next(iter(updates.items()))
    refuse(
        f"{first.adapter.label} and {lora.adapter.label} adapt {site.module} in different shapes. Were they trained on "
        f"one model, with one vocabulary? If so, they cannot be stacked. {MERGE_INSTEAD}"
        for lora, update in updates.items()
        if update.layout != layout
    )
    dtype = choose_working_dtype(*(factor.dtype for update in updates.values() for factor in update.pairs[0]))
    stacked = []
    for expert in range(len(pairs)):
        terms = [(lora.weight * update.scale, *update.pairs[expert]) for lora, update in updates.items()]
        ups = [WeightedSum(dtype, up.shape, None, (Change(scale, up),)) for scale, up, _ in terms]
        stacked.append((concatenate(ups, 1), concatenate([cast(down, dtype) for _, _, down in terms])))
    return layout, stacked


def _warn_of_zero_updates(result: Checkpoint, loras: Sequence[Lora]) -> Checkpoint:
    for lora in loras:
        if idle := dict.fromkeys(site.module for site, update in lora.updates.items() if not update.scale):
            warning = make_zero_alpha_warning(lora.adapter.name, "lora_alpha", idle)
            result = replace(result, notes=(*result.notes, warning))
    untrained = (lora.adapter.name for lora in loras if lora.keys.is_untrained)
    return result.with_warning("the low-rank updates of these are all zero; were they saved untrained", untrained)


def _check_same_names(loras: Sequence[Lora]) -> None:
    """Refuse adapters that have one stack of layers under two prefixes, of which a loader would find only one."""
    stacks = {lora: {at.stack for name in lora.keys.layers if (at := find_position(name))} for lora in loras}
    for first, second in permutations(loras, 2):
        for one in sorted(stacks[first] - stacks[second]):
            for other in sorted(stacks[second] - stacks[first]):
                if find_prefix_change(one, other) and find_part(f"{one}.") == find_part(f"{other}."):
                    raise WeightsmithError(
                        f"{first.adapter.label} calls the layers {one}, and {second.adapter.label} calls them {other}, "
                        f"so they were trained on different classes or releases of transformers. {MERGE_INSTEAD}"
                    )
