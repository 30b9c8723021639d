"""Tuners that build each layer's factors from tensors that all layers share."""

import itertools
import math

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, as_matrix, multiply
from weightsmith.operations.adapters.peft.config import MERGE_WITH_PEFT
from weightsmith.operations.adapters.peft.tuners.draws import NORMAL_BATCH, TorchGenerator
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.formulas import Derived, GeneratedRows, Place, derive, map_whole
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.products import multiply_elements, multiply_streamed, swap_last_axes
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Tensor, choose_working_dtype
from weightsmith.tensors.views import narrow, permute, reshape, round_to


def vera(layer: PeftLayer) -> None:
    _add_scaled_projections(layer, "vera", 1)


def pvera(layer: PeftLayer) -> None:
    """Add VeRA's update. The second half of the inner rows only give the variance of the noise in training."""
    if layer.config.flag("sample_at_inference"):
        raise WeightsmithError(
            f'{layer.config.label} sets "sample_at_inference", so the output is random and no weights equal it. '
            "Set it to false to merge the mean."
        )
    _add_scaled_projections(layer, "pvera", 2)


def _add_scaled_projections(layer: PeftLayer, prefix: str, rows_per_rank: int) -> None:
    outputs, inputs, *_ = layer.shape
    scales = layer.take(f"{prefix}_lambda_d", (None,))
    rank = scales.size // rows_per_rank
    if layer.shared.tensors or layer.config.get("save_projection", bool, True):
        down, up = layer.take_shared(f"{prefix}_A", (scales.size, None)), layer.take_shared(f"{prefix}_B", (None, rank))
    else:
        if scales.size != rows_per_rank * layer.config.count("r", 256):
            raise WeightsmithError(f'{layer.config.label} gives another "r" than the adapter\'s tensors have.')
        drawn = layer.share(prefix, lambda: _draw_projections(layer, scales.size, rank))
        down, up = (_round_like_weight(layer, projection) for projection in drawn)
    up = narrow(up, 0, 0, outputs)
    up = multiply_elements(up, as_matrix(layer.take(f"{prefix}_lambda_b", up.shape[:1])))
    down = multiply_elements(narrow(down, 1, 0, inputs), as_matrix(scales))
    layer.add(1.0, multiply(up, narrow(down, 0, 0, rank)))


def _draw_projections(layer: PeftLayer, rows: int, rank: int) -> tuple[Tensor, Tensor]:
    """Draw A and B with Kaiming's uniform initialisation, large enough for every layer."""
    generator, shapes = TorchGenerator(layer.config.seed("projection_prng_key", 0)), layer.shared.shapes().values()

    def draw(shape: Shape) -> Tensor:
        bound = float(np.float32(math.sqrt(6 / shape[1])))
        return constant((generator.draw_uniform(shape) * 2 * bound - bound).astype(FLOAT32))

    return draw((rows, max(shape[1] for shape in shapes))), draw((max(shape[0] for shape in shapes), rank))


def _round_like_weight(layer: PeftLayer, drawn: Tensor) -> Tensor:
    """PEFT casts what it draws to the weight's dtype, and training sees the rounded values."""
    return round_to(drawn, layer.weight.start.dtype)


