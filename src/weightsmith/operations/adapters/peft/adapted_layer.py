"""One adapted layer: the adapter's tensors for it, and the base's weight and bias as edited so far."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.adapters.peft.config import SAVE_WITH_PEFT, PeftConfig
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.formulas import GeneratedRows
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.products import multiply_factors, swap_last_axes
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import reshape

Value = TypeVar("Value")


class MisfitError(WeightsmithError):
    """What is wrong with one layer. They are gathered and reported together."""


class Shared(NamedTuple):
    """What all the layers of one adapter have in common."""

    tensors: Mapping[str, Tensor]
    shapes: Callable[[], Mapping[str, Shape]]  # of every adapted layer
    order: Callable[[], list[str]]  # in which PEFT met those layers
    made: dict[str, Any]  # by a tuner, once for all layers
    taken: set[str]  # the names of the tensors that some layer has used


@dataclass(frozen=True, eq=False)
class Indices(Statistic[Array]):
    """Stored indices, which are checked against their limit when they are read."""

    tensor: Tensor
    limit: int
    label: str

    def compute(self, evaluator: Evaluator) -> Array:
        values = self.tensor.read(evaluator=evaluator)
        if not np.all((values >= 0) & (values < np.int64(self.limit))):
            raise WeightsmithError(
                f"{self.label} holds indices outside 0 to {self.limit - 1:,}. Was the adapter trained on another model?"
            )
        return values.astype(np.int64)


@dataclass
class PeftLayer:
    name: str
    config: PeftConfig
    parts: dict[str, Tensor]  # those not yet taken
    weight: Edit
    bias: Edit | None
    transposed: bool  # the weight is [inputs, outputs], as in an embedding or GPT-2's Conv1D
    shared: Shared
    embed_scale: float = 1.0  # what training multiplied the weight by, but not the update
    unused: list[Tensor] = field(default_factory=list)  # parts that cannot change the result
    warnings: list[str] = field(default_factory=list)  # each follows the adapter's name

    @property
    def shape(self) -> Shape:
        """[outputs, inputs], and then a convolution's kernel."""
        shape = self.weight.start.shape
        return shape[::-1] if self.transposed else shape

    @property
    def matrix(self) -> Tensor:
        """The weight so far, with one row for each output."""
        return swap_last_axes(self.weight.result) if self.transposed else as_matrix(self.weight.result)

    def set_matrix(self, matrix: Tensor) -> None:
        matrix = reshape(matrix, self.shape)
        self.weight = self.weight.with_result(swap_last_axes(matrix) if self.transposed else matrix)

    @property
    def position(self) -> int:
        """The layer's number among all the adapted ones, in the order in which PEFT met them."""
        return self.shared.order().index(self.name)

    def share(self, key: str, make: Callable[[], Value]) -> Value:
        """Make something when the first layer asks for it, and give the others the same."""
        if key not in self.shared.made:
            self.shared.made[key] = make()
        value: Value = self.shared.made[key]
        return value

    def require_bias(self, needed_by: str) -> Edit:
        if not self.bias:
            raise MisfitError(f"{needed_by} needs a bias in the base, and it has none; keep this adapter unmerged")
        return self.bias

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

    def take_shared(self, name: str, *shapes: tuple[int | None, ...]) -> Tensor:
        if name not in self.shared.tensors:
            raise WeightsmithError(f"The adapter beside {self.config.label} lacks {name}. {SAVE_WITH_PEFT}")
        self.parts[name] = self.shared.tensors[name]
        self.shared.taken.add(name)
        return self.take(name, *shapes)

    def take_indices(self, part: str, limit: int, *shapes: tuple[int | None, ...]) -> Indices:
        return Indices(self.take(part, *shapes), limit, f"{part} of {self.name}")

    def take_factors(self, down_part: str, up_part: str) -> tuple[Tensor, Tensor]:
        """Take a pair of factors shaped like LoRA's A and B, and return them in that order."""
        outputs, inputs, *kernel = self.shape
        down = self.take(down_part, (None, inputs, *kernel))
        return down, self.take(up_part, (outputs, down.shape[0], *[1] * len(kernel)))

    def add_rows(self, scale: float, function: Callable[..., Array], *statistics: Statistic[Any]) -> None:
        """Add an update that is computed a few whole rows at a time, by `function(place, *statistics)`."""
        dtype = choose_working_dtype(self.weight.start.precision)
        self.add(scale, GeneratedRows(dtype, self.matrix.shape, function, statistics))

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
