"""Applying an additive delta: one that someone published, one of `delta make`, or one of `calc`."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties, may_tie, resolve_weight_tying
from weightsmith.operations.delta.fastchat import undo_double_subtraction
from weightsmith.operations.delta.hashes import HASHES, Checks
from weightsmith.operations.delta.plausibility import check_plausible
from weightsmith.operations.delta.rows import by_position, fits
from weightsmith.operations.vocabulary.alignment import Alignment, Member, align
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast
from weightsmith.tokenizer.vocabulary import select_tokenizer_files


def apply(base: Checkpoint, delta: Checkpoint, subtracted_twice: bool | None) -> Checkpoint:
    base = match_names(base, delta)
    checks = Checks(base, delta) if HASHES in delta.metadata else None
    alignment = None
    if checks:
        result = checks.delta().with_note("the base and the delta are checked against its hashes as they are read")
    else:
        text = f"{delta.name} carries no hashes, so a wrong base of the same shape, or damage, would go unnoticed"
        result = delta.with_note(text, warning=True)
        if delta.kind is Kind.DELTA:
            result, alignment = _by_token(base, result)
        else:
            result = undo_double_subtraction(base, check_plausible(base, result), subtracted_twice)
    result = _Sum(base, _with_side_files(result, base), checks, alignment).result()
    result = replace(result, kind=Kind.WEIGHTS, metadata={}, baseline=base)
    parameters = {"format": "additive", "subtracted_twice": bool(subtracted_twice)}
    return resolve_weight_tying(result).with_step("delta apply", parameters, {"delta": delta, "base": base})


def _by_token(base: Checkpoint, delta: Checkpoint) -> tuple[Checkpoint, Alignment | None]:
    """`calc` subtracts the rows of equal tokens, and keeps whole those that only one model has."""
    members = [Member(delta, Ties(delta).roles, True), Member(base, Ties(base).roles, False)]
    delta, alignment = align(members, 0, rows_are_combined=True)
    if alignment and (rows := set(np.flatnonzero(~alignment.shared)) - set(delta.metadata.get("whole_rows", ()))):
        raise WeightsmithError(
            f"{base.label} lacks the tokens of {len(rows):,} rows that {delta.label} changes, so it is not its base. "
            "To add the delta to another model, use `weightsmith calc`."
        )
    return delta, alignment


def _with_side_files(delta: Checkpoint, base: Checkpoint) -> Checkpoint:
    """The delta's own. One that came without a config or a tokenizer gets the base's."""
    rows, base_rows = Ties(delta).roles.rows, Ties(base).roles.rows
    is_resized = bool(rows and base_rows) and rows != base_rows
    if CONFIG not in delta.files:
        lent = base.files.with_vocab_size(base_rows, rows) if is_resized else base.files
        lent = lent.without(select_tokenizer_files(lent) if select_tokenizer_files(delta.files) else ())
    else:
        lent = SideFiles() if select_tokenizer_files(delta.files) else select_tokenizer_files(base.files)
    lent = lent.without(delta.files)
    text = f"from {base.name}, since {delta.name} has none"
    if is_short := is_resized and bool(select_tokenizer_files(lent)):
        text += f" (made for {base_rows:,} rows, and the result has {rows:,})"
    delta = delta.with_note(f"side files from {delta.name}", delta.files).with_note(text, lent, warning=is_short)
    return replace(delta, files=delta.files.with_files(lent))


class _Sum:
    """Decides each tensor's fate, and collects every problem before it refuses."""

    def __init__(self, base: Checkpoint, delta: Checkpoint, checks: Checks | None, alignment: Alignment | None) -> None:
        self.base, self.delta, self.checks, self.alignment = base, delta, checks, alignment
        self.theirs, self.own = Ties(base), Ties(delta)
        self.is_published = delta.kind is Kind.WEIGHTS
        self.whole = set(delta.metadata.get("whole_tensors", ()))
        self.rules: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self.problems: list[str] = []
        self.summed = False

    def result(self) -> Checkpoint:
        built = {name: self.tensor(name, tensor) for name, tensor in self.delta.tensors.items()}
        built |= {name: self.left_over(name, t) for name, t in self.base.tensors.items() if name not in built}
        if self.problems or not self.summed:
            problems = abridge(self.problems) or "they share no tensor"
            raise WeightsmithError(
                f"{self.delta.label} does not fit {self.base.label}: {problems}. "
                "Is this its base, and does the base come first?"
            )
        result = replace(self.delta, tensors={name: tensor for name, tensor in built.items() if tensor})
        for (rule, warning), names in self.rules.items():
            result = result.with_note(rule, names, warning=warning)
        return result

    def tensor(self, name: str, change: Tensor) -> Tensor | None:
        original = self.base.tensors.get(name) or self.theirs.stand_in(name, self.own)
        if is_stale_buffer(name, change) and name not in self.whole:
            self.rules[f"{STALE_BUFFERS}, {'copied' if original else 'left out'}", False].append(name)
            return original
        original = self.checks.original(name, original) if self.checks else original
        if original is None and not self.is_published and name not in self.whole:
            self.problems.append(f"the base lacks {name}")
        elif original is None or name in self.whole:
            self.rules[f"only in {self.delta.name}, so carried over", self.is_published].append(name)
            return cast(change, self.checks.target_dtype(name)) if self.checks else change
        elif change.is_float and original.is_float:
            return self.sum(name, change, original)
        elif change.shape == original.shape and (
            are_equal(change, zeros(change.dtype, change.shape)) or are_equal(change, original)
        ):
            self.rules["not floating-point and unchanged, so copied", False].append(name)
            return original
        else:
            self.problems.append(f"{name} is not floating-point and has changed")
        return None

    def sum(self, name: str, change: Tensor, original: Tensor) -> Tensor | None:
        axis = self.own.roles.token_axes.get(name)
        may_cut = self.checks or self.alignment  # these deltas tell that the rows were meant to go
        if not fits(change, original, axis) or (change.size < original.size and not may_cut):
            self.problems.append(f"{name} has shape {list(change.shape)} against {list(original.shape)}")
            return None
        self.summed = True
        dtype = self.checks.target_dtype(name) if self.checks else original.dtype
        if self.alignment and axis is not None:
            return cast(self.alignment.combine([change, original], axis, lambda pair: _added(*pair)), dtype)
        if change.size > original.size:
            self.rules[f"rows that {self.base.name} lacks count as zero", False].append(name)
        return cast(by_position(change, original, axis, _added), dtype)

    def left_over(self, name: str, original: Tensor) -> Tensor | None:
        if self.checks:
            self.rules[f"only in {self.base.name}, and not in the delta's target, so left out", False].append(name)
        elif self.own.stand_in(name, self.theirs) and not self.is_own_head(name):
            self.rules[f"tied in {self.delta.name}, so left out", False].append(name)
        else:
            is_odd = not is_stale_buffer(name, original)
            self.rules[f"only in {self.base.name}, so copied unchanged", is_odd].append(name)
            return original
        return None

    def is_own_head(self, name: str) -> bool:
        """Where the base has a head of its own although its config allows a tie, such a config implies none."""
        embedding, head, tensors = self.theirs.roles.embedding, self.theirs.roles.head, self.base.tensors
        if name != head or not embedding or not may_tie(self.base):
            return False
        return not are_equal(tensors[name], tensors[embedding])


def _added(change: Tensor, original: Tensor) -> Tensor:
    return add_changes(original, [Change(1.0, change)])
