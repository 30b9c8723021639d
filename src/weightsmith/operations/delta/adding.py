"""Applying an additive delta: one that someone published, one of `delta make`, or one of `calc`."""

from dataclasses import dataclass, field, replace

import numpy as np

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import Column, LineUp
from weightsmith.alignment.row_map import combine_by_position
from weightsmith.alignment.tokens import TokenAlignment, align_tokens
from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.history import SaveChecks
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import may_tie, resolve_weight_tying
from weightsmith.operations.delta import OF_A_DELTA
from weightsmith.operations.delta.fastchat import undo_double_subtraction
from weightsmith.operations.delta.hashes import HashChecks
from weightsmith.operations.delta.plausibility import check_plausible
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast


def apply(base: Checkpoint, delta: Checkpoint, subtracted_twice: bool | None) -> Checkpoint:
    base, info, alignment = match_names(base, delta), delta.delta or DeltaInfo(), None
    if checks := HashChecks(base, delta, info.hashes) if info.hashes is not None else None:
        result = checks.check_delta().with_note("the base and the delta are checked by hash as they are read")
    else:
        text = f"{delta.name} carries no hashes, so a wrong base of the same shape, or damage, would go unnoticed"
        result = delta.with_warning(text)
        if delta.kind is Kind.WEIGHTS:
            result = undo_double_subtraction(base, check_plausible(base, result), subtracted_twice)
        else:  # `calc` subtracts the rows of equal tokens, and keeps whole those that only one model has
            result, alignment = align_tokens([Structure(result), Structure(base)], [], 0, rows_are_combined=True)
    if alignment and (rows := set(np.flatnonzero(~alignment.shared)) - set(info.whole_rows or ())):
        raise WeightsmithError(
            f"{base.label} lacks the tokens of {len(rows):,} rows that {delta.label} changes, so it is not its base. "
            "To add the delta to another model, use `weightsmith calc`."
        )
    result = _DeltaSum(base, _with_side_files(result, base), set(info.whole_tensors or ()), checks, alignment).build()
    result = resolve_weight_tying(replace(result, kind=Kind.WEIGHTS, delta=None, pipeline=None))
    parameters = {"format": "additive", "subtracted_twice": bool(subtracted_twice)}
    inputs = {"delta": delta, "base": base}
    unused = OF_A_DELTA.unused_files if checks else {}  # a published delta may lack what its base has
    return result.with_step(
        "delta apply", parameters, inputs, SaveChecks(base.tensors, base.label, unused_files=unused)
    )


def _with_side_files(delta: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Give a delta that came without a config or a tokenizer those of the base."""
    rows, base_rows = find_roles(delta.tensors).rows, find_roles(base.tensors).rows
    is_resized = bool(rows and base_rows) and rows != base_rows
    if CONFIG not in delta.files:
        borrowed = base.files.with_vocab_size(base_rows, rows) if is_resized else base.files
        borrowed = borrowed.without(borrowed.tokenizer if delta.files.tokenizer else ())
    else:
        borrowed = SideFiles() if delta.files.tokenizer else base.files.tokenizer
    borrowed = borrowed.without(delta.files)
    text = f"from {base.name}, since {delta.name} has none"
    if is_short := is_resized and bool(borrowed.tokenizer):
        text += f" (made for {base_rows:,} rows, and the result has {rows:,})"
    delta = delta.with_note(f"side files from {delta.name}", delta.files).with_note(text, borrowed, warning=is_short)
    return replace(delta, files=delta.files.with_files(borrowed))


@dataclass
class _DeltaSum:
    base: Checkpoint
    delta: Checkpoint
    whole: set[str]  # the names that the delta holds as values, not as differences
    checks: HashChecks | None
    alignment: TokenAlignment | None
    fates: Fates = field(default_factory=Fates)

    def build(self) -> Checkpoint:
        line_up = LineUp([self.delta, self.base], keep_aliases=True)
        built = {
            name: self._add(column) if name in self.delta.tensors else self._keep_from_base(column, line_up.models[1])
            for name, column in line_up.columns.items()
        }
        advice = "Is this its base, and does the base come first?"
        result = self.fates.close(self.delta, advice)
        if not self.fates.computed:
            raise WeightsmithError(f"{self.delta.label} and {self.base.label} share no tensor. {advice}")
        return replace(result, tensors={name: tensor for name, tensor in built.items() if tensor})

    def _add(self, column: Column) -> Tensor | None:
        name, axis, change, original = column.name, column.token_axis, column.present[0], column.tensors[1]
        is_published, misfit = self.delta.kind is Kind.WEIGHTS, f"{self.delta.label} does not fit {self.base.label}"
        if is_stale_buffer(name, change) and name not in self.whole:
            self.fates.record(f"{STALE_BUFFERS}, {'copied' if original else 'left out'}", name)
            return original
        original = self.checks.check_original(name, original) if self.checks else original
        dtype = self.checks.get_target_dtype(name) if self.checks else None
        may_cut = self.checks or self.alignment  # these deltas tell that the rows were meant to go
        if original is None and not is_published and name not in self.whole:
            self.fates.reject(misfit, f"the base lacks {name}")
        elif original is None or name in self.whole:
            self.fates.record(f"only in {self.delta.name}, so carried over", name, warning=is_published)
            return change if dtype is None else cast(change, dtype)
        elif not column.shapes_agree or (change.size < original.size and not may_cut):
            self.fates.reject(misfit, f"{name} has shape {list(change.shape)} against {list(original.shape)}")
        elif change.is_float and original.is_float:
            self.fates.computed.append(name)
            dtype = original.dtype if dtype is None else dtype
            if self.alignment and axis is not None:
                return cast(self.alignment.combine([change, original], axis, _add_change), dtype)
            if change.size > original.size:
                self.fates.record(f"rows that {self.base.name} lacks count as zero", name)
            return cast(combine_by_position(_add_change, cast(change, dtype), original, axis), dtype)
        elif change.shape == original.shape and any(
            are_equal(change, t) for t in (zeros(change.dtype, change.shape), original)
        ):
            self.fates.record("not floating-point and unchanged, so copied", name)
            return original
        else:
            self.fates.reject(misfit, f"{name} is not floating-point and has changed")
        return None

    def _keep_from_base(self, column: Column, base: Structure) -> Tensor | None:
        name, original = column.name, base.tensors[column.name]
        # Where the base has a head of its own although its config allows a tie, such a config implies none.
        embedding = base.roles.embedding if name == base.roles.head and may_tie(base.checkpoint) else None
        has_head = embedding is not None and not are_equal(original, base.tensors[embedding])
        if self.checks:
            self.fates.record(f"only in {self.base.name}, and not in the delta's target, so left out", name)
        elif column.tensors[0] and not has_head:
            self.fates.record(f"tied in {self.delta.name}, so left out", name)
        else:
            is_odd = not is_stale_buffer(name, original)
            self.fates.record(f"only in {self.base.name}, so copied unchanged", name, warning=is_odd)
            return original
        return None


def _add_change(change: Tensor, original: Tensor) -> Tensor:
    return add_changes(original, [Change(1.0, change)])
