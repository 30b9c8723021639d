"""The parameters of a base and its fine-tune, under the names that PEFT sees in memory."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import LineUp
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import may_tie
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor, choose_working_dtype


class Pair(NamedTuple):
    base: Tensor
    tuned: Tensor
    changed: bool
    tied: bool  # to another parameter of the base


def pair_parameters(tuned: Checkpoint, base: Checkpoint, exclude: Sequence[str]) -> tuple[dict[str, Pair], set[str]]:
    """Return the pairs, and the names that are excluded. Those count as unchanged."""
    for model in (tuned, base):
        if model.expect(Kind.WEIGHTS).format == "paddle":
            raise WeightsmithError(f"{model.label} is a Paddle model. Run `weightsmith convert --to hf` on it first.")
    structure = Structure(match_names(base, tuned))
    line_up, fates = LineUp([_load(Structure(tuned)), _load(structure)], keep_aliases=True), Fates()
    # Without the setting, a head that is stored may or may not be tied. Saving both whole is right either way.
    tied = {name for group in structure.ties.groups for name in group if may_tie(base) or name != structure.roles.head}
    tied = {name for name, view in structure.parameters.items() if view.names[0] in tied}
    excluded, pairs = line_up.select(exclude), dict[str, Pair]()
    for name, column in line_up.columns.items():
        new, old = column.tensors
        if name in excluded:
            pairs |= {name: Pair(old, old, False, name in tied)} if old else {}
        elif not (new and old):
            fates.reject(f"Only in {(tuned if new else base).label}", name)
        elif fates.check_shapes(column):
            dtype = choose_working_dtype(old.dtype, new.dtype) if old.dtype != new.dtype and old.is_float else None
            pairs[name] = Pair(old, new, not are_equal(old, new, dtype), name in tied)
    fates.close(tuned, "Was the model tuned from this base? To leave a tensor out, give `exclude` with a glob.")
    return pairs, excluded


def _load(model: Structure) -> Checkpoint:
    tensors = model.loaded_tensors
    views = {n: view for n, view in model.parameters.items() if not is_stale_buffer(n, tensors[view.names[0]])}
    if odd := [view.names[0] for view in views.values() if view.unsupported or not view.fits(tensors)]:
        label = model.checkpoint.label
        raise WeightsmithError(f"transformers rebuilds {abridge(odd)} of {label} in a way that is unknown here.")
    return replace(model.checkpoint, tensors={name: view.gather(tensors) for name, view in views.items()})
