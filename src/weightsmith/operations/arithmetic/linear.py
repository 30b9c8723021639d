"""Any linear combination of models and deltas, with every tensor accounted for."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import abridge, pluralise, refuse
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties, resolve_weight_tying
from weightsmith.operations.arithmetic.columns import Column, columns_of, excluded_names
from weightsmith.operations.arithmetic.settings import warn_of_other_settings
from weightsmith.operations.vocabulary.alignment import Alignment, Arithmetic, Member, align
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, add_changes, sum_weighted
from weightsmith.tensors.tensor import Tensor
from weightsmith.tokenizer.chat import read_chat_template, with_chat_of
from weightsmith.tokenizer.vocabulary import read_vocabulary, select_tokenizer_files


class Term(NamedTuple):
    weight: Fraction
    checkpoint: Checkpoint


def sum_weights(terms: Iterable[Term]) -> Fraction:
    """Of the models alone: 1 gives a model, and 0 a delta."""
    return sum((weight for weight, model in terms if model.kind is Kind.WEIGHTS), Fraction())


def combine(terms: Sequence[Term], exclude: Sequence[str], chat: int, chat_token_rows: bool = False) -> Checkpoint:
    """The first term leads: it gives side files, dtypes, vocabulary, and the values of excluded tensors.

    The term at position `chat` gives the chat template and stop tokens.
    """
    refuse(
        f"The rows of {model.label} are differences by position, not by token. Use `weightsmith delta apply`."
        for _, model in terms
        if model.metadata.get("rows_by_position")
    )
    lead = terms[0].checkpoint
    terms = [Term(weight, match_names(model.expect(Kind.WEIGHTS, Kind.DELTA), lead)) for weight, model in terms]
    ties = [Ties(model) for _, model in terms]
    columns = columns_of(ties)
    excluded = excluded_names(columns, exclude, ties[0])
    axes = {name: axis for tie in reversed(ties) for name, axis in tie.roles.token_axes.items()}
    axes = {name: axis for name, axis in axes.items() if name in columns}
    members = [Member(model, tie.roles, weight > 0) for tie, (weight, model) in zip(ties, terms, strict=True)]
    members[0] = members[0]._replace(checkpoint=_with_side_files(members))
    result, alignment = align(
        members, chat, rows_are_combined=bool(axes.keys() - excluded), chat_owns_its_tokens=chat_token_rows
    )
    result = _Sum(terms, alignment, axes).of(columns, excluded, result)
    if chat and (donor := terms[chat].checkpoint).files:
        given = "chat template and stop tokens" if read_chat_template(donor.files) else "stop tokens"
        result = replace(result, files=with_chat_of(result.files, donor.files)).with_note(f"{given} from {donor.name}")
        if read_chat_template(donor.files) and "vision_config" in lead.files.config.keys() - donor.files.config.keys():
            text = f"{lead.name} takes images, but the chat template of {donor.name} has no place for them"
            result = result.with_note(text, warning=True)
    for _, model in terms[1:]:
        result = warn_of_other_settings(replace(result, notes=(*result.notes, *model.notes)), lead, model)
    return resolve_weight_tying(result)


def _with_side_files(members: Sequence[Member]) -> Checkpoint:
    """Trainers often save no tokenizer. One from a model with as many rows is better than none."""
    lead, own, _ = members[0]
    if not lead.files:
        return lead
    lenders = (model for model, roles, _ in members if roles.rows == own.rows and select_tokenizer_files(model.files))
    if (lender := next(lenders, lead)) is lead:
        return lead.with_note(f"config and tokenizer from {lead.name}")
    lent = replace(lead, files=lead.files.with_files(select_tokenizer_files(lender.files)))
    return lent.with_note(f"config from {lead.name}, which has no tokenizer; tokenizer from {lender.name}")


class _Sum:
    """Decides each tensor's fate, and collects every problem before it refuses."""

    def __init__(self, terms: Sequence[Term], alignment: Alignment | None, axes: Mapping[str, int]) -> None:
        self.terms, self.alignment, self.lead = terms, alignment, terms[0].checkpoint
        self.axes = axes if alignment else {}
        self.is_delta = sum_weights(terms) == 0
        self.whole = [set(model.metadata.get("whole_tensors", ())) for _, model in terms]
        self.rules: dict[str, list[str]] = defaultdict(list)
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.copied: list[str] = []
        self.summed = False

    def of(self, columns: Mapping[str, Column], excluded: set[str], result: Checkpoint) -> Checkpoint:
        built = ((name, self.tensor(name, column, name in excluded)) for name, column in columns.items())
        tensors = {name: tensor for name, tensor in built if tensor}
        if self.problems:
            lines = [f"{what} ({pluralise(len(n), 'tensor')}):\n  {abridge(n)}" for what, n in self.problems.items()]
            advice = f"To leave a tensor as it is in {self.lead.label}, give `exclude` with its name or a glob."
            refuse([*lines, f"Do the models descend from one base? {advice}"])
        metadata: dict[str, object] = {}
        if self.is_delta:  # these hold values, not differences, so they must never be added to anything
            rows = np.flatnonzero(~self.alignment.shared).tolist() if self.alignment else []
            metadata = {"whole_tensors": self.copied, "whole_rows": rows}
            if vocabulary := read_vocabulary(result.files):  # for when the delta is saved as one file
                metadata["vocabulary"] = vocabulary.digest
        kind = Kind.DELTA if self.is_delta else Kind.WEIGHTS
        if self.copied and not self.summed:
            refuse([f"{self.lead.label} shares no tensor with the other inputs. Do they descend from one base?"])
        result = replace(result, tensors=tensors, kind=kind, metadata=metadata, baseline=None)
        for rule, names in self.rules.items():
            result = result.with_note(rule, names)
        return result

    def tensor(self, name: str, column: Column, is_excluded: bool) -> Tensor | None:
        own, present = column[0], [tensor for tensor in column if tensor]
        if is_stale_buffer(name, present[0]):
            self.rules[f"{STALE_BUFFERS}, {'copied' if own else 'left out'}"].append(name)
            return own
        if is_excluded:
            self.rules[f"excluded, so as in {self.lead.name}"].append(name)
            if not own or (name in self.axes and not self.shapes_agree(name, column)):
                return None
            return self.rows(name, column, _no_change if self.is_delta and own.is_float else None)
        if len(present) < len(column) or any(name in whole for whole in self.whole):
            return self.unmatched(name, column)
        if not self.shapes_agree(name, column):
            return None
        if all(tensor.is_float for tensor in present):
            self.summed = True
            return self.rows(name, column, self.arithmetic)
        if all(tensor.dtype == present[0].dtype and are_equal(present[0], tensor) for tensor in present):
            self.rules["not floating-point and equal in all inputs, so copied"].append(name)
        else:
            self.problems["Not floating-point, so never averaged, yet different between the inputs"].append(name)
        return own

    def unmatched(self, name: str, column: Column) -> Tensor | None:
        """A tensor that some inputs lack, or that a delta holds whole."""
        own, holders = column[0], [(*term, t) for term, t in zip(self.terms, column, strict=True) if t]
        weight, holder, tensor = holders[0]
        inputs = list(zip(self.terms, column, self.whole, strict=True))
        lacking = [model.label for (_, model), tensor, whole in inputs if not tensor or name in whole]
        only_in_lead = own and all(not other or name in whole for _, other, whole in inputs[1:])
        if only_in_lead or (not own and len(holders) == 1 and holder.kind is Kind.DELTA and weight > 0):
            self.rules[f"only in {holder.name}, so copied"].append(name)
            self.copied.append(name)
            return self.rows(name, column, None) if own else tensor
        self.problems[f"In {holder.label} but not in {abridge(lacking)}"].append(name)
        return None

    def shapes_agree(self, name: str, column: Column) -> bool:
        shapes = [tensor.shape for tensor in column if tensor]
        axis = self.axes.get(name)
        if len({shape if axis is None else shape[:axis] + shape[axis + 1 :] for shape in shapes}) == 1:
            return True
        self.problems["Shapes differ"].append(f"{name} {' / '.join(str(list(shape)) for shape in shapes)}")
        return False

    def rows(self, name: str, column: Column, arithmetic: Arithmetic | None) -> Tensor | None:
        if self.alignment and name in self.axes:
            return self.alignment.combine(column, self.axes[name], arithmetic)
        return arithmetic([tensor for tensor in column if tensor]) if arithmetic else column[0]

    def arithmetic(self, tensors: list[Tensor]) -> Tensor:
        weighted = [(weight, model.kind, tensor) for (weight, model), tensor in zip(self.terms, tensors, strict=True)]
        models = [(weight, tensor) for weight, kind, tensor in weighted if kind is Kind.WEIGHTS]
        deltas = [Change(float(weight), tensor) for weight, kind, tensor in weighted if kind is Kind.DELTA]
        return add_changes(sum_weighted(models, tensors[0].dtype) if models else _no_change(tensors), deltas)


def _no_change(tensors: list[Tensor]) -> Tensor:
    return zeros(tensors[0].dtype, tensors[0].shape)
