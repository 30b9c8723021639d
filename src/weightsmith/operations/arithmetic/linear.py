"""Any linear combination of models and deltas."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import Column, LineUp
from weightsmith.alignment.side_files import borrow_tokenizer, warn_of_other_settings
from weightsmith.alignment.tokens import TokenAlignment, align_tokens
from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind
from weightsmith.errors import refuse
from weightsmith.formats.extra_weights import SharedWeights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, add_changes, sum_weighted
from weightsmith.tensors.tensor import Tensor
from weightsmith.tokenizer.chat import read_chat_template, with_chat_of
from weightsmith.tokenizer.vocabulary import read_vocabulary


class Term(NamedTuple):
    weight: Fraction
    checkpoint: Checkpoint


def sum_weights(terms: Iterable[Term]) -> Fraction:
    """Sum the coefficients of the models, but not of the deltas: 1 gives a model, and 0 a delta."""
    return sum((weight for weight, model in terms if model.kind is Kind.WEIGHTS), Fraction())


def combine(
    terms: Sequence[Term],
    exclude: Sequence[str],
    template_source: int,
    chat_token_rows: bool = False,
    function: Callable[..., Tensor] | None = None,
) -> tuple[Checkpoint, list[str]]:
    """Return the sum, and the names of the embeddings and heads that are excluded from it.

    The first term gives the side files, dtypes and vocabulary, and the values of excluded tensors. The term number
    `template_source` gives the chat template and stop tokens. `function(name, *tensors)` takes the place of the sum.
    """
    refuse(
        f"The rows of {model.label} are differences by position, not by token. Use `weightsmith delta apply`."
        for _, model in terms
        if model.delta and model.delta.rows_by_position
    )
    models = [model.expect(Kind.WEIGHTS, Kind.DELTA) for _, model in terms]
    shared = SharedWeights(models if sum_weights(terms) else [])  # a delta holds them whole
    line_up = LineUp(list(map(shared.unpack, models)))
    excluded, (primary, *others) = line_up.select(exclude), (model.checkpoint for model in line_up.models)
    result, alignment = align_tokens(
        [Structure(borrow_tokenizer(line_up.models)), *line_up.models[1:]],
        [index for index, term in enumerate(terms) if term.weight > 0],
        template_source,
        rows_are_combined=bool(line_up.token_axes.keys() - excluded),
        chat_token_rows=chat_token_rows,
    )
    result = shared.pack(_LinearSum(terms, alignment, function).build(line_up, excluded, result))
    if template_source and (chat := terms[template_source].checkpoint).files:
        given = "chat template and stop tokens" if read_chat_template(chat.files) else "stop tokens"
        result = replace(result, files=with_chat_of(result.files, chat.files)).with_headline(
            f"{given} from {chat.name}"
        )
        if read_chat_template(chat.files) and "vision_config" in primary.files.config.keys() - chat.files.config.keys():
            text = f"{primary.name} takes images, but the chat template of {chat.name} has no place for them"
            result = result.with_warning(text)
    for other in others:
        result = warn_of_other_settings(result, primary, other)
    return resolve_weight_tying(result), [name for name in line_up.token_axes if name in excluded]


class _LinearSum:
    def __init__(
        self, terms: Sequence[Term], alignment: TokenAlignment | None, function: Callable[..., Tensor] | None
    ) -> None:
        self.function = function
        self.terms, self.alignment, self.models = terms, alignment, [model for _, model in terms]
        self.is_delta, self.fates = sum_weights(terms) == 0, Fates()
        # A delta holds these as values, not as differences, so they must never be added to anything.
        self.whole = [set((model.delta and model.delta.whole_tensors) or ()) for model in self.models]

    def build(self, line_up: LineUp, excluded: set[str], result: Checkpoint) -> Checkpoint:
        built = {name: self._build_tensor(column, name in excluded) for name, column in line_up.columns.items()}
        advice = f"To leave a tensor as it is in {result.label}, give `exclude` with its name or a glob."
        result = self.fates.close(result, f"Do the models descend from one base? {advice}")
        if self.fates.unmatched and not self.fates.computed:
            refuse([f"{result.label} shares no tensor with the other inputs. Do they descend from one base?"])
        tensors = {name: tensor for name, tensor in built.items() if tensor}
        result = replace(result, tensors=tensors, kind=Kind.WEIGHTS, delta=None, pipeline=None)
        if not self.is_delta:
            return result
        rows = np.flatnonzero(~self.alignment.shared).tolist() if self.alignment else []
        vocabulary = read_vocabulary(result.files)
        info = DeltaInfo(self.fates.unmatched, rows, vocabulary=vocabulary.digest if vocabulary else None)
        result = result.with_note(f"whole in the delta, as in {result.name}", filter(is_extra_weights, result.files))
        return replace(result, kind=Kind.DELTA, delta=info)

    def _build_tensor(self, column: Column, excluded: bool) -> Tensor | None:
        name, tensors, axis = column if self.alignment else column._replace(token_axis=None)
        holders = [index for index, tensor in enumerate(tensors) if tensor]
        weight, holder = self.terms[holders[0]]
        fallback = holders[0] if len(holders) == 1 and holder.kind is Kind.DELTA and weight > 0 and not excluded else 0
        # Excluding a tensor from a sum leaves no difference, but one that a function skips stays as it is.
        is_cleared = excluded and not self.function
        is_whole = [name in names and not is_cleared for names in self.whole]
        is_alone = all(is_whole[index] for index in holders if index != fallback)
        usable = [t if not is_whole[i] or (is_alone and i == fallback) else None for i, t in enumerate(tensors)]

        def combine_tensors(function: Callable[..., Tensor] | None) -> Tensor | None:
            if self.alignment and axis is not None and tensors[0]:
                fits = self.fates.check_shapes(column)
                return self.alignment.combine(tensors, axis, function) if fits else None
            return function(*column.present) if function else tensors[fallback]

        def copy(kept: Tensor) -> Tensor | None:
            return combine_tensors(_make_zeros if is_cleared and self.is_delta and kept.is_float else None)

        if is_whole[0] and (len(tensors) == 1 or excluded):
            self.fates.unmatched.append(name)
            return combine_tensors(None)
        usable_column = Column(name, usable, axis)
        compute = partial(combine_tensors, partial(self.function, name) if self.function else self._sum)
        return self.fates.decide(usable_column, self.models, compute, copy, fallback=fallback, excluded=excluded)

    def _sum(self, *tensors: Tensor) -> Tensor:
        weighted = [(weight, model.kind, tensor) for (weight, model), tensor in zip(self.terms, tensors, strict=True)]
        models = [(weight, tensor) for weight, kind, tensor in weighted if kind is Kind.WEIGHTS]
        deltas = [Change(float(weight), tensor) for weight, kind, tensor in weighted if kind is Kind.DELTA]
        return add_changes(sum_weighted(models, tensors[0].dtype) if models else _make_zeros(*tensors), deltas)


def _make_zeros(like: Tensor, *_: Tensor) -> Tensor:
    return zeros(like.dtype, like.shape)
