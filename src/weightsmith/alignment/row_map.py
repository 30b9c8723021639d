"""Moving the rows of embeddings and heads. A row is a slice along whichever axis has one for each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.roles import find_roles
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, take
from weightsmith.tokenizer.vocabulary import Vocabulary, check_ids_are_listed

ABSENT = -1
MOST_HEADS = 2  # more tensors of the vocabulary's size than this are layers that happen to be as wide

Rows = tuple[Array, Tensor]  # the numbers of some rows of a result, and their values


@dataclass(frozen=True)
class RowMap:
    """For each row of a result, the row of one model that it comes from, or ABSENT."""

    sources: Array

    @staticmethod
    def by_position(rows: int, size: int) -> "RowMap":
        """Map a model with so many `rows` to a result of `size` rows, leaving each row where it is."""
        return RowMap(np.arange(size)).limit(np.arange(size) < rows)

    @staticmethod
    def by_token(
        source: Vocabulary | None, target: Vocabulary | None, rows: int, size: int, *, text_only: bool = False
    ) -> "RowMap":
        """Map rows by their tokens, or by position where there are no two vocabularies to compare.

        Padding matches padding, and a reserved token its new name, unless `text_only` asks for mergekit's rule.
        """
        if source is None or target is None or (source is target and not text_only):
            return RowMap.by_position(rows, size)

        def find(id: int) -> int | None:
            if id not in target.tokens:
                return None if text_only or id in source.tokens else id
            return source.ids.get(target.tokens[id]) if text_only else source.find(id, target)

        return RowMap(np.array([ABSENT if row is None or row >= rows else row for row in map(find, range(size))], int))

    @property
    def present(self) -> Array:
        return np.asarray(self.sources != ABSENT)

    @property
    def moved(self) -> Array:
        return np.asarray(self.present & (self.sources != np.arange(self.sources.size)))

    def limit(self, mask: Array) -> "RowMap":
        return RowMap(np.where(mask, self.sources, ABSENT))

    def fall_back_on(self, other: "RowMap") -> "RowMap":
        return RowMap(np.where(self.present, self.sources, other.sources))

    def pick(self, tensor: Tensor, axis: int) -> Rows:
        return np.flatnonzero(self.present), take(tensor, self.sources[self.present], axis)

    def apply(self, tensor: Tensor, axis: int, fill: Tensor) -> Tensor:
        """Put the tensor's rows in their places. `fill` has the result's shape, and gives the rows that are absent."""
        return cast(assemble_rows([self.pick(tensor, axis)], axis, fill), tensor.dtype)


def combine_rows(function: Callable[..., Tensor], maps: Sequence[RowMap], tensors: Sequence[Tensor], axis: int) -> Rows:
    """Call the function on the rows that all the tensors have."""
    shared = np.all([rows.present for rows in maps], axis=0)
    picked = (rows.limit(shared).pick(tensor, axis)[1] for rows, tensor in zip(maps, tensors, strict=True))
    return np.flatnonzero(shared), function(*picked)


def combine_by_position(function: Callable[..., Tensor], first: Tensor, second: Tensor, axis: int | None) -> Tensor:
    """Call the function on the rows that both have, as FastChat's deltas do, and keep the rest of the first."""
    if axis is None:
        return function(first, second)
    maps = [RowMap.by_position(tensor.shape[axis], first.shape[axis]) for tensor in (first, second)]
    return assemble_rows([combine_rows(function, maps, [first, second], axis)], axis, first)


def assemble_rows(pieces: Sequence[Rows], axis: int, fill: Tensor) -> Tensor:
    """Make a tensor like `fill` in which the pieces, which must not overlap, take the place of its rows."""
    given = np.concatenate([np.empty(0, int), *(ids for ids, _ in pieces)])
    rest = np.setdiff1d(np.arange(fill.shape[axis]), given)
    joined = concatenate([*(cast(values, fill.dtype) for _, values in pieces), take(fill, rest, axis)], axis)
    return take(joined, np.argsort(np.concatenate([given, rest])), axis)


def check_rows_can_move(model: Checkpoint) -> None:
    """Refuse unless every token has a known id, and every tensor with a slice per token a known role."""
    check_ids_are_listed(model.files)
    roles = find_roles(model.tensors)
    explained = any(value == roles.rows and "vocab" not in key for key, value in model.files.config.items())
    unknown = [n for n, tensor in model.tensors.items() if roles.rows in tensor.shape and n not in roles.token_axes]
    if unknown and not explained and len(unknown) <= MOST_HEADS:
        raise WeightsmithError(
            f"{model.label} has tensors as large as its vocabulary whose role weightsmith does not know, "
            f"so it cannot add or reorder tokens: {abridge(unknown)}."
        )
