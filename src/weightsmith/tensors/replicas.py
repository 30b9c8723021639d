"""One tensor from the several that parallel training keeps of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array, DType, have_same_bits
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Computed, Tensor


@dataclass(frozen=True)
class Agreed(Tensor):
    """Copies that must be equal. They are compared as they are read, so that opening them costs nothing."""

    first: Tensor
    copy: Tensor
    complaint: str = field(compare=False, repr=False)

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        values = self.first.fetch_exact(box, evaluator)
        if not have_same_bits(values, self.copy.fetch_exact(box, evaluator)):
            raise WeightsmithError(self.complaint)
        return evaluator.convert(values, dtype)


@dataclass(frozen=True)
class ShareSum(Computed):
    shares: tuple[Tensor, ...]

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        return reduce(np.add, (share.fetch_as(box, self.precision, evaluator) for share in self.shares))


def require_equal(first: Tensor, copy: Tensor, complaint: str) -> Tensor:
    if (first.dtype, first.shape) != (copy.dtype, copy.shape):
        raise WeightsmithError(complaint)
    return Agreed(first.dtype, first.shape, first, copy, complaint)


def require_replicas(replicas: Sequence[tuple[str, Tensor]], name: str, where: str) -> Tensor:
    """Return a tensor of which each of these files should hold the same. They are compared in halves, at any number."""
    if len(replicas) == 1:
        return replicas[0][1]
    first, second = replicas[: len(replicas) // 2], replicas[len(replicas) // 2 :]
    complaint = (
        f"In {where}, {name} differs between {first[0][0]} and {second[0][0]}, though every rank should hold the same. "
        "Either the files are from different saves, or the ranks drifted apart in training."
    )
    return require_equal(require_replicas(first, name, where), require_replicas(second, name, where), complaint)


def sum_shares(shares: Sequence[Tensor]) -> Tensor:
    return shares[0] if len(shares) == 1 else ShareSum(shares[0].dtype, shares[0].shape, tuple(shares))


def split_into_shares(tensor: Tensor, count: int) -> list[Tensor]:
    """Make small tensors whose total is exactly this one. Dividing could round, and adding +0 would change a -0."""
    return [tensor, *[constant(np.full(tensor.shape, -0.0, tensor.dtype))] * (count - 1)]
