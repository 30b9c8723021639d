"""Tuners that scale the weight elementwise, or shift the bias."""

from weightsmith.operations.adapters.peft.adapted_layer import PeftLayer, multiply
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.products import multiply_elements, multiply_streamed, swap_last_axes
from weightsmith.tensors.statistics import Broadcast, Loaded
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import reshape


def ia3(layer: PeftLayer) -> None:
    outputs, inputs, *kernel = layer.shape
    listed = layer.config.get("feedforward_modules", (str, list), [])
    if isinstance(listed, str):
        scales_inputs = layer.config.matches(listed, layer.name)
    else:
        scales_inputs = layer.name.endswith(tuple(layer.config.names("feedforward_modules")))
    size = inputs if scales_inputs else outputs
    factors = layer.take("ia3_l", (1, size, *[1] * len(kernel)) if kernel or scales_inputs else (size, 1))
    layer.weight = layer.weight.scale(layer.spread(int(scales_inputs), factors))
    if layer.bias and not scales_inputs:
        layer.bias = layer.bias.scale(reshape(factors, (size,)))


def hira(layer: PeftLayer) -> None:
    kind = "hira_embedding" if "hira_embedding_A" in layer.parts else "hira"
    down, up = layer.take_factors(f"{kind}_A", f"{kind}_B")
    factors = reshape(multiply(up, down), layer.shape)
    factors = swap_last_axes(factors) if layer.transposed else factors
    layer.weight = layer.weight.add(1.0, multiply_elements(layer.weight.result, factors))


def glora(layer: PeftLayer) -> None:
    """Make the weight `W + W * A + B`, and a bias `b + b * D + E + W @ C`."""
    weight = layer.matrix
    outputs, inputs = weight.shape
    if scales := _take_glora_term(layer, "A", weight.shape):
        layer.add(1.0, multiply_elements(weight, scales))
    if shift := _take_glora_term(layer, "B", weight.shape):
        layer.add(1.0, shift)
    prompt = _take_glora_term(layer, "C", (inputs, 1))
    scales, shift = (_take_glora_term(layer, name, (outputs,)) for name in "DE")
    if not (prompt or scales or shift):
        return
    bias = layer.require_bias("GLoRA")
    terms = (
        scales and multiply_elements(bias.result, scales),
        shift,
        prompt and reshape(multiply_streamed(weight, prompt), (outputs,)),
    )
    for term in filter(None, terms):
        layer.bias = bias = bias.add(1.0, term)


def _take_glora_term(layer: PeftLayer, letter: str, shape: Shape) -> Tensor | None:
    """Take a term that is stored as two factors, a vector or a number, or as zeros if it is switched off."""
    name = f"glora_{letter}"
    if f"{name}.zeros" in layer.parts:
        layer.unused.append(layer.take(f"{name}.zeros", shape))
        return None
    if f"{name}.Xd" in layer.parts and len(shape) == 2:
        return multiply(layer.take(f"{name}.Xd", (shape[0], None)), layer.take(f"{name}.Xu", (None, shape[1])))
    values = layer.take(f"{name}.X", (1,), (shape[0], 1)[: len(shape)])
    return Broadcast(choose_working_dtype(values.precision), shape, Loaded(values))


def beft(layer: PeftLayer) -> None:
    bias = layer.require_bias("BEFT")
    layer.bias = bias.add(1.0, reshape(layer.take("beft_bias", (1, *bias.start.shape)), bias.start.shape))
