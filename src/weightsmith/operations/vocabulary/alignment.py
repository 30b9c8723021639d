"""Matching the rows of several models by token text."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.roles import Roles
from weightsmith.operations.vocabulary.checks import check_rows_can_move
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, take
from weightsmith.tokenizer.chat import list_chat_tokens
from weightsmith.tokenizer.editing import Token, with_tokens
from weightsmith.tokenizer.vocabulary import Vocabulary, is_reserved, read_token_flags, read_vocabulary

LEAST_OVERLAP = 0.9  # of tokenizers that descend from one another; separately trained ones can share 85%
ABSENT = -1

Arithmetic = Callable[[list[Tensor]], Tensor]


class Member(NamedTuple):
    checkpoint: Checkpoint
    roles: Roles
    gives_tokens: bool  # its added tokens join the result


@dataclass(frozen=True)
class Alignment:
    rows: Array  # [model, row of the result]: the model's row for that token, or ABSENT
    shared: Array  # [row of the result]: whether arithmetic applies
    owners: Array  # [row of the result]: the model whose row is taken where it does not, or ABSENT

    def combine(self, tensors: Sequence[Tensor | None], axis: int, arithmetic: Arithmetic | None) -> Tensor:
        """The result's tensor from each model's. With no arithmetic, every row is its owner's."""
        lead = next(tensor for tensor in tensors if tensor)
        owners, pieces, places = self.owners.copy(), [], []
        if arithmetic and self.shared.any():
            places.append(np.flatnonzero(self.shared))
            aligned = zip(tensors, self.rows, strict=True)
            pieces.append(arithmetic([take(tensor, rows[self.shared], axis) for tensor, rows in aligned if tensor]))
            owners[self.shared] = len(tensors)
        for owner, tensor in enumerate(tensors):
            if tensor:
                places.append(np.flatnonzero(owners == owner))
                pieces.append(take(tensor, self.rows[owner, places[-1]], axis))
        places.append(np.setdiff1d(np.arange(owners.size), np.concatenate(places)))
        pieces.append(repeat_mean(lead, axis, places[-1].size))
        joined = concatenate([cast(piece, lead.dtype) for piece in pieces], axis)
        return take(joined, np.argsort(np.concatenate(places)), axis)


def align(
    members: Sequence[Member], chat: int, *, rows_are_combined: bool, chat_owns_its_tokens: bool = False
) -> tuple[Checkpoint, Alignment | None]:
    """The first member with the result's tokenizer, and the alignment, unless rows already match by position.

    `chat` is the member whose template the result will have.
    """
    lead = members[0].checkpoint
    vocabularies = _vocabularies(members, rows_are_combined)
    own = vocabularies[0]
    counts = [member.roles.rows for member in members]
    whole_rows = [member.checkpoint.metadata.get("whole_rows", []) for member in members]
    if own is None or not counts[0]:
        return lead, None
    same_tokens = all(v is own or (v and v.tokens == own.tokens) for v in vocabularies)
    if same_tokens and len(set(counts)) == 1 and not any(whole_rows) and not chat_owns_its_tokens:
        return lead, None
    if rows_are_combined:
        _check_related(members, vocabularies)
    for member in () if same_tokens else members:
        check_rows_can_move(member.checkpoint, member.roles)
    needed = set(list_chat_tokens(members[chat].checkpoint.files, vocabularies[chat] or own))
    givers = [v for member, v in zip(members[1:], vocabularies[1:], strict=True) if v and member.gives_tokens]
    renamed, appended, left_out = _new_tokens(own, givers, needed, all_added=rows_are_combined)
    new = renamed | appended
    result = Vocabulary({**own.tokens, **{id: token.text for id, token in new.items()}}, own.added)
    size = max(counts[0], max(appended, default=0) + 1)
    rows = np.array([_rows(result, own, v, count, size) for v, count in zip(vocabularies, counts, strict=True)])
    rows[0, list(appended)] = ABSENT  # the lead has only padding there
    shared = (rows != ABSENT).all(0)
    for model_rows, whole in zip(rows, whole_rows, strict=True):
        shared &= ~np.isin(model_rows, whole)
    may_own = (rows != ABSENT) & np.array([[i == 0 or member.gives_tokens] for i, member in enumerate(members)])
    owners = np.where(may_own.any(0), may_own.argmax(0), ABSENT)
    # A template's token that the base lacks was trained by the chat model, whatever row the lead has for it.
    for_chat = np.isin(np.arange(size), [result.ids.get(text, ABSENT) for text in needed]) & may_own[chat]
    for_chat &= (owners != chat) & (chat_owns_its_tokens | (rows_are_combined & ~shared))
    owners[for_chat] = chat

    files = with_tokens(lead.files, own, new).with_vocab_size(counts[0], size)
    replaced = (result.tokens[int(id)] for id in np.flatnonzero(for_chat))
    kept = (result.tokens.get(int(id)) for id in np.flatnonzero(~shared & (owners == 0)))
    moved = ((rows != ABSENT) & (rows != np.arange(size))).any(0) & shared
    lead = (
        replace(lead, files=files)
        .with_note("tokens matched by text at other ids", (result.tokens[int(id)] for id in np.flatnonzero(moved)))
        .with_note(f"tokens that not every input has keep the rows of {lead.name}", filter(None, kept))
        .with_note("tokens appended with the rows of the model that added them", (t.text for t in appended.values()))
        .with_note(f"the chat template's tokens take the rows of {members[chat].checkpoint.name}", replaced)
        .with_note("reserved tokens renamed", (f"{own.tokens[id]} -> {token.text}" for id, token in renamed.items()))
        .with_note(f"tokens left out, since the tokenizer of {lead.name} cannot produce them", left_out, warning=True)
    )
    return lead, Alignment(rows, shared, owners)


