"""Lazy calls of the user's own functions, which get whole tensors as arrays."""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.torch_arrays import to_array
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.statistics import Broadcast
from weightsmith.tensors.tensor import Tensor, choose_working_dtype

_one_at_a_time = threading.RLock()  # so that the function need not be safe for threads


@dataclass(frozen=True, eq=False)
class UserFunction:
    """A function from outside the library. Unlike ours, its name and our version do not tell what it computes."""

    function: Callable[..., Any]

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise WeightsmithError(f"Expected a function, not a {type(self.function).__name__}.")

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__qualname__", type(self.function).__qualname__))

    def call_lazily(self, name: str, tensors: Sequence[Tensor], keywords: Mapping[str, Any]) -> Tensor:
        """Return `function(name, *tensors, **keywords)`, with the first tensor's shape and dtype."""
        call = UserCall(self, name, tuple(tensors), tuple(keywords.items()))
        return UserResult(tensors[0].dtype, tensors[0].shape, call)


@dataclass(frozen=True, eq=False)
class UserCall(Statistic[Array]):
    user: UserFunction
    name: str
    tensors: tuple[Tensor, ...]
    keywords: tuple[tuple[str, Any], ...]

    is_slow = True

    def compute(self, evaluator: Evaluator) -> Array:
        dtype = choose_working_dtype(*(tensor.precision for tensor in self.tensors))

        def resolve(value: Any) -> Any:
            if not isinstance(value, Tensor):
                return value
            array = np.empty(value.shape, dtype)  # the function's own, which it may change in place
            for box in value.tiles():
                array[box] = value.fetch_as(box, dtype, evaluator.for_reading(value))
            return array

        arrays, keywords = list(map(resolve, self.tensors)), {key: resolve(value) for key, value in self.keywords}
        try:
            with _one_at_a_time:
                returned = self.user.function(self.name, *arrays, **keywords)
                del arrays, keywords  # to make room for the copy
                result = to_array(returned).copy()  # the function may use the same buffer in its next call
        except Exception as error:
            raise WeightsmithError(
                f"{self.user.name} failed on {self.name}: {type(error).__name__}: {error}"
            ) from error
        shape = self.tensors[0].shape
        if result.shape != shape or not np.can_cast(result.dtype, np.float64):
            found = "None" if returned is None else f"{result.dtype} {list(result.shape)}"
            raise WeightsmithError(
                f"{self.user.name} returned {found} for {self.name}. It must return numbers of shape {list(shape)}."
            )
        return result


@dataclass(frozen=True)
class UserResult(Broadcast):
    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        if box != self.bounds:
            return super().compute(box, evaluator)
        self.statistic.hold()  # or else a loop that reads each tensor would keep the whole model in memory
        try:
            return super().compute(box, evaluator)
        finally:
            self.statistic.release()
