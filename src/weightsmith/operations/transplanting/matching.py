"""Which of the donor's tokens the model already has a row for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tokenizer.roles import read_roles
from weightsmith.tokenizer.token_bytes import TokenBytes, TokenKind, read_token_bytes
from weightsmith.tokenizer.vocabulary import Vocabulary, check_ids_are_listed, read_vocabulary

# A model needs these two even if one row has to serve for both, as GPT-2's does.
_ESSENTIAL_ROLES = ("eos_token", "bos_token")
LONGEST_PIECE = 64  # bytes; longer tokens are rules and runs of spaces, which shorter ones can spell
_NUMBER = re.compile(rb" ?[0-9]+")


@dataclass(frozen=True)
class Tokens:
    """One side's tokenizer."""

    vocabulary: Vocabulary
    spellings: dict[int, TokenBytes]
    roles: dict[str, int]


def read_tokens(model: Checkpoint, rows: int | None = None) -> Tokens:
    """Read a tokenizer, without the tokens that an embedding of so many `rows` has no row for."""
    if not (vocabulary := read_vocabulary(model.files)):
        raise WeightsmithError(f"{model.label} has no tokenizer.json or other vocabulary file. Put one beside it.")
    check_ids_are_listed(model.files)
    spellings = {id: t for id, t in read_token_bytes(model.files, vocabulary).items() if rows is None or id < rows}
    roles = {role: vocabulary.ids[text] for role, text in read_roles(model.files, vocabulary).items()}
    return Tokens(vocabulary, spellings, {role: id for role, id in roles.items() if id in spellings})


def match_tokens(old: Tokens, new: Tokens) -> tuple[dict[int, int], dict[int, int]]:
    """Map new ids to old ones: first those with the same bytes, and second the special ones with the same role.

    A row goes to one token, since two equal rows in a head would each get the token's whole probability.
    """
    ids = {token: id for id, token in sorted(old.spellings.items(), reverse=True)}
    by_bytes = {id: ids.pop(token) for id, token in sorted(new.spellings.items()) if token in ids}
    by_role: dict[int, int] = {}
    for role, id in new.roles.items():
        if role in old.roles and id not in by_bytes and id not in by_role:
            is_free = ids.pop(old.spellings[old.roles[role]], None) is not None
            by_role |= {id: old.roles[role]} if is_free or role in _ESSENTIAL_ROLES else {}
    # What is left may be a fallback byte on one side only, or special on one side only.
    rest = {token.data: id for token, id in ids.items()}
    unmatched = ((id, t.data) for id, t in sorted(new.spellings.items()) if id not in by_bytes and id not in by_role)
    return by_bytes | {id: rest.pop(data) for id, data in unmatched if data in rest}, by_role


def split_tokens(new: Mapping[int, TokenBytes], old: Mapping[int, TokenBytes]) -> dict[int, tuple[int, ...]]:
    """Spell each new token of text with old ones, if any fit. A fallback byte serves where no ordinary token does."""
    kinds = TokenKind.FALLBACK, TokenKind.TEXT
    ids = {token.data: id for kind in kinds for id, token in old.items() if token.kind is kind}
    return {id: p for id, token in new.items() if token.kind is TokenKind.TEXT and (p := _split(token.data, ids))}


def _split(data: bytes, ids: Mapping[bytes, int]) -> tuple[int, ...]:
    """Use the fewest tokens, and then the lowest ids, which are the commonest. The bytes need not be whole letters."""
    best: list[tuple[int, int, int, tuple[int, ...]]] = [(0, 0, 0, ())]  # bytes left out, count, sum of ids, ids
    for end in range(1, len(data) + 1):
        choices = [(best[-1][0] + 1, *best[-1][1:])]
        for start in range(max(0, end - LONGEST_PIECE), end):
            if (id := ids.get(data[start:end])) is not None:
                lost, count, total, before = best[start]
                choices.append((lost, count + 1, total + id, (*before, id)))
        best.append(min(choices))
    return best[-1][-1]


def compare_numbers(old: Tokens, new: Tokens) -> list[str]:
    """List the numbers that are one token for only one of the tokenizers, those without a leading space first."""
    here, there = ({t.data for t in side.spellings.values() if _NUMBER.fullmatch(t.data)} for side in (old, new))
    return [data.decode() for data in sorted(here ^ there, key=lambda data: (data[:1] == b" ", len(data), data))]
