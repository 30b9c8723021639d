"""`W + sum(weight * (merged alone - W))`, for any number of adapters of any dialect."""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.history import Note, SaveChecks
from weightsmith.naming.tying import may_tie, resolve_weight_tying
from weightsmith.operations.adapters.companions import Companions
from weightsmith.operations.adapters.dialects import AdapterOptions, import_dialect
from weightsmith.operations.adapters.edits import Edit, Lowered, Patch
from weightsmith.operations.adapters.modules import with_companions
from weightsmith.operations.adapters.rows import resize_to_adapters, with_rows_for_all_tokens
from weightsmith.operations.adapters.settings import with_settings_of
from weightsmith.operations.adapters.tokenizers import with_tokenizer_of
from weightsmith.operations.slips import LARGEST_USUAL_FACTOR, is_made_from, warn_of_large_values
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.evaluator import NotFiniteError
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.sums import Change, add_changes, sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast


def merge_adapters(
    base: Checkpoint,
    adapters: Sequence[Checkpoint],
    weights: Sequence[float],
    options: AdapterOptions,
) -> Checkpoint:
    check_weights(adapters, weights)
    ignored = _check_unknown_options(adapters, options.ignore_options)
    trained = import_dialect(adapters[0]).as_trained(base.expect(Kind.WEIGHTS), adapters[0], options.qlora)
    companions = [Companions(adapter, trained) for adapter in adapters]
    lowered = [
        Lowered(adapter, weight, import_dialect(adapter).lower(adapter, trained, options))
        for adapter, weight in zip((one.adapter for one in companions), weights, strict=True)
    ]
    _check_each_does_something(trained, lowered)
    if not (active := [one for one in lowered if one.weight]):
        raise WeightsmithError("Nothing would change: every weight is 0.")
    result = with_tokenizer_of(_apply_patches(trained, active), base, [(one.adapter, one.weight) for one in active])
    result = with_rows_for_all_tokens(result, base)
    result = with_settings_of(result, [one.adapter for one in active if one.weight > 0])
    result = with_companions(result, trained, [pair for pair in zip(companions, weights, strict=True) if pair[1]])
    inputs = {"base": base} | {f"adapter{i}" if i > 1 else "adapter": a for i, a in enumerate(adapters, 1)}
    repeated = (adapter.name for adapter in adapters if is_made_from(base, adapter))
    result = result.with_warning(f"{base.name} has these adapters merged into it already", repeated)
    result = warn_of_large_values(result, (("--weight", weight, LARGEST_USUAL_FACTOR) for weight in weights))
    parameters: dict[str, Any] = {"weights": list(weights), "rename": dict(options.rename), "qlora": options.qlora}
    rare = {"ignore_options": list(options.ignore_options), "expert_layout": options.expert_layout}
    parameters |= {key: value for key, value in rare.items() if value}
    result = replace(result, notes=(*result.notes, *ignored))
    idle = {role: "its weight is 0" for role, weight in zip(list(inputs)[1:], weights, strict=True) if not weight}
    checks = SaveChecks(trained.tensors, trained.label, unused_tensors=idle, unused_files=idle)
    return replace(result, verbatim=False).with_step("merge-adapter", parameters, inputs, checks)


def check_weights(adapters: Sequence[Checkpoint], weights: Sequence[float]) -> None:
    if len(weights) != len(adapters) or not all(map(math.isfinite, weights)):
        raise WeightsmithError(
            f"Each adapter needs one finite weight, in the same order; got {list(weights)} for {len(adapters)}."
        )


def _check_unknown_options(adapters: Sequence[Checkpoint], ignored: Collection[str]) -> list[Note]:
    """Refuse the unknown options that the user has not waived, and return notes on the others."""
    unknown = {adapter: import_dialect(adapter).list_unknown_options(adapter) for adapter in adapters}
    refuse(
        f'The config of {adapter.label} sets "{key}", and weightsmith does not know how that changes the result. If it '
        f"does not, go on with `ignore_options={[key]}`, or remove it from the file. Otherwise merge the adapter with "
        "the library that trained it."
        for adapter, keys in unknown.items()
        for key in keys
        if key not in ignored
    )
    unused = tuple(key for key in ignored if not any(key in keys for keys in unknown.values()))
    notes = [Note(f"unknown options of {adapter.name}, ignored", tuple(keys)) for adapter, keys in unknown.items()]
    notes.append(Note("--ignore-option has no effect on options that are known, or not set", unused, warning=True))
    return [note for note in notes if note.names]