def _vocabularies(members: Sequence[Member], rows_are_combined: bool) -> list[Vocabulary | None]:
    """A model saved without its tokenizer counts as having that of another with as many rows."""
    found = [read_vocabulary(member.checkpoint.files) for member in members]
    by_rows = {member.roles.rows: v for member, v in reversed(list(zip(members, found, strict=True))) if v}
    for index, (model, _, _) in enumerate(members):
        if not found[index] and (digest := model.metadata.get("vocabulary")) and any(found):
            found[index] = next((v for v in found if v and v.digest == digest), None)
            if not found[index] and rows_are_combined:
                raise WeightsmithError(
                    f"{model.label} was saved without its tokenizer, which differs from those of the other inputs. "
                    "Make the delta again as a folder."
                )
    vocabularies = [v or by_rows.get(member.roles.rows) for member, v in zip(members, found, strict=True)]
    if rows_are_combined and len({member.roles.rows for member in members} - {0}) > 1:
        sizes = ", ".join(f"{member.checkpoint.label} has {member.roles.rows:,}" for member in members)
        for member, vocabulary in zip(members, vocabularies, strict=True):
            if member.roles.rows and not vocabulary:
                raise WeightsmithError(
                    f"The embeddings differ in rows ({sizes}), and {member.checkpoint.label} has no tokenizer to "
                    f"match them by. Put its tokenizer beside it, or {_how_to_exclude(members)}"
                )
    return vocabularies


def _check_related(members: Sequence[Member], vocabularies: Sequence[Vocabulary | None]) -> None:
    own = vocabularies[0]
    for member, other in zip(members[1:], vocabularies[1:], strict=True):
        if own and other and (overlap := own.overlap(other)) < LEAST_OVERLAP:
            raise WeightsmithError(
                f"{members[0].checkpoint.label} and {member.checkpoint.label} have unrelated tokenizers: only "
                f"{overlap:.0%} of the tokens are shared. If the other weights do descend from one model, "
                f"{_how_to_exclude(members)}"
            )


def _how_to_exclude(members: Sequence[Member]) -> str:
    names = dict.fromkeys(name for member in members for name in member.roles.token_axes)
    return f"leave the embeddings out with `exclude={list(names)}`"


def _new_tokens(
    own: Vocabulary, givers: Sequence[Vocabulary], needed: set[str], all_added: bool
) -> tuple[dict[int, Token], dict[int, Token], list[str]]:
    """The givers' tokens that the lead lacks: renamed into its slots, appended, and left out."""
    renamed: dict[int, Token] = {}
    appended: dict[int, Token] = {}
    left_out: list[str] = []
    seen = set(own.ids)
    for giver in givers:
        for id, text in sorted(item for item in giver.tokens.items() if item[1] not in seen):
            seen.add(text)
            token = Token(text, giver.added.get(text) or read_token_flags({"special": True}))
            wanted = text in needed or (all_added and not is_reserved(text))
            if own.find(id, giver) == id and id not in renamed and is_reserved(own.tokens[id]):
                if wanted and own.tokens[id] not in needed:
                    renamed[id] = token
            elif text in needed or (wanted and text in giver.added):
                appended[own.size + len(appended)] = token
            elif wanted:
                left_out.append(text)
    return renamed, appended, left_out


def _rows(result: Vocabulary, own: Vocabulary, vocabulary: Vocabulary | None, count: int, size: int) -> list[int]:
    def row(id: int) -> int | None:
        if vocabulary is None:
            return None
        if id not in result.tokens:  # padding matches padding
            return None if id in vocabulary.tokens else id
        found = vocabulary.find(id, result)
        return found if found is not None or id not in own.tokens else vocabulary.find(id, own)

    return [ABSENT if found is None or found >= count else found for found in map(row, range(size))]
