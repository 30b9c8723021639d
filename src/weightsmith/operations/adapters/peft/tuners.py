"""PEFT's tuners. Each takes its parts from a layer and edits the weight and the bias."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, as_matrix, multiply
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.products import kronecker, multiply_elements, multiply_factors, swap_last_axes
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow, permute, reshape


def lora(layer: PeftLayer) -> None:
    (outputs, inputs, *kernel), kind = layer.shape, "lora_embedding" if "lora_embedding_A" in layer.parts else "lora"
    ones = [1] * len(kernel)
    down = layer.take(f"{kind}_A", (None, inputs, *kernel))
    up = layer.take(f"{kind}_B", (outputs, down.shape[0], *ones))
    scale = compute_lora_scale(layer.config, layer.name, down.shape[0])
    update = multiply(up, down)
    measured = layer.with_update(scale, update).result
    layer.add(scale / layer.embed_scale, update)
    if layer.config.flag("use_dora"):
        magnitudes = layer.take("lora_magnitude_vector", (outputs,), (1, outputs, *ones))
        layer.weight = layer.weight.with_norms(layer.spread(0, magnitudes), measured)
    elif layer.config.flag("lora_bias"):
        if not layer.bias:
            raise MisfitError("lora_bias needs a bias in the base, and it has none; keep this adapter unmerged")
        layer.bias = layer.bias.add(scale, layer.take("lora_B.bias", layer.bias.start.shape))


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
    layer.add((alpha if alpha > 0 else rank) / (rank + 1e-5), multiply(up, multiply_elements(down, values)))


def vera(layer: PeftLayer) -> None:
    outputs, inputs, *_ = layer.shape
    if not layer.shared.keys() >= {"vera_A", "vera_B"}:
        raise MisfitError('the projections vera_A and vera_B are missing, though "save_projection" is true')
    layer.parts |= {"vera_A": layer.shared["vera_A"], "vera_B": layer.shared["vera_B"]}
    down = layer.take("vera_A", (None, None))
    rank = down.shape[0]
    up = narrow(layer.take("vera_B", (None, rank)), 0, 0, outputs)
    up = multiply_elements(up, as_matrix(layer.take("vera_lambda_b", up.shape[:1])))
    scales = as_matrix(layer.take("vera_lambda_d", (rank,)))
    layer.add(1.0, multiply(up, multiply_elements(narrow(down, 1, 0, inputs), scales)))


def generate_vera_projections(config: PeftConfig, outputs: int, inputs: int) -> dict[str, Tensor]:
    """Draw as torch's CPU generator does: a Mersenne Twister, of whose words a float32 takes the low 24 bits."""
    rank, key = int(config.number("r", 256)), int(config.number("projection_prng_key", 0))
    generator = np.random.RandomState(key % 2**32)

    def uniform(rows: int, columns: int) -> Tensor:
        bound = float(np.float32(math.sqrt(6 / columns)))
        shares = (generator.randint(0, 2**32, (rows, columns), np.uint32) & 0xFFFFFF) / 2**24
        return constant((shares * 2 * bound - bound).astype(np.float32))

    return {"vera_A": uniform(rank, inputs), "vera_B": uniform(outputs, rank)}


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


class Tuner(NamedTuple):
    edit: Callable[[PeftLayer], None]
    parts: str  # as its keys name them
    options: str  # that it honours, or that cannot change the result
    alpha: str | None = None  # the option that its update is proportional to


TUNERS = {
    "LORA": Tuner(
        lora,
        "lora_A lora_B lora_embedding_A lora_embedding_B lora_magnitude_vector",
        "r lora_alpha use_rslora use_dora rank_pattern alpha_pattern lora_bias init_lora_weights target_parameters "
        "trainable_token_indices ensure_weight_tying lora_B_layout unsloth_fused_expert_lora",
        alpha="lora_alpha",
    ),
    "ADALORA": Tuner(
        adalora,
        "lora_A lora_B lora_E",
        "r lora_alpha init_r target_r rank_pattern init_lora_weights tinit tfinal deltaT beta1 beta2 orth_reg_weight "
        "total_step",
    ),
    "VERA": Tuner(vera, "vera_lambda_b vera_lambda_d", "r projection_prng_key save_projection d_initial"),
    "IA3": Tuner(ia3, "ia3_l", "feedforward_modules init_ia3_weights"),
    "LOHA": Tuner(
        loha,
        "hada_w1_a hada_w1_b hada_w2_a hada_w2_b hada_t1 hada_t2",
        "r alpha rank_pattern alpha_pattern use_effective_conv2d",
        alpha="alpha",
    ),
    "LOKR": Tuner(
        lokr,
        "lokr_w1 lokr_w1_a lokr_w1_b lokr_w2 lokr_w2_a lokr_w2_b lokr_t2",
        "r alpha rank_pattern alpha_pattern use_effective_conv2d decompose_both decompose_factor",
        alpha="alpha",
    ),
}
_WITH_PEFT = "Load it with PEFT, and use merge_and_unload() if that type has it."
_NOT_WEIGHTS = (
    "PROMPT_TUNING MULTITASK_PROMPT_TUNING P_TUNING PREFIX_TUNING ADAPTION_PROMPT CPT CARTRIDGE LILY POLY XLORA SHADOW"
)


def choose_tuner(config: PeftConfig) -> Tuner:
    name = config.get("peft_type", str, "")
    if name not in TUNERS:
        advice = "No weights equal it, so keep it unmerged." if name in _NOT_WEIGHTS.split() else _WITH_PEFT
        raise WeightsmithError(
            f'{config.label} has "peft_type": "{name}", and weightsmith merges {", ".join(TUNERS)}. {advice}'
        )
    config.check(TUNERS[name].options.split())
    return TUNERS[name]


def list_unknown_options(adapter: Checkpoint) -> list[str]:
    config = PeftConfig(adapter)
    return config.list_unknown(choose_tuner(config).options.split())
