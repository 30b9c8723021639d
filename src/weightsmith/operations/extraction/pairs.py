"""The parameters of a base and its fine-tune, under the names that PEFT sees in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.key_mapping import list_key_mappings
from weightsmith.naming.matching import match_names
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import USUAL_HEAD, Ties, may_tie
from weightsmith.operations.arithmetic.columns import is_matched, matching
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor, choose_working_dtype


class Pair(NamedTuple):
    base: Tensor
    tuned: Tensor
    changed: bool


def paired(tuned: Checkpoint, base: Checkpoint, exclude: Sequence[str]) -> tuple[dict[str, Pair], set[str]]:
    """Also gives the names that the base ties together. An excluded tensor counts as unchanged."""
    for model in (tuned, base):
        if model.expect(Kind.WEIGHTS).format == "paddle":
            raise WeightsmithError(f"{model.label} is a Paddle model. Run `weightsmith convert --to hf` on it first.")
    (new, _), (old, tied) = _in_memory(tuned), _in_memory(match_names(base, tuned))
    matching(new.keys() | old.keys(), exclude)
    new |= {name: tensor for name, tensor in old.items() if is_matched(name, exclude)}
    new = {name: tensor for name, tensor in new.items() if name in old or not is_matched(name, exclude)}
    axes = find_roles(new).token_axes

    def across(name: str, tensor: Tensor) -> list[int]:
        return [size for axis, size in enumerate(tensor.shape) if axis != axes.get(name)]

    gaps = {
        f"Only in {tuned.label}": [name for name in new if name not in old],
        f"Only in {base.label}": [name for name in old if name not in new],
        "Shapes differ": [name for name in new if name in old and across(name, new[name]) != across(name, old[name])],
    }
    if lines := [f"{what}: {abridge(names)}" for what, names in gaps.items() if names]:
        refuse([*lines, "Was the model tuned from this base? To leave a tensor out, give `exclude` with a glob."])
    return {name: Pair(old[name], tensor, not _same(old[name], tensor)) for name, tensor in new.items()}, tied


def _same(first: Tensor, second: Tensor) -> bool:
    is_mixed = first.dtype != second.dtype and first.is_float
    return are_equal(first, second, choose_working_dtype(first.dtype, second.dtype) if is_mixed else None)


def _in_memory(model: Checkpoint) -> tuple[dict[str, Tensor], set[str]]:
    architecture = Architecture(model.files.config)
    stored = {name: tensor for name, tensor in model.tensors.items() if not is_stale_buffer(name, tensor)}
    slots = next(list_key_mappings(stored, architecture, None))
    if odd := [slot.names[0] for slot in slots.values() if slot.unsupported or not slot.fits(stored)]:
        raise WeightsmithError(f"transformers rebuilds {abridge(odd)} of {model.label} in a way that is unknown here.")
    tensors = {name: slot.gather(stored) for name, slot in slots.items()}
    possible = architecture.ties(architecture.model_class).items()
    ties = {name: source for name, source in possible if may_tie(model) or not tensors.keys() >= {name, source}}
    if not architecture.is_known and Ties(model).implied_head and (embedding := find_roles(tensors).embedding):
        ties = {USUAL_HEAD: embedding}
    # Without the setting, a head that is stored may or may not be tied. Saving both whole is right either way.
    tied = {name for pair in ties.items() if tensors.keys() & pair for name in pair}
    for pair in ties.items():
        for name, source in (pair, pair[::-1]):
            if source in tensors:
                tensors.setdefault(name, tensors[source])
    return tensors, tied
