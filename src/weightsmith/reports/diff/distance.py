"""How far some values are from their counterparts. Distances add up, from tiles to tensors to models."""

import math
from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsmith.kernels.dtypes import FLOATS, Array
from weightsmith.tensors.boxes import Box, extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Tensor


class Distance(NamedTuple):
    """The compare kernel's figures. The first five leave out places where either side is not finite."""

    aa: float = 0.0
    bb: float = 0.0
    ab: float = 0.0
    dd: float = 0.0
    largest_error: float = 0.0
    changed: int = 0
    not_finite_a: int = 0
    not_finite_b: int = 0
    changed_not_finite: int = 0
    elements: int = 0

    @property
    def share_changed(self) -> float:
        return self.changed / self.elements if self.elements else 0.0

    @property
    def relative_norm(self) -> float | None:
        """|b - a| / |a|. None where values moved away from all zeros."""
        return _divide(math.sqrt(self.dd), math.sqrt(self.aa)) if self.dd else 0.0

    @property
    def cosine(self) -> float | None:
        value = _divide(self.ab, math.sqrt(self.aa) * math.sqrt(self.bb))
        return None if value is None else max(-1.0, min(1.0, value))

    def exceeds(self, tolerance: float) -> bool:
        if not tolerance:
            return self.changed > 0
        return self.largest_error > tolerance or self.changed_not_finite > 0

    def to_dict(self) -> dict[str, Any]:
        names = ("elements", "changed", "share_changed", "relative_norm", "cosine", "not_finite_a", "not_finite_b")
        return {name: getattr(self, name) for name in names} | {"largest_error": _divide(self.largest_error, 1)}


DD, LARGEST, CHANGED = map(Distance._fields.index, ("dd", "largest_error", "changed"))


def sum_distances(parts: Iterable[Distance] | Array) -> Distance:
    figures = np.asarray(parts if isinstance(parts, np.ndarray) else list(parts), float)
    figures = figures.reshape(-1, len(Distance._fields))
    sums = figures.sum(0).tolist()
    sums[LARGEST] = float(figures[:, LARGEST].max(initial=0))
    return Distance._make([*sums[:CHANGED], *map(int, sums[CHANGED:])])


def measure(
    pairs: Mapping[str, tuple[Tensor, Tensor]], by_row: Container[str], evaluator: Evaluator
) -> Iterator[tuple[str, Box, Array]]:
    """Yield the figures of each tile of each pair as it would be saved, or of each row for the names in `by_row`."""

    def compare_tile(name: str, box: Box, worker: Evaluator) -> Array:
        a, b = (tensor.read(box, evaluator=worker) for tensor in pairs[name])
        return _compare(a, b, extent(box)[0] if name in by_row else 1) if a.size else np.zeros((1, len(Distance())))

    return evaluator.map_tiles(compare_tile, pairs)


def _compare(a: Array, b: Array, parts: int) -> Array:
    from weightsmith.kernels.compare import compare  # Numba takes a while to import, and `inspect` never needs it

    if a.dtype in FLOATS and b.dtype in FLOATS:
        return compare(a, b, parts)
    if "c" in (a.dtype.kind, b.dtype.kind):  # as pairs of real numbers
        a, b = (np.stack([x.real, x.imag], -1).astype(float) for x in (a, b))
        return compare(a, b, parts)
    figures = compare(a.astype(float), b.astype(float), parts)
    figures[:, CHANGED] = (a != b).reshape(parts, -1).sum(1)  # float64 cannot tell large integers apart
    return figures


def _divide(above: float, below: float) -> float | None:
    return above / below if below and math.isfinite(above / below) else None
