"""The tokenizer of a merge, and the row that each model has for each of its tokens."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.recipes.anatomy import Anatomy
from weightsmith.operations.recipes.schema import Tokenizer
from weightsmith.operations.recipes.templates import find_commonest_template, without_template
from weightsmith.operations.vocabulary.alignment import ABSENT, Member, align
from weightsmith.sidefiles import SideFiles
from weightsmith.tokenizer.chat import read_chat_template, read_stop_ids, select_template_files, with_stop_ids
from weightsmith.tokenizer.editing import Token, read_special_token, with_ids_moved, with_token_id, with_tokens
from weightsmith.tokenizer.vocabulary import (
    Vocabulary,
    is_reserved,
    read_token_flags,
    read_vocabulary,
    select_tokenizer_files,
)


def own_tokenizer(models: Sequence[Anatomy], wanted: str | None, combined: bool) -> tuple[Checkpoint, Array | None]:
    """The first model's tokenizer, with the added tokens of the model that gives the chat template.

    The rows are None where they already match by position.
    """
    lead = models[0].checkpoint
    lenders = (
        m.checkpoint
        for m in models
        if m.roles.rows == models[0].roles.rows and select_tokenizer_files(m.checkpoint.files)
    )
    if lead.files and (lender := next(lenders, lead)) is not lead:
        lead = replace(lead, files=lead.files.with_files(select_tokenizer_files(lender.files)))
        lead = lead.with_note(f"tokenizer from {lender.name}, since {lead.name} has none")
    checkpoints = [lead, *(model.checkpoint for model in models[1:])]
    donor = (
        find_commonest_template(checkpoints)
        if wanted == "auto" or not (wanted or read_chat_template(lead.files))
        else None
    )
    members = [Member(own, model.roles, own is donor) for own, model in zip(checkpoints, models, strict=True)]
    aligned, alignment = align(members, checkpoints.index(donor or lead), rows_are_combined=combined)
    if not alignment:
        return lead, None
    old, new = read_vocabulary(lead.files), read_vocabulary(aligned.files)
    theirs = [vocabulary for model in checkpoints[1:] if (vocabulary := read_vocabulary(model.files))]
    lost = (text for own in theirs for text in own.ids if new and text not in new.ids and not is_reserved(text))
    result = (
        replace(lead, files=aligned.files)
        .with_note(
            "tokens added for the chat template", [t for t in new.added if t not in old.ids] if old and new else []
        )
        .with_note("tokens left out, which `tokenizer_source: union` would keep", dict.fromkeys(lost), warning=True)
    )
    return result, alignment.rows


def chosen_tokenizer(models: Sequence[Anatomy], section: Tokenizer, donor: Checkpoint) -> tuple[Checkpoint, Array]:
    """The donor's tokenizer, with the tokens that the recipe's section adds to it."""
    lead, vocabularies = models[0].checkpoint, [vocabulary_of(model, models) for model in models]
    if not (vocabulary := read_vocabulary(donor.files)):
        raise WeightsmithError(f"The recipe takes its tokenizer from {donor.label}, which has none.")
    files = lead.files if donor.files is lead.files else _swapped(lead.files, vocabularies[0], donor.files, vocabulary)
    offered: dict[str, Token] = {}
    for model, own in zip(models, vocabularies, strict=True) if section.source == "union" else ():
        for text in (text for id, text in sorted(own.tokens.items()) if id < model.roles.rows):
            if text not in vocabulary.ids and text not in offered:
                offered[text] = Token(text, own.added.get(text) or read_token_flags({"normalized": True}))
    for text in (text for text in section.tokens if text not in vocabulary.ids):
        flags = next((own.added[text] for own in vocabularies if text in own.added), read_token_flags({}))
        offered.setdefault(text, Token(text, flags))
    added = dict(enumerate(offered.values(), vocabulary.size))
    texts = [*map(vocabulary.tokens.get, range(vocabulary.size)), *offered]
    rows = np.array([[own.ids.get(text or "", ABSENT) for text in texts] for own in vocabularies])
    rows[rows >= np.array([[model.roles.rows] for model in models])] = ABSENT
    result = replace(lead, files=with_tokens(files, vocabulary, added))
    return result.with_note(f"tokenizer from {donor.name}").with_note("tokens added to it", offered), rows


def vocabulary_of(model: Anatomy, others: Sequence[Anatomy]) -> Vocabulary:
    """A model saved without its tokenizer counts as having that of another with as many rows."""
    found = (read_vocabulary(m.checkpoint.files) for m in (model, *others) if m.roles.rows == model.roles.rows)
    if not (vocabulary := next(filter(None, found), None)):
        raise WeightsmithError(f"{model.checkpoint.label} has no tokenizer to match its rows by. Put one beside it.")
    return vocabulary


def _swapped(files: SideFiles, old: Vocabulary, donor: SideFiles, new: Vocabulary) -> SideFiles:
    files = without_template(files.without(select_tokenizer_files(files)))
    files = with_ids_moved(
        files.with_files(select_tokenizer_files(donor)).with_files(select_template_files(donor)), old, new
    )
    for role in ("bos_token", "pad_token"):
        if (id := new.ids.get(read_special_token(donor, role) or "")) is not None:
            files = with_token_id(files, f"{role}_id", id)
    return with_stop_ids(files, [*read_stop_ids(donor, new), *read_stop_ids(files, new)])
