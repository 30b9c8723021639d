"""Growing a model's vocabulary."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightsmith.alignment.row_map import RowMap, check_rows_can_move
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import Roles, find_roles
from weightsmith.sidefiles import SPECIAL_TOKENS, TOKENIZER_CONFIG, SideFiles
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.views import take
from weightsmith.tokenizer import editing
from weightsmith.tokenizer.chat import read_chat_template, with_chat_of
from weightsmith.tokenizer.vocabulary import Vocabulary, check_ids_are_listed, read_token_flags, read_vocabulary

_PLACEHOLDER_ID = re.compile(r"(image|video|audio)_token_(id|index)")


def grow_vocabulary(
    model: Checkpoint,
    tokenizer: SideFiles | None = None,
    add_tokens: Sequence[str] = (),
    pad_to_multiple: int = 1,
    pad_token: str | None = None,
    special_tokens: Sequence[str] = (),
) -> Checkpoint:
    """Give every token a row. New rows start at the mean of the real ones, and no row is cut."""
    roles, old = find_roles(model.tensors), read_vocabulary(model.files)
    if not roles.rows:
        raise WeightsmithError(f"{model.label} has no tensor that weightsmith knows as a token embedding.")
    if pad_to_multiple < 1 or "" in (*add_tokens, *special_tokens, pad_token):
        raise WeightsmithError("Tokens cannot be empty, and the multiple to pad to must be at least 1.")
    files = model.files if tokenizer is None else _with_tokenizer(model, old, tokenizer)
    files = _with_added(files, add_tokens, special_tokens, pad_token, model.label)
    new = read_vocabulary(files)
    needed = max([roles.common_rows - 1, *find_tokens_without_rows(roles, new, files)]) + 1
    size = -(-needed // pad_to_multiple) * pad_to_multiple
    growth = size - roles.common_rows
    if old is None and tokenizer is not None:  # with nothing to match by, rows stay where they are
        old = read_vocabulary(tokenizer)
    tensors, lengths = dict(model.tensors), {roles.rows, roles.head_rows}
    maps = {length: RowMap.by_token(old, new, length, length + growth) for length in lengths}
    for name, axis in roles.resized_axes.items():
        length = tensors[name].shape[axis]
        real = sorted(id for id in old.tokens if id < length) if old else range(length)
        mean = repeat_mean(take(tensors[name], real, axis), axis, length + growth)
        tensors[name] = maps[length].apply(tensors[name], axis, mean)
    rows = maps[roles.rows]
    if not np.array_equal(rows.sources, np.arange(roles.rows)) or (old and new and old.tokens != new.tokens):
        check_rows_can_move(model)
    result = replace(model, tensors=tensors, files=with_vocab_size_changed(files, roles, growth))
    ordinary = (text for text in add_tokens if new and text not in new.added)
    result = result.with_warning("not added, since they are ordinary tokens already, which text may split", ordinary)
    result = result.with_headline(
        f"resized from {roles.common_rows:,} to {size:,} rows", roles.resized_axes if growth else []
    )
    return result.with_headline("new tokens start at the mean row", new.select(~rows.present) if new else [])


def find_tokens_without_rows(roles: Roles, vocabulary: Vocabulary | None, files: SideFiles) -> dict[int, str]:
    """Find the tokens that the embedding or the head has no row for. One that stands for an image needs no logit."""
    inputs_only = [id for key, id in files.config.items() if _PLACEHOLDER_ID.fullmatch(key)]
    tokens = vocabulary.tokens.items() if vocabulary else ()
    return {id: text for id, text in tokens if id >= roles.rows or (id >= roles.head_rows and id not in inputs_only)}


def with_vocab_size_changed(files: SideFiles, roles: Roles, growth: int) -> SideFiles:
    """Add to the config's vocabulary size, which is the length of either the head or the embedding."""
    stated = roles.head_rows if files.setting("vocab_size") == roles.head_rows else roles.rows
    return files.with_vocab_size(stated, stated + growth)


def _with_tokenizer(model: Checkpoint, old: Vocabulary | None, tokenizer: SideFiles) -> SideFiles:
    if not (new := read_vocabulary(tokenizer)):
        raise WeightsmithError("The folder given as the tokenizer has no tokenizer.json or other vocabulary file.")
    check_ids_are_listed(tokenizer)
    files = model.files.without(model.files.tokenizer)
    if TOKENIZER_CONFIG not in tokenizer:  # a bare tokenizer.json does not say which token is BOS or EOS
        settings = model.files.without(model.files.keys() - {TOKENIZER_CONFIG, SPECIAL_TOKENS})
        files = files.with_files(settings.patch(TOKENIZER_CONFIG, {}, remove=["added_tokens_decoder"]))
    files = editing.with_added_tokens_listed(files.with_files(tokenizer.tokenizer))
    if old:
        if lost := [text for id, text in old.tokens.items() if new.find(id, old) is None]:
            raise WeightsmithError(
                f"The new tokenizer lacks tokens of {model.label}: {abridge(lost)}. resize-vocab only grows a "
                "vocabulary; give a tokenizer that extends the model's, or use `weightsmith transplant-tokenizer`."
            )
        files = editing.with_ids_moved(files, old, new)
    if (pad := editing.read_special_token(tokenizer, "pad_token")) in new.ids and pad != editing.read_special_token(
        model.files, "pad_token"
    ):
        files = editing.with_token_id(files, "pad_token_id", new.ids[pad])
    keeps_template = read_chat_template(model.files) and not read_chat_template(tokenizer)
    return with_chat_of(files, model.files if keeps_template else tokenizer)


def _with_added(
    files: SideFiles, add_tokens: Sequence[str], special: Sequence[str], pad_token: str | None, label: str
) -> SideFiles:
    wanted = dict.fromkeys([*add_tokens, *special, *filter(None, [pad_token])])
    if not wanted:
        return files
    if not (vocabulary := read_vocabulary(files)):
        raise WeightsmithError(f"{label} has no tokenizer to add tokens to. Give one with `tokenizer`.")
    absent = [text for text in wanted if text not in vocabulary.ids]
    ids = vocabulary.ids | {text: id for id, text in enumerate(absent, vocabulary.size)}
    tokens = {ids[text]: editing.Token(text, read_token_flags({"special": text == pad_token})) for text in absent}
    for text in special:  # also those that it has as ordinary tokens
        tokens[ids[text]] = editing.Token(text, read_token_flags({**vocabulary.added.get(text, {}), "special": True}))
    files = editing.with_tokens(files, vocabulary, tokens)
    if pad_token:
        files = editing.with_special_token(files, "pad_token", pad_token)
        files = editing.with_token_id(files, "pad_token_id", ids[pad_token])
    return files
