"""Growing a model's vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightsmith.alignment.row_map import RowMap, check_rows_can_move
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.roles import find_roles
from weightsmith.sidefiles import SPECIAL_TOKENS, TOKENIZER_CONFIG, SideFiles
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.views import take
from weightsmith.tokenizer import editing
from weightsmith.tokenizer.chat import read_chat_template, with_chat_of
from weightsmith.tokenizer.vocabulary import Vocabulary, check_ids_are_listed, read_token_flags, read_vocabulary


def grow_vocabulary(
    model: Checkpoint,
    tokenizer: SideFiles | None = None,
    add_tokens: Sequence[str] = (),
    pad_to_multiple: int = 1,
    pad_token: str | None = None,
) -> Checkpoint:
    """Give every token a row. New rows start at the mean of the real ones, and no row is cut."""
    roles, old = find_roles(model.tensors), read_vocabulary(model.files)
    if not roles.rows:
        raise WeightsmithError(f"{model.label} has no tensor that weightsmith knows as a token embedding.")
    if pad_to_multiple < 1 or "" in (*add_tokens, pad_token):
        raise WeightsmithError("Tokens cannot be empty, and the multiple to pad to must be at least 1.")
    files = model.files if tokenizer is None else _with_tokenizer(model, old, tokenizer)
    files = _with_added(files, add_tokens, pad_token, model.label)
    new = read_vocabulary(files)
    size = -(-max(roles.rows, new.size if new else 0) // pad_to_multiple) * pad_to_multiple
    if old is None and tokenizer is not None:  # with nothing to match by, rows stay where they are
        old = read_vocabulary(tokenizer)
    rows = RowMap.by_token(old, new, roles.rows, size)
    real = sorted(id for id in old.tokens if id < roles.rows) if old else range(roles.rows)
    tensors = dict(model.tensors)
    for name, axis in roles.token_axes.items():
        tensors[name] = rows.apply(tensors[name], axis, repeat_mean(take(tensors[name], real, axis), axis, size))
    if not np.array_equal(rows.sources, np.arange(roles.rows)) or (old and new and old.tokens != new.tokens):
        check_rows_can_move(model)
    files = files.with_vocab_size(roles.rows, size)
    result = replace(model, tensors=tensors, files=files)
    resized = roles.token_axes if size != roles.rows else []
    result = result.with_note(f"resized from {roles.rows:,} to {size:,} rows", resized)
    return result.with_note("new tokens start at the mean row", new.select(~rows.present) if new else [])


def _with_tokenizer(model: Checkpoint, old: Vocabulary | None, tokenizer: SideFiles) -> SideFiles:
    if not (new := read_vocabulary(tokenizer)):
        raise WeightsmithError("The folder given as the tokenizer has no tokenizer.json or other vocabulary file.")
    check_ids_are_listed(tokenizer)
    files = model.files.without(model.files.tokenizer)
    if TOKENIZER_CONFIG not in tokenizer:  # a bare tokenizer.json does not say which token is BOS or EOS
        settings = model.files.without(model.files.keys() - {TOKENIZER_CONFIG, SPECIAL_TOKENS})
        files = files.with_files(settings.patch(TOKENIZER_CONFIG, {}, remove=["added_tokens_decoder"]))
    files = files.with_files(tokenizer.tokenizer)
    if old:
        if lost := [text for id, text in old.tokens.items() if new.find(id, old) is None]:
            raise WeightsmithError(
                f"The new tokenizer lacks tokens of {model.label}: {abridge(lost)}. resize-vocab only grows a "
                "vocabulary; give a tokenizer that extends the model's."
            )
        files = editing.with_ids_moved(files, old, new)
    if (pad := editing.read_special_token(tokenizer, "pad_token")) in new.ids and pad != editing.read_special_token(
        model.files, "pad_token"
    ):
        files = editing.with_token_id(files, "pad_token_id", new.ids[pad])
    keeps_template = read_chat_template(model.files) and not read_chat_template(tokenizer)
    return with_chat_of(files, model.files if keeps_template else tokenizer)


def _with_added(files: SideFiles, add_tokens: Sequence[str], pad_token: str | None, label: str) -> SideFiles:
    wanted = dict.fromkeys([*add_tokens, *filter(None, [pad_token])])
    if not wanted:
        return files
    if not (vocabulary := read_vocabulary(files)):
        raise WeightsmithError(f"{label} has no tokenizer to add tokens to. Give one with `tokenizer`.")
    absent = [text for text in wanted if text not in vocabulary.ids]
    ids = vocabulary.ids | {text: id for id, text in enumerate(absent, vocabulary.size)}
    tokens = {ids[text]: editing.Token(text, read_token_flags({"special": text == pad_token})) for text in absent}
    files = editing.with_tokens(files, vocabulary, tokens)
    if pad_token:
        files = editing.with_special_token(files, "pad_token", pad_token)
        files = editing.with_token_id(files, "pad_token_id", ids[pad_token])
    return files
