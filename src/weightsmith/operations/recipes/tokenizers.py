"""The tokenizer of a merge, and the row that each model has for each of its tokens."""

from collections.abc import Sequence
from dataclasses import replace

from weightsmith.alignment.row_map import RowMap
from weightsmith.alignment.side_files import borrow_tokenizer, find_vocabulary
from weightsmith.alignment.tokens import align_tokens
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.structure import Structure
from weightsmith.operations.recipes.schema import Tokenizer
from weightsmith.operations.recipes.templates import find_commonest_template
from weightsmith.sidefiles import SideFiles
from weightsmith.tokenizer.chat import read_chat_template, read_stop_ids, with_stop_ids
from weightsmith.tokenizer.editing import (
    Token,
    read_special_token,
    with_added_tokens_listed,
    with_ids_moved,
    with_token_id,
    with_tokens,
)
from weightsmith.tokenizer.vocabulary import Vocabulary, is_reserved, read_token_flags, read_vocabulary


def keep_tokenizer(
    models: Sequence[Structure], template: str | None, rows_are_combined: bool
) -> tuple[Checkpoint, Sequence[RowMap]]:
    """Keep the first model's tokenizer, with the tokens that the model which gives the chat template added.

    There are no maps where the rows already match by position.
    """
    primary = borrow_tokenizer(models)
    checkpoints, source = [primary, *(model.checkpoint for model in models[1:])], 0
    if template == "auto" or not (template or read_chat_template(primary.files)):
        source = checkpoints.index(find_commonest_template(checkpoints) or primary)
    models = [Structure(primary), *models[1:]]
    aligned, alignment = align_tokens(models, [source], source, rows_are_combined=rows_are_combined)
    if not alignment:
        return primary, []
    old, new = (require_vocabulary(Structure(model), []) for model in (primary, aligned))
    others = filter(None, (read_vocabulary(model.files) for model in models[1:]))
    lost = dict.fromkeys(t for other in others for t in other.ids if t not in new.ids and not is_reserved(t))
    result = replace(primary, files=aligned.files)
    result = result.with_note("tokens added for the chat template", [text for text in new.added if text not in old.ids])
    text = "tokens left out, which `tokenizer_source: union` would keep"
    return result.with_warning(text, lost), alignment.maps


def build_tokenizer(
    models: Sequence[Structure], section: Tokenizer, source: Checkpoint
) -> tuple[Checkpoint, Sequence[RowMap]]:
    """Take the source's tokenizer, and add the tokens that the recipe's section asks for."""
    primary, vocabularies = models[0].checkpoint, {model: require_vocabulary(model, models) for model in models}
    if not (start := read_vocabulary(source.files)):
        raise WeightsmithError(f"The recipe takes its tokenizer from {source.label}, which has none.")
    files = primary.files
    if source.files is not files:
        files = _swap_tokenizer(files, vocabularies[models[0]], source.files, start)
    offered: dict[str, Token] = {}
    for model, other in vocabularies.items() if section.source == "union" else ():
        for text in (text for id, text in sorted(other.tokens.items()) if id < model.roles.rows):
            if text not in start.ids and text not in offered:
                offered[text] = Token(text, other.added.get(text) or read_token_flags({"normalized": True}))
    for text in (text for text in section.tokens if text not in start.ids):
        flags = next((other.added[text] for other in vocabularies.values() if text in other.added), None)
        offered.setdefault(text, Token(text, flags or read_token_flags({})))
    new = Vocabulary({**start.tokens, **dict(enumerate(offered, start.size))}, start.added)
    maps = [RowMap.by_token(old, new, m.roles.rows, new.size, text_only=True) for m, old in vocabularies.items()]
    result = replace(primary, files=with_tokens(files, start, dict(enumerate(offered.values(), start.size))))
    result = result.with_note(f"config from {primary.name}, and tokenizer from {source.name}")
    return result.with_note("tokens added to it", offered), maps


def require_vocabulary(model: Structure, others: Sequence[Structure]) -> Vocabulary:
    if not (vocabulary := find_vocabulary(model, others)):
        raise WeightsmithError(f"{model.checkpoint.label} has no tokenizer to match its rows by. Put one beside it.")
    return vocabulary


def _swap_tokenizer(files: SideFiles, old: Vocabulary, source: SideFiles, new: Vocabulary) -> SideFiles:
    files = without_tokenizer(files).with_files({**source.tokenizer, **source.templates})
    files = with_ids_moved(with_added_tokens_listed(files), old, new)
    for role in ("bos_token", "pad_token"):
        if (id := new.ids.get(read_special_token(source, role) or "")) is not None:
            files = with_token_id(files, f"{role}_id", id)
    return with_stop_ids(files, [*read_stop_ids(source, new), *read_stop_ids(files, new)])


def without_tokenizer(files: SideFiles) -> SideFiles:
    return files.without([*files.tokenizer, *files.templates])
