"""A layout applied to one model: an entry for each key of each layer, with its views in both directions."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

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
from weightsmith.tensors.views import concatenate, regroup

BLOCKS = Limit(10_000, "transformer blocks")


@dataclass(frozen=True, eq=False)
class PipelineEntry:
    layer: int
    key: str
    names: tuple[str, ...]  # in the model; several are fused along the split axis
    spec: TensorSpec
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        return tuple(map(self.sizes, self.spec.shape))

    @property
    def shapes(self) -> list[Shape]:
        """The shape of each of the named tensors."""
        if len(self.names) == 1 or (axis := self.spec.split) is None:
            return [self.shape]
        return [_resize(self.shape, axis, self.sizes(section)) for section in self._sections]

    @property
    def _sections(self) -> list[str]:
        return [] if self.spec.split is None else split_terms(self.spec.shape[self.spec.split])

    @property
    def _shares(self) -> list[int]:
        return [1] if len(self._sections) == 1 else list(map(self.sizes, self._sections))

    @property
    def is_summed(self) -> bool:
        return bool(self.spec.summed_if and self.sizes(self.spec.summed_if))

    def pad(self, length: int, tp: int) -> int:
        return length + -length % (self.spec.pad * tp) if self.spec.pad else length

    def find_indivisible(self, tp: int) -> list[str]:
        counts = {unit: self.sizes(unit) for unit in map(find_unit, self._sections) if not self.spec.pad}
        return [f"{unit} ({count})" for unit, count in counts.items() if count % tp]

    def cut(self, tensors: Sequence[Tensor], tp: int) -> list[Tensor]:
        """Cut the tensors into one shard for each rank, which holds its run of every section."""
        if (axis := self.spec.split) is None:
            return split_into_shares(tensors[0], tp) if self.is_summed else [tensors[0]] * tp
        whole = concatenate(tensors, axis)
        padding = self.pad(whole.shape[axis], tp) - whole.shape[axis]
        whole = concatenate([whole, zeros(whole.dtype, _resize(whole.shape, axis, padding))], axis)
        return regroup(regroup([whole], axis, self._shares), axis, [1] * tp)

    def join(self, shards: Sequence[Tensor]) -> list[Tensor]:
        """Undo `cut`, but for the padding. Of replicas, take the first."""
        if len(shards) == len(self.names) == 1:
            return [shards[0]]
        if (axis := self.spec.split) is None:
            return [sum_shares(shards) if self.is_summed else shards[0]]
        parts = regroup(shards, axis, self._shares)
        return parts if len(self.names) > 1 else [concatenate(parts, axis)]


def _resize(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


def list_entries(layout: Layout, model: Checkpoint, blocks: int | None = None) -> list[PipelineEntry]:
    """Apply the layout to a model with so many blocks, or with as many as its config gives."""
    sizes = Sizes(layout.sizes, model.files, model.label)
    blocks = sizes(layout.blocks) if blocks is None else blocks
    BLOCKS.check(blocks, sizes.label)
    entries = [
        PipelineEntry(
            sizes(layer.index, i=i, n=blocks),
            key,
            tuple((layer.prefix + name).replace("{i}", str(i)) for name in spec.name or [key]),
            spec,
            sizes,
        )
        for layer in layout.layers
        for i in range(blocks if layer.is_block else 1)
        for key, spec in layer.tensors.items()
    ]
    uses = Counter(use for entry in entries for use in (f"{entry.key} in layer {entry.layer}", *entry.names))
    if twice := [use for use, count in uses.items() if count > 1]:
        raise WeightsmithError(f"The layout {layout.name} cannot be reversed, since it repeats {abridge(twice)}.")
    if loose := [entry.spec.tied_to for entry in entries if entry.spec.tied_to and entry.spec.tied_to not in uses]:
        raise WeightsmithError(f"The layout {layout.name} ties a tensor to {abridge(loose)}, which it does not place.")
    return entries


def find_missing(entries: Sequence[PipelineEntry], filled: Collection[PipelineEntry]) -> list[PipelineEntry]:
    """Find the empty entries that should not be empty: an optional tensor is in every block or in none."""
    in_use = {id(entry.spec) for entry in filled}
    return [entry for entry in entries if entry not in filled and (not entry.spec.optional or id(entry.spec) in in_use)]


def check_divisible(entries: Collection[PipelineEntry], tp: int, label: str) -> None:
    if counts := dict.fromkeys(count for entry in entries for count in entry.find_indivisible(tp)):
        raise WeightsmithError(
            f"{label} cannot be split over {tp} tensor-parallel ranks: {tp} does not divide {abridge(counts)}."
        )


def _find_misshapen(entry: PipelineEntry, tensors: Sequence[Tensor]) -> Iterator[str]:
    for name, tensor, shape in zip(entry.names, tensors, entry.shapes, strict=True):
        if tensor.shape != shape:
            yield f"{name} is {list(tensor.shape)} instead of {list(shape)}"


def place_tensors(model: Checkpoint, layout: Layout, tp: int) -> dict[tuple[int, int], dict[str, Tensor]]:
    """Return the contents of each layer's file on each rank. Every tensor must have an entry, and fit it."""
    entries, tensors = list_entries(layout, model), dict(model.tensors)
    blocks = Sizes(layout.sizes, model.files, model.label)(layout.blocks)
    for entry in list(entries):
        if (twin := entry.spec.tied_to) in tensors and entry.names[0] not in tensors and may_tie(model):
            if entry.spec.when_tied == "omitted":
                entries.remove(entry)
            else:
                tensors[entry.names[0]] = tensors[twin]
    filled = {entry: [tensors[name] for name in entry.names] for entry in entries if tensors.keys() >= set(entry.names)}
    _check_fit(model, f"the layout {layout.name} with {pluralise(blocks, 'block')}", entries, filled)
    check_divisible(filled, tp, model.label)
    files: dict[tuple[int, int], dict[str, Tensor]] = {}
    for entry, parts in filled.items():
        for rank, shard in enumerate(entry.cut(parts, tp)):
            files.setdefault((entry.layer, rank), {})[entry.key] = shard
    return dict(sorted(files.items()))


def _check_fit(
    model: Checkpoint, layout: str, entries: Sequence[PipelineEntry], filled: Mapping[PipelineEntry, list[Tensor]]
) -> None:
    placed = {name for entry in filled for name in entry.names}
    problems = {
        f"has tensors with no place in {layout}": [name for name in model.tensors if name not in placed],
        f"lacks tensors that {layout} needs": [
            name for entry in find_missing(entries, filled) for name in entry.names if name not in model.tensors
        ],
        f"has other shapes than its {CONFIG} gives in {layout}": [
            problem for entry, parts in filled.items() for problem in _find_misshapen(entry, parts)
        ],
        f"has tensors of different dtypes that {layout} would fuse": [
            name for entry, parts in filled.items() if len({part.dtype for part in parts}) > 1 for name in entry.names
        ],
    }
    if lines := [f"{model.label} {problem}: {abridge(names)}." for problem, names in problems.items() if names]:
        refuse([*lines, f"Check the {CONFIG}, or describe this model in a file for `layout`."])
