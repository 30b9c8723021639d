"""Joining the ranks' pieces of one tensor."""

from collections import defaultdict
from collections.abc import Sequence

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.distributed_tensors import Cut, Piece
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.replicas import require_replicas
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, reshape

Held = Sequence[tuple[str, Piece]]  # each piece after the name of its file


class _GapError(Exception):
    """The pieces do not cover the tensor exactly."""


def join_pieces(name: str, shape: Shape | None, held: Held, where: str, advice: str) -> Tensor:
    """Join the pieces, which must cover `shape` if that is known. Those that lie in the same place must be equal."""
    filled = [(file, piece) for file, piece in held if piece.tensor.size]
    try:
        if not filled:
            if not held or (shape is not None and 0 not in shape):
                raise _GapError("none of its values is there")
            return reshape(held[0][1].tensor, held[0][1].tensor.shape if shape is None else shape)
        forms = {(p.tensor.dtype, len(p.tensor.shape), tuple(cut.axis for cut in p.cuts)) for _, p in filled}
        if len(forms) > 1:
            raise _GapError("they differ in their dtypes or in how they were cut")
        tensor = _join(name, filled, 0, where)
        if shape not in (None, tensor.shape):
            raise _GapError(f"they come to {list(tensor.shape)} of {list(shape or ())}")
    except _GapError as gap:
        raise WeightsmithError(f"In {where}, the pieces of {name} do not make it whole: {gap}. {advice}") from None
    return tensor


def _join(name: str, held: Held, depth: int, where: str) -> Tensor:
    if depth == len(held[0][1].cuts):
        return require_replicas([(file, piece.tensor) for file, piece in held], name, where)
    groups: dict[Cut, list[tuple[str, Piece]]] = defaultdict(list)
    for file, piece in held:
        groups[piece.cuts[depth]].append((file, piece))
    parts: list[Tensor] = []
    length = 0
    for axis, position, is_numbered in sorted(groups):
        group = groups[Cut(axis, position, is_numbered)]
        if position != (len(parts) if is_numbered else length):
            raise _GapError(f"the one in {group[0][0]} does not follow on from index {length:,} of axis {axis}")
        parts.append(_join(name, group, depth + 1, where))
        length += parts[-1].shape[axis]
    if len({(*part.shape[:axis], *part.shape[axis + 1 :]) for part in parts}) > 1:
        raise _GapError(f"those along axis {axis} differ in their other sizes")
    return concatenate(parts, axis)