def randlora(layer: PeftLayer) -> None:
    """Add a product of full rank, whose factors are random bases under trained scales."""
    config, (short, long) = layer.config, sorted(layer.matrix.shape)
    if not config.get("save_projection", bool, True):
        raise WeightsmithError(
            f'{config.label} sets "save_projection" to false, and PEFT draws the bases in a dtype that depends on the '
            "machine. Merge the adapter with PEFT, on the kind of machine that trained it."
        )
    rank = config.count("r", 32)
    count = -(-short // rank)
    lambdas, gammas = layer.take("randlora_lambda", (rank, count)), layer.take("randlora_gamma", (count, short))
    down = narrow(as_matrix(layer.take_shared("randlora_A", (rank, 1, None))), 1, 0, short)
    up = narrow(as_matrix(layer.take_shared("randlora_B", (None, None, rank))), 1, 0, count * rank)
    if down.shape[1] < short or up.shape[0] < long or up.shape[1] < count * rank:
        raise MisfitError(f"the shared bases are too small for a weight of {list(layer.shape)}")
    parts = Loaded(down), Loaded(lambdas), Loaded(gammas)
    down = GeneratedRows(choose_working_dtype(gammas.precision), (rank * count, short), _scale_bases, parts)
    update = multiply_streamed(narrow(up, 0, 0, long), down)
    scale = config.number("randlora_alpha", 640) / rank
    layer.add(scale, update if layer.shape[1] == short else swap_last_axes(update))


def _scale_bases(place: Place, down: Array, lambdas: Array, gammas: Array) -> Array:
    rows, bases = np.divmod(place.rows, len(gammas))
    return np.asarray(lambdas[rows, bases, None] * down[rows] * gammas[bases])


def vblora(layer: PeftLayer) -> None:
    """Add a product of factors whose pieces are each a mixture of a few vectors from a bank."""
    bank, (outputs, inputs) = layer.take_shared("vblora_vector_bank", (None, None)), layer.matrix.shape
    rank, length = layer.config.count("r", 4), bank.shape[1]
    if not length or outputs % length or inputs % length:
        raise MisfitError(f"the weight is {list(layer.shape)}, which vectors of length {length} do not cover")
    down = _mix_pieces(layer, "vblora_logits_A", (rank, inputs // length), bank)
    up = permute(_mix_pieces(layer, "vblora_logits_B", (outputs // length, rank), bank), (0, 2, 1))
    layer.add(1.0, multiply(reshape(up, (outputs, rank)), down))


def _mix_pieces(layer: PeftLayer, part: str, pieces: Shape, bank: Tensor) -> Tensor:
    (vectors, length), count = bank.shape, layer.config.count("topk", 2, most=bank.shape[0])
    if part in layer.parts or not layer.config.flag("save_only_topk_weights"):
        return map_whole(_mix_by_logits, (*pieces, length), bank, layer.take(part, (*pieces, vectors)), count)
    chosen = layer.take_indices(f"{part}_topk_indices", vectors, (*pieces, count))
    weights = layer.take(f"{part}_topk_weights", (*pieces, count - 1))
    return map_whole(_mix_by_weights, (*pieces, length), bank, chosen, weights)


def _mix_by_logits(bank: Array, logits: Array, count: int) -> Array:
    chosen = np.argsort(-logits, kind="stable")[..., :count]
    top = np.take_along_axis(logits, chosen, -1)
    weights = np.exp(top - top[..., :1])
    return _mix_by_weights(bank, chosen, (weights / weights.sum(-1, keepdims=True))[..., :-1])


def _mix_by_weights(bank: Array, chosen: Array, weights: Array) -> Array:
    """Mix the chosen vectors. The last has what the others' weights leave of 1."""
    weights = np.concatenate([weights, 1 - weights.sum(-1, keepdims=True)], -1)
    return np.asarray((weights[..., None] * bank[chosen]).sum(-2))


def tinylora(layer: PeftLayer) -> None:
    """Add `B @ R @ A`, where R mixes fixed random matrices by a vector that a run of layers shares."""
    config, (down, up) = layer.config, layer.take_factors("tinylora_A", "tinylora_B")
    layers, rank = len(layer.shared.shapes()), down.shape[0]
    groups = max(1, round(layers * (1 - config.number("weight_tying", 0))))
    if groups != len(layer.shared.tensors):
        raise MisfitError(f"{layers} layers need {groups} of tinylora_v, and there are {len(layer.shared.tensors)}")
    group = min(layer.position // max(1, layers // groups), groups - 1) if groups > 1 else 0
    vector = layer.take_shared(f"tinylora_v.{group}", (None,))
    shape = (vector.size, rank, rank)
    if "tinylora_P" in layer.parts or config.get("save_projection", bool, True):
        matrices = layer.take("tinylora_P", shape)
    elif math.prod(shape) >= NORMAL_BATCH:
        seed = config.seed("projection_seed", 42) + layer.position
        matrices = _round_like_weight(layer, map_whole(_draw_matrices, shape, seed, shape))
    else:
        raise WeightsmithError(f"{config.label} has too few random matrices to draw them again. {MERGE_WITH_PEFT}")
    core = reshape(multiply(reshape(vector, (1, vector.size)), matrices), (rank, rank))
    layer.add(1.0, multiply(multiply(up, core), down))


def _draw_matrices(seed: int, shape: Shape) -> Array:
    return TorchGenerator(seed).draw_normal(math.prod(shape)).reshape(shape) / math.sqrt(shape[-1])


def unilora(layer: PeftLayer) -> None:
    """Add a product of factors whose every entry is a scaled entry of one shared vector."""
    vector, rank = layer.take_shared("unilora_theta_d", (None,)), layer.config.count("r", 4)
    shapes = {"A": (rank, layer.matrix.shape[1]), "B": (layer.shape[0], rank)}
    factors = {}
    for name, shape in shapes.items():
        indices: Statistic[Array]
        if layer.config.flag("save_indices"):
            indices = layer.take_indices(f"unilora_indices_{name}", vector.size, shape)
            scales = layer.take(f"unilora_scales_{name}", shape)
        else:
            drawn, all_scales, starts = layer.share("unilora", lambda: _plan_indices(layer, vector.size, rank))
            start = starts[layer.position] + (math.prod(shapes["A"]) if name == "B" else 0)
            indices = derive(_cut, drawn, start, shape)
            scales = _round_like_weight(layer, map_whole(np.take, shape, all_scales, indices))
        factors[name] = multiply_elements(map_whole(np.take, shape, vector, indices), scales)
    layer.add(1.0, multiply(factors["B"], factors["A"]))


def _plan_indices(layer: PeftLayer, length: int, rank: int) -> tuple[Derived, Derived, list[int]]:
    """Return the indices of all layers' factors in a row, the scale of each index, and where each layer starts."""
    if rank > max(layer.shape):
        raise MisfitError(f"the config gives a rank of {rank:,}, and the weight is {list(layer.shape)}")
    shapes = layer.shared.shapes()
    starts = list(itertools.accumulate((rank * sum(shapes[name]) for name in layer.shared.order()), initial=0))
    drawn = derive(_draw_indices, layer.config.seed("proj_seed", 42), starts[-1], length)
    return drawn, derive(_scale_by_uses, drawn, length), starts


def _draw_indices(seed: int, count: int, length: int) -> Array:
    """Use every index equally often, but for a few that are drawn to make up the count, and shuffle them."""
    generator, every = np.random.default_rng(seed), np.arange(length, dtype=np.min_scalar_type(length))
    further = every[generator.choice(length, count % length, replace=False)] if count % length else every[:0]
    indices = np.concatenate([every.repeat(count // length), further])
    generator.shuffle(indices)
    return indices


def _scale_by_uses(indices: Array, length: int) -> Array:
    uses = np.zeros(length)
    np.add.at(uses, indices, 1.0)
    return np.asarray(uses**-0.5)


def _cut(values: Array, start: int, shape: Shape) -> Array:
    return values[start : start + math.prod(shape)].reshape(shape)
