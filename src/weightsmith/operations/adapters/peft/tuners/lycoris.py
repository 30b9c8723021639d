"""LoHa and LoKr: an elementwise and a Kronecker product of two matrices, each of which may be factorised."""

import math

from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, as_matrix, multiply
from weightsmith.tensors.products import kronecker, multiply_elements, multiply_factors, swap_last_axes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import permute, reshape


def loha(layer: PeftLayer) -> None:
    first, second = (_rebuild(layer, f"hada_w{n}", f"hada_t{n}") for n in (1, 2))
    if first.shape != second.shape:
        raise MisfitError(f"the two products are {list(first.shape)} and {list(second.shape)}")
    layer.add(_compute_lycoris_scale(layer), multiply_elements(first, second))


def lokr(layer: PeftLayer) -> None:
    outer, whole = _rebuild(layer, "lokr_w1", "lokr_t1"), layer.parts.get("lokr_w2")
    inner = _rebuild(layer, "lokr_w2", "lokr_t2")
    if whole and len(whole.shape) == 3:  # for a Conv1d, PEFT lets torch.kron line up the last axes
        update = kronecker(reshape(outer, (1, *outer.shape)), whole)
        update = reshape(update, (outer.shape[0] * inner.shape[0], outer.shape[1] * inner.shape[1]))
    else:
        update = kronecker(outer, inner)
    layer.add(_compute_lycoris_scale(layer), update)


def _rebuild(layer: PeftLayer, name: str, core_name: str) -> Tensor:
    """Rebuild a matrix that is stored whole, as two factors, or for a convolution as two factors and a Tucker core."""
    if name in layer.parts:
        return as_matrix(layer.take(name, (None, None), (None, None, *layer.shape[2:])))
    left, right = layer.take(f"{name}_a", (None, None)), layer.take(f"{name}_b", (None, None))
    if core_name not in layer.parts:
        return multiply(left, right)
    core = layer.take(core_name, (left.shape[0], right.shape[0], None, None))
    rank, _, *kernel = core.shape
    by_input = multiply_factors(reshape(permute(core, (0, 2, 3, 1)), (rank * math.prod(kernel), right.shape[0])), right)
    return multiply(swap_last_axes(left), swap_last_axes(reshape(by_input, (rank, math.prod(kernel), right.shape[1]))))


def _compute_lycoris_scale(layer: PeftLayer) -> float:
    return layer.config.number("alpha", 8, "alpha_pattern", layer.name) / layer.config.rank(layer.name)
