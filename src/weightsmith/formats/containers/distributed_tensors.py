"""A DTensor or a ShardedTensor as one rank pickles it: the whole shape, and that rank's pieces."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import are_counts, check_shape
from weightsmith.formats.containers.pickles import Opaque
from weightsmith.kernels.dtypes import FLOAT32, Array, DType
from weightsmith.storage.source import Source
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor


class Cut(NamedTuple):
    """Where a piece lies along one axis: from which element on, or if `is_numbered`, as which piece."""

    axis: int
    position: int
    is_numbered: bool = False


class Piece(NamedTuple):
    tensor: Tensor
    cuts: tuple[Cut, ...] = ()  # in the order in which the whole was cut


def place_at(tensor: Tensor, offsets: Any) -> Piece:
    if not isinstance(tensor, Tensor) or not are_counts(offsets) or len(offsets) != len(tensor.shape):
        raise ValueError
    return Piece(tensor, tuple(Cut(axis, offset) for axis, offset in enumerate(offsets)))


@dataclass(frozen=True)
class Distributed(Tensor):
    """A tensor of which the file has only a part."""

    pieces: tuple[Piece, ...]
    label: str

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        raise WeightsmithError(f"{self.label} holds only one rank's part of a tensor. Use the trainer's own export.")


def rebuild_distributed(subclass: Opaque, source: Source) -> Tensor | None:
    """Return the tensor itself if the rank has all of it, and None for another class or an unknown distribution."""
    read_pieces = _READERS.get(subclass.name.rpartition(".")[2])
    if read_pieces and subclass.name.startswith("torch.distributed."):
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            shape, pieces = check_shape(subclass.arguments[2], source), read_pieces(subclass)
            if len(pieces) == 1 and pieces[0].tensor.shape == shape:
                return pieces[0].tensor
            dtype = pieces[0].tensor.dtype if pieces else FLOAT32
            return Distributed(dtype, shape, tuple(pieces), source.label)
    return None


def _read_dtensor(dtensor: Opaque) -> list[Piece]:
    local, spec = dtensor["_local_tensor"], dtensor["_spec"].state
    coordinates = spec["mesh"]["_coordinate_on_dim"]
    if not isinstance(local, Tensor) or isinstance(local, Distributed) or not are_counts(coordinates):
        raise ValueError
    placements = zip(spec["placements"], coordinates, strict=True)
    shards = {i: p.state for i, (p, _) in enumerate(placements) if not p.name.endswith(".Replicate")}
    factors = {i: shard.get("split_factor", 1) for i, shard in shards.items()}
    # FSDP over tensor parallelism cuts what a later axis of the mesh has cut already, and says so by a factor.
    order = sorted(shards, key=factors.__getitem__)
    if spec.get("shard_order"):
        order = [i for entry in spec["shard_order"] for i in entry.arguments[1]]
    axes = {i: range(len(local.shape))[shards[i]["dim"]] for i in order}  # a partial sum has no `dim`
    first_cuts = {axis: i for i, axis in reversed(axes.items())}
    if axes.keys() != shards.keys() or any(factors[i] != 1 for i in first_cuts.values()):  # the pieces interleave
        raise ValueError
    return [Piece(local, tuple(Cut(axis, coordinates[i], is_numbered=True) for i, axis in axes.items()))]


def _read_sharded_tensor(sharded: Opaque) -> list[Piece]:
    return [place_at(shard["tensor"], shard["metadata"]["shard_offsets"]) for shard in sharded.state[0]]


_READERS = {"DTensor": _read_dtensor, "ShardedTensor": _read_sharded_tensor}
