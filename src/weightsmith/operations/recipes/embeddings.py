"""Giving every model a row for every token of the result, before the rows are merged."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.recipes.anatomy import Anatomy
from weightsmith.operations.recipes.schema import ModelReference, Tokenizer, TokenRule
from weightsmith.operations.recipes.tokenizers import vocabulary_of
from weightsmith.operations.vocabulary.alignment import ABSENT
from weightsmith.operations.vocabulary.checks import check_rows_can_move
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import sum_weighted
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, take
from weightsmith.tokenizer.vocabulary import read_vocabulary

Piece = tuple[Array, Tensor]  # ids of the result, and their rows


class Embeddings:
    """A model that lacks a token takes the row that the recipe names, else the base's, else the mean of the others'."""

    def __init__(
        self,
        result: Checkpoint,
        models: Sequence[Anatomy],
        rows: Array,
        section: Tokenizer | None,
        base: Anatomy | None,
        model: Callable[[ModelReference], Anatomy],
    ) -> None:
        self.models, self.rows, self.base, self.model = models, rows, base, model
        vocabulary = read_vocabulary(result.files)
        self.tokens = vocabulary.tokens if vocabulary else {}
        self.rules = (
            {vocabulary.ids[text]: rule for text, rule in section.tokens.items()} if section and vocabulary else {}
        )
        multiple = (section and section.pad_to_multiple_of) or 1
        self.size = -(-rows.shape[1] // multiple) * multiple

    def described(self, result: Checkpoint) -> Checkpoint:
        held, unnamed = self.rows != ABSENT, self.tokens.keys() - self.rules.keys()
        moved = (held & (self.rows != np.arange(held.shape[1]))).any(0)

        def texts(chosen: Array) -> list[str]:
            return [self.tokens[id] for id in np.flatnonzero(chosen).tolist() if id in unnamed]

        for model, own in zip(self.models, self.rows, strict=True):
            if self.size != model.roles.rows or not np.array_equal(own, np.arange(self.size)):
                check_rows_can_move(model.checkpoint, model.roles)
        if self.size != (lead := self.models[0]).roles.rows:
            result = replace(result, files=result.files.with_vocab_size(lead.roles.rows, self.size))
            result = result.with_note(f"the embeddings have {self.size:,} rows")
        return (
            result.with_note("tokens matched by text at other ids", texts(moved))
            .with_note(
                "tokens that only some models have, whose rows stand in for the rest", texts(held.any(0) & ~held.all(0))
            )
            .with_note("tokens that no model has a row for start at zero", texts(~held.any(0)), warning=True)
        )

    def aligned(self, name: str, axis: int) -> Mapping[Anatomy, Tensor]:
        """Empty if the tensors differ in more than their rows."""
        tensors = {model: tensor for model in self.models if (tensor := model.checkpoint.tensors.get(name))}
        if len({tensor.shape[:axis] + tensor.shape[axis + 1 :] for tensor in tensors.values()}) != 1:
            return {}
        rows = self.rows[[model in tensors for model in self.models]]
        forced = np.isin(np.arange(rows.shape[1]), [id for id, rule in self.rules.items() if rule.force])
        stand_ins = self._stand_ins(name, axis, tensors, rows)
        result = {}
        for (model, tensor), own in zip(tensors.items(), rows, strict=True):
            kept = (own != ABSENT) & ~forced
            pieces = [(np.flatnonzero(kept), take(tensor, own[kept], axis))]
            pieces += [(ids[~kept[ids]], take(rest, np.flatnonzero(~kept[ids]), axis)) for ids, rest in stand_ins]
            joined = concatenate([cast(piece, tensor.dtype) for _, piece in pieces], axis)
            ordered = take(joined, np.argsort(np.concatenate([ids for ids, _ in pieces])), axis)
            result[model] = concatenate([ordered, repeat_mean(ordered, axis, self.size - own.size)], axis)
        return result

    def _stand_ins(self, name: str, axis: int, tensors: Mapping[Anatomy, Tensor], rows: Array) -> list[Piece]:
        like = next(iter(tensors.values()))

        def nothing(count: int) -> Tensor:
            return zeros(like.dtype, (*like.shape[:axis], count, *like.shape[axis + 1 :]))

        pieces = [
            (np.array([id]), self._named(id, rule, name, axis, like) or nothing(1)) for id, rule in self.rules.items()
        ]
        owners = rows != ABSENT
        ids = np.setdiff1d(np.flatnonzero(~owners.all(0)), list(self.rules)).astype(np.int64)
        is_base = np.array([[model is self.base] for model in tensors])
        givers = np.where((owners & is_base).any(0), is_base, owners)[:, ids]
        for pattern in np.unique(givers, axis=1).T:
            group = ids[(pattern == givers.T).all(1)]
            taken = [
                take(t, own[group], axis)
                for t, own, gives in zip(tensors.values(), rows, pattern, strict=True)
                if gives
            ]
            mean = sum_weighted([(Fraction(1, len(taken)), t) for t in taken], like.dtype) if taken else None
            pieces.append((group, mean or nothing(group.size)))
        return pieces

    def _named(self, id: int, rule: TokenRule, name: str, axis: int, like: Tensor) -> Tensor | None:
        if not rule.source.model:
            return None
        model, text = self.model(rule.source.model), rule.source.token or self.tokens[id]
        row = vocabulary_of(model, self.models).ids.get(text) if rule.source.token_id is None else rule.source.token_id
        tensor, token = model.checkpoint.tensors.get(name), text if rule.source.token_id is None else f"id {row}"
        fits = tensor and all(
            i == axis or a == b for i, (a, b) in enumerate(zip(tensor.shape, like.shape, strict=False))
        )
        if not tensor or not fits or row is None or row >= tensor.shape[axis]:
            raise WeightsmithError(
                f"The recipe takes the token {self.tokens[id]} from {model.checkpoint.label}, whose {name} has no "
                f"fitting row for {token}."
            )
        return take(tensor, [row], axis)
