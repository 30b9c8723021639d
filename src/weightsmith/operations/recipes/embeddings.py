"""Giving every model a row for every token of the result, before the rows are merged."""

from collections.abc import Mapping
from dataclasses import replace
from fractions import Fraction
from itertools import compress

import numpy as np

from weightsmith.alignment.line_up import Column
from weightsmith.alignment.row_map import RowMap, assemble_rows, check_rows_can_move, combine_rows
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.structure import Structure
from weightsmith.operations.recipes.schema import ModelReference, Recipe, Tokenizer, TokenSource
from weightsmith.operations.recipes.tokenizers import require_vocabulary
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import sum_weighted
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, take
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary


class Embeddings:
    """A model that lacks a token takes the row that the recipe names, else the base's, else the mean of the others'."""

    def __init__(
        self,
        result: Checkpoint,
        maps: Mapping[Structure, RowMap],
        recipe: Recipe,
        models: Mapping[ModelReference, Structure],
    ) -> None:
        self.maps, self.models, section = maps, models, recipe.tokenizer or Tokenizer("base")
        self.base = models[recipe.base_model] if recipe.base_model else None
        self.vocabulary = read_vocabulary(result.files) or Vocabulary({}, {})
        self.rules = {self.vocabulary.ids[text]: rule for text, rule in section.tokens.items()}
        self.ids = np.arange(next(iter(maps.values())).sources.size)
        self.size = self.ids.size + -self.ids.size % (section.pad_to_multiple_of or 1)

    def describe(self, result: Checkpoint) -> Checkpoint:
        """Put the number of rows in the config, and add notes on the tokens whose rows moved or were made up."""
        for model, rows in self.maps.items():
            if self.size != model.roles.rows or not np.array_equal(rows.sources, np.arange(self.size)):
                check_rows_can_move(model.checkpoint)
        if self.size != (old_size := next(iter(self.maps)).roles.rows):
            result = replace(result, files=result.files.with_vocab_size(old_size, self.size))
            result = result.with_note(f"the embeddings have {self.size:,} rows")
        present, moved = np.array([[rows.present, rows.moved] for rows in self.maps.values()]).swapaxes(0, 1)
        for text, chosen, warning in (
            ("tokens matched by text at other ids", moved.any(0), False),
            (
                "tokens that only some models have, whose rows stand in for the rest",
                present.any(0) & ~present.all(0),
                False,
            ),
            ("tokens that no model has a row for start at zero", ~present.any(0), True),
        ):
            unnamed = self.vocabulary.select(chosen & ~np.isin(self.ids, list(self.rules)))
            result = result.with_note(text, unnamed, warning=warning)
        return result

    def align(self, name: str, axis: int) -> dict[Structure, Tensor]:
        """Return each model's tensor with the result's rows, or nothing if they differ in more than their rows."""
        tensors = {model: model.tensors[name] for model in self.maps if name in model.tensors}
        if not Column(name, list(tensors.values()), axis).shapes_agree:
            return {}
        fill = self._build_fill(name, axis, tensors)
        forced = np.isin(self.ids, [id for id, rule in self.rules.items() if rule.force])
        aligned = {model: self.maps[model].limit(~forced).apply(t, axis, fill) for model, t in tensors.items()}
        return {m: concatenate([t, repeat_mean(t, axis, self.size - self.ids.size)], axis) for m, t in aligned.items()}

    def _build_fill(self, name: str, axis: int, tensors: Mapping[Structure, Tensor]) -> Tensor:
        like = next(iter(tensors.values()))

        def average(*rows: Tensor) -> Tensor:
            return sum_weighted([(Fraction(1, len(rows)), tensor) for tensor in rows], like.dtype)

        named = {id: rule.source for id, rule in self.rules.items() if rule.source.model}
        pieces = [(np.array([id]), self._take_named_row(id, source, name, axis, like)) for id, source in named.items()]
        present = np.array([self.maps[model].present for model in tensors])
        is_base = np.array([[model is self.base] for model in tensors])
        is_wanted = present.any(0) & ~present.all(0) & ~np.isin(self.ids, list(self.rules))
        sources = np.where((present & is_base).any(0), is_base, present)
        for pattern in np.unique(sources[:, is_wanted], axis=1).T:
            chosen, mask = list(compress(tensors, pattern)), is_wanted & (pattern == sources.T).all(1)
            maps = [self.maps[model].limit(mask) for model in chosen]
            pieces.append(combine_rows(average, maps, [tensors[model] for model in chosen], axis))
        shape = (*like.shape[:axis], self.ids.size, *like.shape[axis + 1 :])
        return assemble_rows(pieces, axis, zeros(like.dtype, shape))

    def _take_named_row(self, id: int, source: TokenSource, name: str, axis: int, like: Tensor) -> Tensor:
        assert source.model
        model, token, row = self.models[source.model], self.vocabulary.tokens[id], source.token_id
        wanted = (source.token or token) if row is None else f"id {row}"
        row = require_vocabulary(model, list(self.maps)).ids.get(wanted) if row is None else row
        tensor = model.tensors.get(name)
        if (
            not tensor
            or not Column(name, [tensor, like], axis).shapes_agree
            or row is None
            or row >= tensor.shape[axis]
        ):
            raise WeightsmithError(
                f"The recipe takes the token {token} from {model.checkpoint.label}, whose {name} has no fitting row "
                f"for {wanted}."
            )
        return take(tensor, [row], axis)
