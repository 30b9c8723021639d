"""Adding to a merged model what its adapters have beside them: whole modules, weights files and new tensors."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.extra_weights import can_merge, make_weights_file, read_extra_weights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.operations.adapters.companions import Companions, put_once
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor


def with_companions(merged: Checkpoint, base: Checkpoint, weighted: Sequence[tuple[Companions, float]]) -> Checkpoint:
    """Add the adapters' new tensors and files to the merged model. Their modules replace those of the base."""
    new: dict[str, Tensor] = {}
    given = {name: file for companions, _ in reversed(weighted) for name, file in companions.files.items()}
    for companions, _ in weighted:
        for name, tensor in companions.new_tensors.items():
            put_once(new, name, tensor, "files beside the adapters")
    with_weights = tuple(name.partition("/")[0] + "/" for name in given if is_extra_weights(name))
    superseded = [
        name
        for name in merged.files.without(given)
        if ("modules.json" in given and "/" in name and name in merged.files.modules)
        or (is_extra_weights(name) and (name.startswith(with_weights) or _is_stale(name, merged, base)))
    ]
    files = merged.files.without(superseded).with_files(given)
    notes = (*merged.notes, *(note for companions, _ in weighted for note in companions.notes))
    result = replace(merged, tensors={**merged.tensors, **new}, files=files, notes=notes)
    for name in filter(is_extra_weights, given):
        holders = [(one.adapter, to_fraction(weight)) for one, weight in weighted if name in one.files]
        if (weights := [weight for _, weight in holders]) != [1]:
            result = _weigh(result, name, [(merged, 1 - sum(weights, Fraction())), *holders])
    return result.with_note("superseded by what the adapters trained", superseded)


def _is_stale(file: str, merged: Checkpoint, base: Checkpoint) -> bool:
    """Tell whether a file only repeats tensors of the base, and an adapter has changed one of them."""
    names = (read_extra_weights(merged.files[file]) or {}).keys()
    return names <= base.tensors.keys() and any(merged.tensors.get(name) != base.tensors[name] for name in names)


def _weigh(result: Checkpoint, name: str, terms: Sequence[tuple[Checkpoint, Fraction]]) -> Checkpoint:
    """Combine one file as the adapters' other weights are: `W + sum(weight * (the adapter's - W))`."""
    weights = [weight for _, weight in terms if weight]
    contents = [(name in model.files and read_extra_weights(model.files[name])) or {} for model, w in terms if w]
    if not can_merge(contents):
        text = f"not weighted, since the inputs do not all have them alike, so as in {terms[1][0].name}"
        return result.with_warning(text, [name])
    summed = dict(contents[-1])
    for key, like in contents[-1].items():
        if like.is_float:
            summed[key] = sum_weighted(zip(weights, (tensors[key] for tensors in contents), strict=True), like.dtype)
    return replace(result, files=result.files.with_files({name: make_weights_file(name, summed)}))