def _apply_patches(base: Checkpoint, lowered: Sequence[Lowered]) -> Checkpoint:
    patches = [one.patch for one in lowered]
    ties = {name: source for patch in patches for name, source in patch.ties.items()}
    whole = replace(base, tensors={**base.tensors, **{name: base.tensors[source] for name, source in ties.items()}})
    whole, edits = resize_to_adapters(whole, lowered)
    tensors = dict(whole.tensors)
    usual = max((tensor for tensor in tensors.values() if tensor.is_float), key=lambda tensor: tensor.size).dtype
    new_heads = []
    for name in dict.fromkeys(name for by_name in edits for name in by_name):
        terms = [(one, by_name[name]) for one, by_name in zip(lowered, edits, strict=True) if name in by_name]
        if name in tensors and all(edit.start.shape == tensors[name].shape for _, edit in terms):
            tensors[name] = _sum_edits(name, tensors[name], terms)
        else:
            head = _require_agreement(name, terms)
            tensors[name] = cast(head, usual) if head.is_float else head
            new_heads.append(name)
    dropped = {name for patch in patches for name in patch.dropped}
    if lost := sorted(name for by_name in edits for name in by_name if name in dropped):
        raise WeightsmithError(f"One adapter changes {abridge(lost)}, which another's new head supersedes.")
    settings = _merge_settings(lowered)
    result = replace(
        whole,
        tensors={name: tensor for name, tensor in tensors.items() if name not in dropped},
        files=whole.files.patch(CONFIG, settings, [key for key, value in settings.items() if value is None]),
        notes=(*whole.notes, *(note for patch in patches for note in patch.notes)),
    )
    result = result.with_note("new, so taken whole", new_heads).with_note("dropped for the new head", sorted(dropped))
    return _without_copies(resolve_weight_tying(result), ties)


def _without_copies(model: Checkpoint, ties: Mapping[str, str]) -> Checkpoint:
    """Drop the tied tensors that the base did not store, where they still equal their sources."""
    tensors = model.tensors
    copies = {n for n in ties.keys() & tensors.keys() if may_tie(model) and are_equal(tensors[n], tensors[ties[n]])}
    return replace(model, tensors={name: tensor for name, tensor in tensors.items() if name not in copies})


def _sum_edits(name: str, original: Tensor, terms: Sequence[tuple[Lowered, Edit]]) -> Tensor:
    if not original.is_float:
        return cast(_require_agreement(name, terms), original.dtype)
    starts = [(to_fraction(one.weight), edit.start) for one, edit in terms if edit.start != original]
    changes = [Change(one.weight * weight, plus, minus) for one, edit in terms for weight, plus, minus in edit.changes]
    if starts:
        rest = 1 - sum((weight for weight, _ in starts), Fraction())
        original = sum_weighted([(rest, original), *starts], original.dtype)
    return add_changes(original, changes)


def _require_agreement(name: str, terms: Sequence[tuple[Lowered, Edit]]) -> Tensor:
    """Return a tensor that has no base value to weigh against, and so must be the same in all adapters."""
    (first, edit), *others = terms
    for other, other_edit in others:
        if not are_equal(edit.result, other_edit.result):
            raise WeightsmithError(
                f"{first.adapter.label} and {other.adapter.label} each bring their own {name}, "
                "and there is no base value to add their differences to. Merge them into separate models."
            )
    return edit.result


def _merge_settings(lowered: Sequence[Lowered]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for one in lowered:
        for key, value in one.patch.settings.items():
            if settings.setdefault(key, value) != value:
                raise WeightsmithError(
                    f"{one.adapter.label} needs another {key} in {CONFIG} than the adapter before it. "
                    "Merge them into separate models."
                )
    return settings


def _check_each_does_something(base: Checkpoint, lowered: Sequence[Lowered]) -> None:
    """Refuse an adapter that changes nothing, which the first tile of its smallest tensor usually disproves."""

    def is_idle(name: str, edit: Edit, patch: Patch) -> bool:
        original = base.tensors.get(patch.ties.get(name, name))
        with suppress(NotFiniteError):  # the engine reports it, with the tensor's name
            return original is not None and are_equal(original, edit.result, edit.result.precision)
        return False

    for adapter, _, patch in lowered if len(lowered) > 1 else ():  # alone, the engine's own check finds it
        edits = sorted(patch.edits.items(), key=lambda item: item[1].start.size)
        if all(is_idle(name, edit, patch) for name, edit in edits):
            raise WeightsmithError(f"{adapter.label} changes nothing: its update is zero. Was it saved untrained?")
