"""One adapted layer: the adapter's tensors for it, and the base's weight and bias as edited so far."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.errors import WeightsmithError
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.products import multiply_factors, swap_last_axes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape


class MisfitError(WeightsmithError):
    """What is wrong with one layer. They are gathered and reported together."""


@dataclass
class PeftLayer:
    name: str
    config: PeftConfig
    parts: dict[str, Tensor]  # those not yet taken
    weight: Edit
    bias: Edit | None
    transposed: bool  # the weight is [inputs, outputs], as in an embedding or GPT-2's Conv1D
    shared: Mapping[str, Tensor]
    embed_scale: float = 1.0  # what training multiplied the weight by, but not the update

    @property
    def shape(self) -> Shape:
        """[outputs, inputs], and then a convolution's kernel."""
        shape = self.weight.start.shape
        return shape[::-1] if self.transposed else shape

    def take(self, part: str, *shapes: tuple[int | None, ...]) -> Tensor:
        """Take a part that has one of these shapes, where None stands for any size."""
        if (tensor := self.parts.pop(part, None)) is None:
            raise MisfitError(f"{part} is missing")
        for shape in shapes:
            if len(shape) == len(tensor.shape) and all(
                n in (None, m) for n, m in zip(shape, tensor.shape, strict=True)
            ):
                return tensor
        raise MisfitError(f"{part} is {list(tensor.shape)}, and the weight is {list(self.weight.start.shape)}")

    def add(self, scale: float, update: Tensor) -> None:
        """Add an update, which has one row for each output, to the weight."""
        self.weight = self.with_update(scale, update)

    def with_update(self, scale: float, update: Tensor) -> Edit:
        if update.shape[0] != self.shape[0] or update.size != math.prod(self.shape):
            raise MisfitError(f"the update is {list(update.shape)}, and the weight is {list(self.shape)}")
        update = reshape(update, self.shape)
        return self.weight.add(scale, swap_last_axes(update) if self.transposed else update)

    def spread(self, axis: int, vector: Tensor) -> Tensor:
        """Shape a vector of one value for each output (axis 0) or input (axis 1) to broadcast against the weight."""
        shape = [size if index == axis else 1 for index, size in enumerate(self.shape)]
        return reshape(vector, shape[::-1] if self.transposed else shape)


def as_matrix(tensor: Tensor) -> Tensor:
    return reshape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])))


def multiply(left: Tensor, right: Tensor) -> Tensor:
    left, right = as_matrix(left), as_matrix(right)
    if left.shape[1] != right.shape[0]:
        raise MisfitError(f"factors of shapes {list(left.shape)} and {list(right.shape)} cannot be multiplied")
    return multiply_factors(left, right)
