"""From a model and a donor to the model with the donor's tokenizer."""

from dataclasses import replace
from functools import cache

import numpy as np

from weightsmith import limits
from weightsmith.alignment.row_map import ABSENT, RowMap, assemble_rows, check_rows_can_move
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.operations.transplanting.matching import compare_numbers, match_tokens, read_tokens
from weightsmith.operations.transplanting.methods import METHODS, NewTokens, Space, choose_new_tokens
from weightsmith.operations.transplanting.side_files import list_needed_ids, swap_tokenizer
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape, take, transpose
from weightsmith.tokenizer.chat import read_chat_template
from weightsmith.tokenizer.token_bytes import TokenKind


def transplant(model: Checkpoint, donor: Checkpoint, method: str, k: int, seed: int) -> Checkpoint:
    """Give each of the donor's tokens a row: the model's own if it has the token, or else one that `method` makes."""
    ours, theirs = Structure(resolve_weight_tying(model)), Structure(donor)
    _check_matrices(ours, theirs, method)
    model, rows = ours.checkpoint, ours.roles.rows
    old, new = read_tokens(model, rows), read_tokens(donor)
    by_bytes, by_role = match_tokens(old, new)
    sources = by_bytes | by_role
    needed = list_needed_ids(model, donor, old, new, set(sources.values()))
    sources |= dict(enumerate(needed, new.vocabulary.size))
    size = max(_count_rows(theirs), new.vocabulary.size + len(needed))
    same_template = read_chat_template(donor.files) in (None, read_chat_template(model.files))
    if old.vocabulary is new.vocabulary and size == rows and same_template:
        raise WeightsmithError(f"Nothing would change: {model.label} already has the tokenizer of {donor.label}.")

    unknown = {id: token for id, token in sorted(new.spellings.items()) if id not in sources}
    ordinary = {id: source for id, source in by_bytes.items() if new.spellings[id].kind is not TokenKind.SPECIAL}
    fresh = choose_new_tokens(method, unknown, ordinary, old.spellings, theirs.roles.common_rows, k, seed)
    if METHODS[method].needs_donor and fresh.ids.size and not fresh.shared.size:
        raise WeightsmithError(
            f"{model.label} and {donor.label} share no ordinary token, so {method} has nothing to go by. "
            "Try `method='subword'`."
        )
    row_map = RowMap(np.array([sources.get(id, ABSENT) for id in range(size)]))
    result = swap_tokenizer(model, donor, old, new, sources)
    tensors = {**model.tensors, **_make_matrices(ours, theirs, row_map, fresh, method)}
    result = replace(result, tensors=tensors, files=result.files.with_vocab_size(rows, size))

    names, total = new.vocabulary.tokens, len(new.spellings)
    kept = f"{len(by_bytes):,} of the {total:,} tokens ({len(by_bytes) / total:.1%}) are shared, and keep their rows"
    result = result.with_headline(kept + (f"; {fresh.ids.size:,} get new rows by {method}" if fresh.ids.size else ""))
    pairs = (f"{names[id]} from {old.vocabulary.tokens[source]}" for id, source in by_role.items())
    result = result.with_note("special tokens that take the row of the token with the same role", pairs)
    left = (names[id] for id in np.setdiff1d(list(unknown), fresh.ids))
    result = result.with_warning(f"tokens that get the mean row, since {method} has nothing to go by", left)
    result = result.with_note(f"resized from {rows:,} to {size:,} rows", ours.roles.token_axes if size != rows else [])
    if numbers := compare_numbers(old, new):
        text = "the two tokenizers split numbers differently, which harms arithmetic; only one has a token for"
        result = result.with_warning(text, map(repr, numbers))
    return result


def _check_matrices(ours: Structure, theirs: Structure, method: str) -> None:
    label = ours.checkpoint.label
    if not ours.roles.rows:
        raise WeightsmithError(f"{label} has no tensor that weightsmith knows as a token embedding.")
    if ours.roles.uneven_axes:
        raise WeightsmithError(
            f"The head of {label} has {ours.roles.head_rows:,} rows and its embedding {ours.roles.rows:,}. "
            "A transplant needs a model in which each token has a row in both."
        )
    check_rows_can_move(ours.checkpoint)
    if METHODS[method].needs_donor and not theirs.roles.rows:
        raise WeightsmithError(
            f"{theirs.checkpoint.label} has no tensor that weightsmith knows as a token embedding, which {method} "
            "needs. With `method='subword'` its tokenizer is enough."
        )


def _count_rows(donor: Structure) -> int:
    """Count the donor's padding too: speculative decoding needs logits of the same length."""
    stated = donor.files.setting("vocab_size")
    if donor.roles.rows or type(stated) is not int:
        return donor.roles.rows
    limits.TOKEN_ID.check(stated, f"The vocab_size of {donor.checkpoint.label}")
    return stated


def _make_matrices(
    ours: Structure, theirs: Structure, row_map: RowMap, fresh: NewTokens, method: str
) -> dict[str, Tensor]:
    """Make each tensor that has a slice per token. Those that are tied get the same new rows."""

    @cache
    def make(tensor: Tensor, axis: int, is_output: bool) -> Tensor:
        job = (theirs.ties.head if is_output else None) or theirs.roles.matrix
        donor = _as_rows(theirs.tensors[job], theirs.roles.token_axes[job]) if job else tensor
        space = Space("head" if is_output else "embedding", matrix := _as_rows(tensor, axis), donor)
        made = [(fresh.ids, METHODS[method].make_rows(fresh, space))] if fresh.ids.size else []
        mean = repeat_mean(take(matrix, fresh.known), 0, row_map.sources.size)
        result = assemble_rows([row_map.pick(matrix, 0), *made], 0, mean)
        return reshape(result, result.shape[:1]) if len(tensor.shape) == 1 else transpose(result) if axis else result

    embedding = ours.roles.embedding
    inputs = {embedding, *ours.ties.find_partners(embedding)} if embedding else set()
    return {
        name: make(ours.tensors[name], axis, name not in inputs and "embed_tokens" not in name)
        for name, axis in ours.roles.token_axes.items()
    }


def _as_rows(tensor: Tensor, axis: int) -> Tensor:
    """View a tensor as a matrix with a row for each token. A bias becomes one column."""
    return reshape(tensor, (tensor.size, 1)) if len(tensor.shape) == 1 else transpose(tensor) if axis else tensor
