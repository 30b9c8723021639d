"""Adapters that were trained with more or fewer embedding rows than the base has."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from weightsmith.alignment.row_map import RowMap, assemble_rows, check_rows_can_move
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import Roles, find_roles
from weightsmith.operations.adapters.edits import Edit, Lowered
from weightsmith.operations.resizing import find_tokens_without_rows, grow_vocabulary, with_vocab_size_changed
from weightsmith.tensors.statistics import are_equal, repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

Edits = Mapping[str, Edit]


class SavedRows(NamedTuple):
    """One adapter's embedding or head, which is longer than the base's."""

    weight: float
    tensor: Tensor
    vocabulary: Vocabulary | None  # None if nothing tells which tokens the new rows are for


def resize_to_adapters(base: Checkpoint, lowered: Sequence[Lowered]) -> tuple[Checkpoint, Sequence[Edits]]:
    """Give the base and the edits as many rows as the largest embedding that an adapter has.

    A new row has no base value, so it starts at the weighted mean of the adapters that have it.
    """
    roles, edits = find_roles(base.tensors), [dict(one.patch.edits) for one in lowered]
    if (size := _choose_size(base, roles, edits)) is None:
        return base, edits
    check_rows_can_move(base)
    growth, tensors, guessed, averaged = size - roles.common_rows, dict(base.tensors), [], []
    vocabularies = [_find_vocabulary(one.adapter, base, roles) for one in lowered]
    for name, axis in roles.resized_axes.items():
        original = tensors[name]
        length = original.shape[axis]
        saved = [
            SavedRows(one.weight, by_name[name].start, vocabulary)
            for one, by_name, vocabulary in zip(lowered, edits, vocabularies, strict=True)
            if name in by_name and by_name[name].start.shape[axis] > length
        ]
        pieces = []
        for ids, sources in _group_new_rows(saved, axis, range(length, length + growth)):
            rows, differ = _average_rows(name, sources, ids, axis)
            pieces.append((np.array(ids), rows))
            averaged += [name] if differ else []
        if max([length, *(source.tensor.shape[axis] for source in saved)]) < size:
            guessed.append(name)
        fill = assemble_rows(pieces, axis, repeat_mean(original, axis, length + growth))
        tensors[name] = tensor = _resize(original, axis, fill)
        for by_name in (by_name for by_name in edits if name in by_name):
            edit, pad = by_name[name], partial(_resize, axis=axis, fill=zeros(tensor.dtype, tensor.shape))
            old_rows = RowMap.by_position(min(length, edit.start.shape[axis]), length + growth)
            start = tensor if edit.start == original else old_rows.apply(edit.start, axis, tensor)
            by_name[name] = Edit(start, edit.view(pad).changes)
    resized = roles.resized_axes if growth else ()
    result = (
        replace(base, tensors=tensors, files=with_vocab_size_changed(base.files, roles, growth))
        .with_note(f"resized from {roles.common_rows:,} to the adapter's {size:,} rows", resized)
        .with_note("new rows are the weighted mean of the adapters that added them", dict.fromkeys(averaged))
        .with_warning("the adapter did not save these, so new rows are the mean row", guessed)
    )
    return result, edits


def _choose_size(base: Checkpoint, roles: Roles, edits: Sequence[Edits]) -> int | None:
    """Choose the result's `common_rows`, or return None if all the adapters have the base's sizes."""
    sizes, is_resized = [], False
    for name, axis in roles.resized_axes.items():
        spare = base.tensors[name].shape[axis] - roles.common_rows
        for length in (by_name[name].start.shape[axis] for by_name in edits if name in by_name):
            is_resized |= length != roles.common_rows + spare
            # transformers resizes both to one length, and so cuts spare rows that it expects again on loading.
            sizes.append(max(length - spare, min(length, roles.common_rows)))
    return max(sizes) if is_resized else None


def _find_vocabulary(adapter: Checkpoint, base: Checkpoint, roles: Roles) -> Vocabulary | None:
    """Find the adapter's vocabulary, or else the base's if that has tokens for new rows."""
    if vocabulary := read_vocabulary(adapter.files):
        return vocabulary
    vocabulary = read_vocabulary(base.files)
    return vocabulary if find_tokens_without_rows(roles, vocabulary, base.files) else None


def _group_new_rows(saved: Sequence[SavedRows], axis: int, ids: range) -> Iterator[tuple[list[int], list[SavedRows]]]:
    """Group the rows by the adapters that give them. Padding yields to a token, and a subtracted adapter to others."""
    groups: dict[tuple[SavedRows, ...], list[int]] = defaultdict(list)
    for id in ids:
        sources = [source for source in saved if id < source.tensor.shape[axis]]
        sources = [source for source in sources if not source.vocabulary or id in source.vocabulary.tokens] or sources
        groups[tuple([source for source in sources if source.weight > 0] or sources)].append(id)
    return ((members, list(sources)) for sources, members in groups.items() if sources)


def _average_rows(name: str, sources: Sequence[SavedRows], ids: Sequence[int], axis: int) -> tuple[Tensor, bool]:
    """Return the weighted mean of the adapters' rows, and whether those differ."""
    rows = [take(source.tensor, ids, axis) for source in sources]
    if all(are_equal(rows[0], other) for other in rows[1:]):
        return rows[0], False
    if not all(source.vocabulary for source in sources):
        raise WeightsmithError(
            f"The adapters add different rows to {name}, and not each has a tokenizer to show that they are for the "
            "same tokens. Put the tokenizer that each was trained with in its folder."
        )
    weights = [to_fraction(source.weight) for source in sources]
    shares = (weight / sum(weights) for weight in weights)
    return sum_weighted(zip(shares, rows, strict=True), rows[0].dtype), True


def _resize(tensor: Tensor, axis: int, fill: Tensor) -> Tensor:
    return RowMap.by_position(tensor.shape[axis], fill.shape[axis]).apply(tensor, axis, fill)


def with_rows_for_all_tokens(merged: Checkpoint, base: Checkpoint) -> Checkpoint:
    roles = find_roles(merged.tensors)
    rows, had = roles.common_rows, find_roles(base.tensors).common_rows
    if not rows or (rows >= had and all(base.files.get(n) is f for n, f in merged.files.items() if "config" not in n)):
        return merged
    old, beyond = (
        read_vocabulary(base.files),
        find_tokens_without_rows(roles, read_vocabulary(merged.files), merged.files),
    )
    if cut := [text for id, text in beyond.items() if id < had]:
        raise WeightsmithError(
            f"The adapter's embedding has {rows:,} rows, which would cut real tokens from the {had:,} of "
            f"{base.label}: {abridge(cut)}. Was it trained on another model, or with a tokenizer that it lacks?"
        )
    if lacking := [text for id, text in beyond.items() if not old or id not in old.tokens]:
        text = "the adapter's tokenizer has tokens for which it saved no rows, so they are untrained"
        return grow_vocabulary(merged).with_warning(text, lacking)
    return merged
