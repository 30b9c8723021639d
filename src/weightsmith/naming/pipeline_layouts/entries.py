"""A layout applied to one model: a slot for each key of each layer, with its views in both directions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise, refuse
from weightsmith.limits import Limit
from weightsmith.naming.pipeline_layouts.schema import Layout, TensorSpec
from weightsmith.naming.pipeline_layouts.sizes import Sizes, find_unit, split_terms
from weightsmith.naming.tying import may_tie
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.replicas import split_into_shares, sum_shares
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, narrow

BLOCKS = Limit(10_000, "transformer blocks")


@dataclass(frozen=True, eq=False)
class PipelineEntry:
    layer: int
    key: str
    names: tuple[str, ...]  # in the model; several are fused along the split axis
    entry: TensorSpec
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes, self.entry.shape))

    @property
    def shapes(self) -> list[Shape]:
        """Of each of the named tensors."""
        if len(self.names) == 1 or (axis := self.entry.split) is None:
            return [self.shape]
        return [_resize(self.shape, axis, self.sizes(section)) for section in self._sections]

    @property
    def _sections(self) -> list[str]:
        return [] if self.entry.split is None else split_terms(self.entry.shape[self.entry.split])

    @property
    def is_summed(self) -> bool:
        return bool(self.entry.summed_if and self.sizes(self.entry.summed_if))

    def pad(self, length: int, tp: int) -> int:
        return length + -length % (self.entry.pad * tp) if self.entry.pad else length

    def find_indivisible(self, tp: int) -> list[str]:
        counts = {unit: self.sizes(unit) for unit in map(find_unit, self._sections) if not self.entry.pad}
        return [f"{unit} ({count})" for unit, count in counts.items() if count % tp]

    def cut(self, tensors: Sequence[Tensor], tp: int) -> list[Tensor]:
        """Cut the tensors into one shard for each rank, which holds its run of every section."""
        if (axis := self.entry.split) is None:
            return split_into_shares(tensors[0], tp) if self.is_summed else [tensors[0]] * tp
        whole = concatenate(tensors, axis)
        padding = self.pad(whole.shape[axis], tp) - whole.shape[axis]
        whole = concatenate([whole, zeros(whole.dtype, _resize(whole.shape, axis, padding))], axis)
        runs = [
            _split(section, axis, [section.shape[axis] // tp] * tp) for section in self._split_sections(whole, axis, 1)
        ]
        return [concatenate(pieces, axis) for pieces in zip(*runs, strict=True)]

    def join(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Undo `cut`, but for the padding. Of replicas, take the first."""
        if len(shards) == len(self.names) == 1:
            return [shards[0]]
        if (axis := self.entry.split) is None:
            return [sum_shares(shards) if self.is_summed else shards[0]]
        runs = [self._split_sections(shard, axis, len(shards)) for shard in shards]
        parts = [concatenate(pieces, axis) for pieces in zip(*runs, strict=True)]
        return parts if len(self.names) > 1 else [concatenate(parts, axis)]

    def _split_sections(self, tensor: Tensor, axis: int, tp: int) -> list[Tensor]:
        if len(self._sections) == 1:
            return [tensor]
        return _split(tensor, axis, [self.sizes(section) // tp for section in self._sections])


def _resize(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def _split(tensor: Tensor, axis: int, lengths: Sequence[int]) -> list[Tensor]:
    return [narrow(tensor, axis, start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def list_entries(layout: Layout, sizes: Sizes, blocks: int) -> list[PipelineEntry]:
    BLOCKS.check(blocks, sizes.label)
    slots = [
        PipelineEntry(
            sizes(layer.index, i=i, n=blocks),
            key,
            tuple((layer.prefix + name).replace("{i}", str(i)) for name in entry.name or [key]),
            entry,
            sizes,
        )
        for layer in layout.layers
        for i in range(blocks if layer.is_block else 1)
        for key, entry in layer.tensors.items()
    ]
    uses = Counter(use for slot in slots for use in (f"{slot.key} in layer {slot.layer}", *slot.names))
    if twice := [use for use, count in uses.items() if count > 1]:
        raise WeightsmithError(f"The layout {layout.name} cannot be reversed, since it repeats {abridge(twice)}.")
    if loose := [slot.entry.tied_to for slot in slots if slot.entry.tied_to and slot.entry.tied_to not in uses]:
        raise WeightsmithError(f"The layout {layout.name} ties a tensor to {abridge(loose)}, which it does not place.")
    return slots


def find_missing(slots: Sequence[PipelineEntry], filled: Collection[PipelineEntry]) -> list[PipelineEntry]:
    """Find the empty entries that should not be empty: an optional tensor is in every block or in none."""
    in_use = {id(slot.entry) for slot in filled}
    return [slot for slot in slots if slot not in filled and (not slot.entry.optional or id(slot.entry) in in_use)]


def check_divisible(slots: Collection[PipelineEntry], tp: int, label: str) -> None:
    if counts := dict.fromkeys(count for slot in slots for count in slot.find_indivisible(tp)):
        raise WeightsmithError(
            f"{label} cannot be split over {tp} tensor-parallel ranks: {tp} does not divide {abridge(counts)}."
        )


def _find_misshapen(slot: PipelineEntry, tensors: Sequence[Tensor]) -> Iterator[str]:
    for name, tensor, shape in zip(slot.names, tensors, slot.shapes, strict=True):
        if tensor.shape != shape:
            yield f"{name} is {list(tensor.shape)} instead of {list(shape)}"


def place_tensors(model: Checkpoint, layout: Layout, tp: int) -> dict[tuple[int, int], dict[str, Tensor]]:
    """Return the contents of each layer's file on each rank. Every tensor must have an entry, and fit it."""
    sizes = Sizes(layout.sizes, model.files, model.label)
    blocks = sizes(layout.blocks)
    slots = list_entries(layout, sizes, blocks)
    tensors = dict(model.tensors)
    for slot in list(slots):
        if (twin := slot.entry.tied_to) in tensors and slot.names[0] not in tensors and may_tie(model):
            if slot.entry.when_tied == "omitted":
                slots.remove(slot)
            else:
                tensors[slot.names[0]] = tensors[twin]
    filled = {slot: [tensors[name] for name in slot.names] for slot in slots if tensors.keys() >= set(slot.names)}
    _check_fit(model, f"the layout {layout.name} with {pluralise(blocks, 'block')}", slots, filled)
    check_divisible(filled, tp, model.label)
    files: dict[tuple[int, int], dict[str, Tensor]] = {}
    for slot, parts in filled.items():
        for rank, shard in enumerate(slot.cut(parts, tp)):
            files.setdefault((slot.layer, rank), {})[slot.key] = shard
    return dict(sorted(files.items()))


def _check_fit(
    model: Checkpoint, layout: str, slots: Sequence[PipelineEntry], filled: Mapping[PipelineEntry, list[Tensor]]
) -> None:
    homes = {name for slot in filled for name in slot.names}
    problems = {
        f"has tensors with no place in {layout}": [name for name in model.tensors if name not in homes],
        f"lacks tensors that {layout} needs": [
            name for slot in find_missing(slots, filled) for name in slot.names if name not in model.tensors
        ],
        f"has other shapes than its {CONFIG} gives in {layout}": [
            problem for slot, parts in filled.items() for problem in _find_misshapen(slot, parts)
        ],
        f"has tensors of different dtypes that {layout} would fuse": [
            name for slot, parts in filled.items() if len({part.dtype for part in parts}) > 1 for name in slot.names
        ],
    }
    if lines := [f"{model.label} {problem}: {abridge(names)}." for problem, names in problems.items() if names]:
        refuse([*lines, f"Check the {CONFIG}, or describe this model in a file for `layout`."])
