"""What each method makes of one linear layer."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from weightsmith.formats.quantised.four_bit import round_trip
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.adapters.paddle.config import PaddleConfig
from weightsmith.operations.adapters.paddle.mora import mora
from weightsmith.operations.adapters.paddle.pissa import recompute_start
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.products import multiply_elements, multiply_factors
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, reshape, round_to

_LOST_A = (
    "vera_A was not saved, and without pissa_init it was random, so the update cannot be recovered from the files. "
    "PaddleNLP saves only trainable tensors. Save vera_A from the trained model too, or train with pissa_init."
)


@dataclass(frozen=True)
class PaddleLayer:
    name: str
    adapter: str  # labels, for errors
    base: str
    weight: Tensor
    factors: Mapping[str, Tensor]  # by what follows `lora_` or `vera_`
    replacement: Tensor | None  # the weight, if it was trained too
    options: PaddleConfig
    four_bit: str | None

    @property
    def shapes(self) -> dict[str, Shape]:
        (inputs, outputs), rank, flags = self.weight.shape, self.options.rank, self.options.flags
        if "use_mora" in flags:  # the even square that has as many values as LoRA's two factors
            return {"A": (int(math.sqrt((inputs + outputs) * rank) + 0.5) // 2 * 2,) * 2}
        width = 2 * rank if "loraga" in flags else rank  # LoRA-GA appends its start, negated
        shapes: dict[str, Shape] = {"A": (inputs, width), "B": (width, outputs)}
        if self.options.method == "vera":
            return shapes | {"d": (rank,), "b": (outputs,)}
        return shapes | {"AB": (rank, rank)} if "lora_use_mixer" in flags else shapes

    @property
    def fault(self) -> str | None:
        shapes, method = self.shapes, self.options.method
        optional = ("A", "B") if method == "vera" else ()
        if extra := sorted(self.factors.keys() - shapes.keys()):
            return f"{method}_{extra[0]} has no use under the options in {method}_config.json."
        for letters, shape in shapes.items():
            if letters not in self.factors and letters not in optional:
                return f"{method}_{letters} is missing. Save the adapter again."
            if (factor := self.factors.get(letters)) and (factor.shape != shape or not factor.is_float):
                return (
                    f"{method}_{letters} is {factor.dtype} {list(factor.shape)}, but r = {self.options.rank} and the "
                    f"weight in {self.base} call for floats {list(shape)}. Check the base and {method}_config.json."
                )
        if self.options.pissa and self.options.rank > min(self.weight.shape):
            return f"r = {self.options.rank} is more than the weight's rank, so PiSSA could not have started there."
        return _LOST_A if not (self.options.pissa or self.is_idle or "A" in self.factors) else None

    @property
    def is_idle(self) -> bool:
        """Plain VeRA starts with B at zero, and a B that was not saved was not trained."""
        return self.options.method == "vera" and not self.options.pissa and "B" not in self.factors


def merge_layer(layer: PaddleLayer) -> Edit:
    options, factors = layer.options, layer.factors
    edit = Edit(layer.replacement or layer.weight)
    if layer.is_idle:
        return edit
    if "use_mora" in options.flags:
        return edit.add(1.0, mora(factors["A"], layer.weight.shape))
    if not options.pissa:
        return edit.add(options.scale, multiply_factors(*_fold_factors(factors)))
    where = f"{layer.adapter} does not fit {layer.base} at {layer.name}"
    weight = round_to(layer.weight, options.dtype)
    start = recompute_start(weight, options.rank, factors.get("A"), factors.get("B"), where)
    frozen = {"A": round_to(start.left, options.dtype), "B": round_to(start.right, options.dtype)}
    left, right = _fold_factors({**frozen, **factors})
    if layer.replacement:  # trained from the residual, so the start has been taken off already
        return edit.add(1.0, multiply_factors(left, right))
    if layer.four_bit:
        residual = round_to(edit.add(1.0, multiply_factors(start.left, start.negated_right)).result, options.dtype)
        return Edit(round_trip(residual, layer.four_bit)).add(1.0, multiply_factors(left, right))
    # One product for `A B - A0 B0`, whose halves nearly cancel.
    left, right = concatenate([start.left, left], 1), concatenate([start.negated_right, right])
    return edit.add(1.0, multiply_factors(left, right))


def _fold_factors(factors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return A, and all that follows it folded into one matrix."""
    right = factors["B"]
    if "AB" in factors:
        right = multiply_factors(factors["AB"], right)
    if "d" in factors:
        rank, outputs = right.shape
        right = multiply_elements(
            multiply_elements(right, reshape(factors["d"], (rank, 1))), reshape(factors["b"], (1, outputs))
        )
    return factors["A"], right
