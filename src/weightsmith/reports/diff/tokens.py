"""Two vocabularies side by side, and the rows of their embeddings matched by token text."""

from typing import NamedTuple

import numpy as np

from weightsmith.alignment.row_map import RowMap
from weightsmith.kernels.dtypes import Array
from weightsmith.reports.diff.distance import DD, Distance, sum_distances
from weightsmith.tokenizer.vocabulary import Vocabulary

MOST_MOVED = 24


class TokenChanges(NamedTuple):
    only_in_a: tuple[str, ...] = ()
    only_in_b: tuple[str, ...] = ()
    other_ids: tuple[str, ...] = ()


class MovedToken(NamedTuple):
    tensor: str
    id: int  # in A
    text: str | None
    distance: float  # |b - a| of its row
    relative_norm: float | None


def compare_tokens(a: Vocabulary | None, b: Vocabulary | None) -> TokenChanges:
    if a is None or b is None or a is b:
        return TokenChanges()
    return TokenChanges(
        tuple(text for _, text in sorted(a.tokens.items()) if text not in b.ids),
        tuple(text for _, text in sorted(b.tokens.items()) if text not in a.ids),
        tuple(text for id, text in sorted(a.tokens.items()) if text in b.ids and b.tokens.get(id) != text),
    )


def match_rows(a: Vocabulary | None, b: Vocabulary | None, rows_a: int, rows_b: int) -> RowMap:
    """Map B's rows to A's by token, and by position where neither side's row has a match."""
    rows = RowMap.by_token(b, a, rows_b, rows_a)
    return rows.fall_back_on(RowMap.by_position(rows_b, rows_a).limit(~np.isin(np.arange(rows_a), rows.sources)))


def find_most_moved(tensor: str, figures: Array, ids: Array, vocabulary: Vocabulary | None) -> list[MovedToken]:
    """Rank rows by absolute distance, since any nudge to an untrained row is large in relative terms."""

    def moved(id: int, row: Distance) -> MovedToken:
        text = vocabulary.tokens.get(id) if vocabulary else None
        return MovedToken(tensor, id, text, row.dd**0.5, row.relative_norm)

    order = np.argsort(-figures[:, DD], kind="stable")[:MOST_MOVED]
    usable = (row for row in order if 0 < figures[row, DD] < np.inf)
    return [moved(int(ids[row]), sum_distances(figures[row])) for row in usable]
