"""Adapters that were trained with more or fewer embedding rows than the base has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.vocabulary.checks import check_rows_can_move
from weightsmith.operations.vocabulary.resizing import grow_vocabulary
from weightsmith.tensors.statistics import are_equal, repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, narrow
from weightsmith.tokenizer.vocabulary import read_vocabulary

Edits = Mapping[str, Edit]


def resize_to_adapters(base: Checkpoint, edits: Sequence[Edits]) -> tuple[Checkpoint, Sequence[Edits]]:
    """The base and the edits, all with as many rows as the largest that an adapter has.

    A new row has no base value, so it starts at the adapter's own, whatever the adapter's weight.
    """
    roles = find_roles(base.tensors)
    sizes = {own[n].start.shape[axis] for own in edits for n, axis in roles.token_axes.items() if n in own}
    if sizes <= {roles.rows}:
        return base, edits
    check_rows_can_move(base, roles)
    size, tensors, fitted, guessed = max(sizes), dict(base.tensors), [dict(own) for own in edits], []
    for name, axis in roles.token_axes.items():
        starts = [own[name].start for own in edits if name in own]
        new_rows = _new_rows(name, [narrow(start, axis, roles.rows, size) for start in starts], axis)
        tensor = concatenate([narrow(tensors[name], axis, 0, size), *new_rows], axis)
        if missing := size - tensor.shape[axis]:
            tensor = concatenate([tensor, repeat_mean(tensors[name], axis, missing)], axis)
            guessed.append(name)
        for own in fitted:
            if edit := own.get(name):
                start = tensor if edit.start == tensors[name] else _filled(edit.start, tensor, axis)
                padded = partial(_filled, filler=zeros(tensor.dtype, tensor.shape), axis=axis)
                own[name] = Edit(start, edit.view(padded).changes)
        tensors[name] = tensor
    result = replace(base, tensors=tensors, files=base.files.with_vocab_size(roles.rows, size))
    result = result.with_note(f"resized from {roles.rows:,} to the adapter's {size:,} rows", roles.token_axes)
    return result.with_note(
        "the adapter did not save these, so new rows are the mean row", guessed, warning=True
    ), fitted


def _new_rows(name: str, offers: Sequence[Tensor], axis: int) -> list[Tensor]:
    longest = sorted(offers, key=lambda rows: rows.shape[axis])[-1:]
    if not all(are_equal(rows, narrow(longest[0], axis, 0, rows.shape[axis])) for rows in offers if rows.size):
        raise WeightsmithError(
            f"The adapters add different rows to {name}, and there is no base value to add their differences to. "
            "Merge them one after the other, or into separate models."
        )
    return longest


def _filled(tensor: Tensor, filler: Tensor, axis: int) -> Tensor:
    return concatenate([tensor, narrow(filler, axis, tensor.shape[axis], filler.shape[axis])], axis)


def with_rows_for_all_tokens(merged: Checkpoint, base: Checkpoint) -> Checkpoint:
    rows, had = find_roles(merged.tensors).rows, find_roles(base.tensors).rows
    if not rows or (rows >= had and all(base.files.get(n) is f for n, f in merged.files.items() if "config" not in n)):
        return merged
    own, theirs = read_vocabulary(base.files), read_vocabulary(merged.files)
    beyond = {id: text for id, text in theirs.tokens.items() if id >= rows} if theirs else {}
    if cut := [text for id, text in beyond.items() if id < had]:
        raise WeightsmithError(
            f"The adapter's embedding has {rows:,} rows, which would cut real tokens from the {had:,} of "
            f"{base.label}: {abridge(cut)}. Was it trained on another model, or with a tokenizer that it lacks?"
        )
    if lacking := [text for id, text in beyond.items() if not own or id not in own.tokens]:
        text = "the adapter's tokenizer has tokens for which it saved no rows, so they are untrained"
        return grow_vocabulary(merged).with_note(text, lacking, warning=True)
    return merged
