"""Tuners that add a product of two thin factors, which they store or compute from the weight."""

import math
from collections.abc import Callable

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.naming.experts import unstack
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, multiply
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.formulas import map_blocks, map_whole
from weightsmith.tensors.products import multiply_elements, multiply_streamed, swap_last_axes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, narrow, reshape


def lora(layer: PeftLayer) -> None:
    (outputs, _, *kernel), kind = layer.shape, "lora_embedding" if "lora_embedding_A" in layer.parts else "lora"
    down, up = layer.take_factors(f"{kind}_A", f"{kind}_B")
    scale = compute_lora_scale(layer.config, layer.name, down.shape[0])
    update = multiply(up, down)
    measured = layer.with_update(scale, update).result
    layer.add(scale / layer.embed_scale, update)
    if layer.config.flag("use_dora"):
        magnitudes = layer.take("lora_magnitude_vector", (outputs,), (1, outputs, *[1] * len(kernel)))
        layer.weight = layer.weight.with_norms(layer.spread(0, magnitudes), measured)
    elif layer.config.flag("lora_bias"):
        bias = layer.require_bias("lora_bias")
        layer.bias = bias.add(scale, layer.take("lora_B.bias", bias.start.shape))


def compute_lora_scale(config: PeftConfig, name: str, rank: int) -> float:
    if (stated := config.rank(name)) != rank:
        raise MisfitError(f"the factors have rank {rank}, and the config says {stated:g}")
    alpha = config.number("lora_alpha", 8, "alpha_pattern", name)
    return alpha / (math.sqrt(rank) if config.flag("use_rslora") else rank)


def adalora(layer: PeftLayer) -> None:
    """Add AdaLoRA's update. Pruning lowers a layer's rank, but its scale stays that of the starting rank."""
    down = layer.take("lora_A", (None, layer.shape[1]))
    values, up = layer.take("lora_E", (down.shape[0], 1)), layer.take("lora_B", (layer.shape[0], down.shape[0]))
    rank, alpha = layer.config.number("init_r", 12), layer.config.number("lora_alpha", 8)
    if "ranknum" in layer.parts:  # a state dict repeats the starting rank
        layer.unused.append(layer.take("ranknum", (1,)))
    layer.add((alpha if alpha > 0 else rank) / (rank + 1e-5), multiply(up, multiply_elements(down, values)))


def delora(layer: PeftLayer) -> None:
    down, up = layer.take_factors("delora_A", "delora_B")
    bound, norms = layer.take("delora_lambda", (1,)), layer.take("delora_w_norm", layer.shape[1:])
    up = map_whole(_normalise_factors, up.shape, up, down, bound)
    layer.add(1.0, multiply(up, multiply_elements(down, reshape(norms, (1, *norms.shape)))))


def _normalise_factors(up: Array, down: Array, bound: Array) -> Array:
    lengths = np.linalg.norm(up, axis=0).clip(1e-4) * np.linalg.norm(down, axis=1).clip(1e-4)
    return np.asarray(up * (bound / len(down) / lengths))


def gralora(layer: PeftLayer) -> None:
    """Cut the weight into k by k tiles, and give each its own slice of the rank."""
    (outputs, inputs), k, rank = layer.matrix.shape, layer.config.count("gralora_k", 2), layer.config.count("r", 32)
    hybrid_rank = layer.config.count("hybrid_r", 0, least=0)
    downs = unstack(layer.take("gralora_A", (k, inputs // k, rank)))
    ups = unstack(layer.take("gralora_B", (k, rank, outputs // k)))
    if rank % k:
        raise MisfitError(f"its rank of {rank} cannot be shared among {k} tiles")

    def build_tile(row: int, column: int) -> Tensor:
        share = rank // k
        down = narrow(downs[column], 1, row * share, (row + 1) * share)
        return swap_last_axes(multiply(down, narrow(ups[row], 0, column * share, (column + 1) * share)))

    scale = layer.config.number("alpha", 64) / (rank + hybrid_rank)
    layer.add(scale, concatenate([concatenate([build_tile(m, n) for n in range(k)], 1) for m in range(k)]))
    if hybrid_rank:
        down, up = layer.take_factors("gralora_A_general", "gralora_B_general")
        layer.add(scale, multiply(up, down))


def deft(layer: PeftLayer) -> None:
    """Project some directions out of the weight, and unless `para` is set put learnt rows in their place."""
    weight, config = layer.matrix, layer.config
    directions = layer.take("deft_P", (weight.shape[0], None))
    if (rank := directions.shape[1]) not in range(1, weight.shape[0] + 1):
        raise MisfitError(f"deft_P is {list(directions.shape)}, which is not a set of directions")
    if config.choice("decomposition_method", ("relu", "qr")) == "qr":
        directions = removed = map_whole(orthonormalise, directions.shape, directions)
    else:
        removed = map_blocks(np.maximum, directions, 0.0)
    layer.add(-1.0, multiply(directions, multiply_streamed(swap_last_axes(removed), weight)))
    if not config.flag("para"):
        scale = alpha / rank if (alpha := config.get("alpha", float, 0)) else 1.0
        layer.add(scale, multiply(directions, layer.take("deft_R", (rank, weight.shape[1]))))


def orthonormalise(columns: Array) -> Array:
    return np.linalg.qr(columns).Q


def peanut(layer: PeftLayer) -> None:
    """Add the output of a small network whose input is the weight."""
    weight, depth = layer.matrix, layer.config.count("depth", 0, least=0)
    down = layer.take("peanut_A", (None, weight.shape[0]))
    up, square = layer.take("peanut_B", down.shape[::-1]), (down.shape[0], down.shape[0])
    inner = [layer.take(f"peanut_{kind}.{i}", square) for kind in ("encoders", "decoders") for i in range(depth)]
    hidden, activation = multiply_streamed(down, weight), layer.config.choice("act_fn", list(ACTIVATIONS))
    hidden = map_whole(_run_network, hidden.shape, activation, hidden, *inner)
    layer.add(layer.config.number("scaling", 1), multiply(up, hidden))


def _run_network(activation: str, hidden: Array, *layers: Array) -> Array:
    activate, depth = ACTIVATIONS[activation], len(layers) // 2
    hidden, skipped = activate(hidden), []
    for encoder in layers[:depth]:
        skipped.append(hidden)
        hidden = activate(encoder @ hidden)
    for decoder in layers[depth:]:
        hidden = activate(decoder @ hidden) + skipped.pop()
    return hidden


def _gelu(values: Array) -> Array:
    from scipy.special import ndtr

    return np.asarray(values * ndtr(values))


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {  # under transformers' names
    "relu": lambda x: np.maximum(x, 0),
    "gelu": _gelu,
    **dict.fromkeys(
        ("gelu_new", "gelu_pytorch_tanh"),
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    ),
    **dict.fromkeys(("silu", "swish"), lambda x: x / (1 + np.exp(-x))),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "tanh": np.tanh,
    "leaky_relu": lambda x: np.maximum(x, 0.01 * x),
    "linear": lambda x: x,
}
