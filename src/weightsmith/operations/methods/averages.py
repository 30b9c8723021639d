"""Methods that are plain weighted sums."""

from fractions import Fraction

from weightsmith.errors import WeightsmithError
from weightsmith.operations.methods.blend import Blend
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor


def compute_shares(blend: Blend, normalize: float) -> list[Fraction]:
    weights = [to_fraction(weight) for weight in blend.per_model["weight"]]
    total = sum(weights, Fraction()) if normalize else Fraction(1)
    if abs(total) < 1e-12:
        raise WeightsmithError("the weights sum to 0, so they cannot be normalised")
    return [weight / total for weight in weights]


def linear(blend: Blend) -> Tensor:
    weights = compute_shares(blend, blend.shared["normalize"])
    if not any(weights):
        raise WeightsmithError("every weight is 0")
    return sum_weighted(zip(weights, blend.models, strict=True), blend.models[0].dtype)


def passthrough(blend: Blend) -> Tensor:
    (scale,), (model,) = blend.per_model["scale"], blend.models
    return sum_weighted([(scale, model)], model.dtype) if scale else zeros(model.dtype, model.shape)
