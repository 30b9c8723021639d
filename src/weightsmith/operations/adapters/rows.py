"""Adapters that were trained with more or fewer embedding rows than the base has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from weightsmith.alignment.row_map import RowMap, check_rows_can_move
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.resizing import grow_vocabulary
from weightsmith.tensors.statistics import are_equal, repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow
from weightsmith.tokenizer.vocabulary import read_vocabulary

Edits = Mapping[str, Edit]


def resize_to_adapters(base: Checkpoint, edits: Sequence[Edits]) -> tuple[Checkpoint, Sequence[Edits]]:
    """Give the base and the edits as many rows as the largest embedding that an adapter has.

    A new row has no base value, so it starts at the adapter's own, whatever the adapter's weight.
    """
    roles = find_roles(base.tensors)
    sizes = {edit[n].start.shape[axis] for edit in edits for n, axis in roles.token_axes.items() if n in edit}
    if sizes <= {roles.rows}:
        return base, edits
    check_rows_can_move(base)
    size, tensors, resized, guessed = max(sizes), dict(base.tensors), [dict(edit) for edit in edits], []
    for name, axis in roles.token_axes.items():
        original, saved = tensors[name], [edit[name].start for edit in edits if name in edit]
        longest = max([original, *saved], key=lambda tensor: tensor.shape[axis])
        added = (narrow(tensor, axis, roles.rows, size) for tensor in saved if tensor.shape[axis] > roles.rows)
        if not all(are_equal(rows, narrow(longest, axis, roles.rows, roles.rows + rows.shape[axis])) for rows in added):
            raise WeightsmithError(
                f"The adapters add different rows to {name}, and there is no base value to add their differences to. "
                "Merge them one after the other, or into separate models."
            )
        if longest.shape[axis] < size:
            guessed.append(name)
        tensors[name] = tensor = _resize(original, axis, _resize(longest, axis, repeat_mean(original, axis, size)))
        for by_name in (by_name for by_name in resized if name in by_name):
            edit, pad = by_name[name], partial(_resize, axis=axis, fill=zeros(tensor.dtype, tensor.shape))
            start = tensor if edit.start == original else _resize(edit.start, axis, tensor)
            by_name[name] = Edit(start, edit.view(pad).changes)
    result = replace(base, tensors=tensors, files=base.files.with_vocab_size(roles.rows, size))
    result = result.with_note(f"resized from {roles.rows:,} to the adapter's {size:,} rows", roles.token_axes)
    text = "the adapter did not save these, so new rows are the mean row"
    return result.with_warning(text, guessed), resized


def _resize(tensor: Tensor, axis: int, fill: Tensor) -> Tensor:
    return RowMap.by_position(tensor.shape[axis], fill.shape[axis]).apply(tensor, axis, fill)


def with_rows_for_all_tokens(merged: Checkpoint, base: Checkpoint) -> Checkpoint:
    rows, had = find_roles(merged.tensors).rows, find_roles(base.tensors).rows
    if not rows or (rows >= had and all(base.files.get(n) is f for n, f in merged.files.items() if "config" not in n)):
        return merged
    old, new = read_vocabulary(base.files), read_vocabulary(merged.files)
    beyond = {id: text for id, text in new.tokens.items() if id >= rows} if new else {}
    if cut := [text for id, text in beyond.items() if id < had]:
        raise WeightsmithError(
            f"The adapter's embedding has {rows:,} rows, which would cut real tokens from the {had:,} of "
            f"{base.label}: {abridge(cut)}. Was it trained on another model, or with a tokenizer that it lacks?"
        )
    if lacking := [text for id, text in beyond.items() if not old or id not in old.tokens]:
        text = "the adapter's tokenizer has tokens for which it saved no rows, so they are untrained"
        return grow_vocabulary(merged).with_warning(text, lacking)
    return merged
