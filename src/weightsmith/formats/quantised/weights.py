"""What a scheme's module is given, and what it finds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.scaled import ScaledCodes
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import transpose

USE_16_BITS = "Use the model's 16-bit release."

Store = Callable[[Tensor, Tensor], Mapping[str, Tensor]]  # from codes and scales to the stored tensors that hold them


class QuantisedWeight(NamedTuple):
    name: str  # as the plain model has it
    values: Tensor
    parts: tuple[str, ...]  # the stored tensors that make it up
    scheme: str
    scaled: ScaledCodes | None = None  # with `store`, if other values can be encoded in its place
    store: Store | None = None
    arrange: Callable[[Tensor], Tensor] | None = None  # between the codes' order of axes and the weight's, both ways

    def transposed(self) -> "QuantisedWeight":
        return self._replace(values=transpose(self.values), arrange=transpose)

    def encode(self, values: Tensor) -> Mapping[str, Tensor]:
        assert self.scaled and self.store
        return self.store(*self.scaled.encode(self.arrange(values) if self.arrange else values))

    def requantise(self, values: Tensor) -> Tensor:
        """Give the values that `encode` would store."""
        assert self.scaled
        arrange = self.arrange or (lambda tensor: tensor)
        codes, scales = self.scaled.encode(arrange(values))
        return arrange(replace(self.scaled, codes=codes, scales=scales).decode(FLOAT32, self.scheme))


@dataclass(frozen=True)
class Declaration:
    """A checkpoint, and what its files say of its quantisation."""

    checkpoint: Checkpoint
    method: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> Mapping[str, Tensor]:
        return self.checkpoint.tensors

    def choose_dtype(self, scales: Tensor | None = None) -> DType:
        """Choose how to store the values: as 16-bit scales are, or else as the config says, or else as bfloat16."""
        stated = self.checkpoint.files.setting("dtype") or self.checkpoint.files.setting("torch_dtype")
        if scales and scales.dtype in (FLOAT16, BFLOAT16):
            return scales.dtype
        return FLOAT16 if stated == "float16" else FLOAT32 if stated == "float32" else BFLOAT16

    def make_scheme_error(self, scheme: object) -> WeightsmithError:
        return WeightsmithError(
            f"{self.checkpoint.label} is quantised with {scheme}, which weightsmith cannot read. {USE_16_BITS}"
        )

    def require(self, condition: object, name: str) -> None:
        if not condition:
            raise WeightsmithError(
                f"In {self.checkpoint.label}, {name} does not agree with the scales beside it, or with how "
                f"{self.method or 'its scheme'} stores a weight. Download or save the model again, or use its 16-bit "
                "release."
            )

    def find_group_size(self, name: str, columns: int, count: int, stated: list[Any]) -> int:
        """Find how many columns share a scale, which only the config tells where the last group is short."""
        sizes = (size for size in stated if type(size) is int and size > 0 and -(-columns // size) == count)
        self.require(count and columns and ((size := next(sizes, 0)) or columns % count == 0), name)
        return size or columns // count
