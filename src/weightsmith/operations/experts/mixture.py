"""From opened models to the lazy mixture. The experts give their MLPs, and the base gives the rest."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from weightsmith.alignment.line_up import LineUp
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.buffers import cast_weights, drop_stale_buffers
from weightsmith.operations.experts.architectures import (
    PROJECTIONS,
    QWEN2,
    choose_architecture,
    make_side_files,
    read_dense_settings,
)
from weightsmith.operations.experts.config import RANDOM_GATES, Expert, MoeConfig
from weightsmith.operations.experts.routers import EMBEDDING, Tracer, make_routers
from weightsmith.operations.experts.sources import check_sources
from weightsmith.operations.recipes.schema import ModelReference
from weightsmith.tensors.noise import draw_matrix
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, add_changes, sum_weighted
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, narrow


def build_mixture(
    config: MoeConfig,
    opened: Mapping[ModelReference, Checkpoint],
    seed: int,
    load_tracer: Callable[[Checkpoint], Tracer],
) -> Checkpoint:
    base = drop_stale_buffers(opened[config.base_model])
    target = choose_architecture(config, base)
    layers = [f"model.layers.{number}" for number in range(read_dense_settings(base)["num_hidden_layers"])]
    mlp_names = [f"{layer}.mlp.{projection}.weight" for layer in layers for projection in PROJECTIONS]
    _check_names(base, mlp_names)
    models = list(dict.fromkeys([opened[config.base_model], *opened.values()]))
    line_up = LineUp([base, *models[1:]])
    result = check_sources(base, line_up, set(mlp_names))
    routers = make_routers(config, base, len(layers), seed, load_tracer)

    def read_mlp(expert: Expert, layer: str, key: tuple[int | str, ...], gain: float = 1) -> list[Tensor]:
        source = line_up.models[models.index(opened[expert.source_model])].tensors
        names = [f"{layer}.mlp.{projection}.weight" for projection in PROJECTIONS]
        *inputs, down = (
            _add_noise(cast(source[n], base.tensors[n].dtype), expert.noise_scale, (seed, *key, n)) for n in names
        )
        scale = gain * (1 if expert.residual_scale is None else expert.residual_scale)
        return [*inputs, down if scale == 1 else sum_weighted([(scale, down)], down.dtype)]

    tensors = {name: tensor for name, tensor in base.tensors.items() if name not in mlp_names}
    count, like = len(config.experts), base.tensors[mlp_names[0]]
    for layer, rows in zip(layers, routers.rows, strict=True):
        module, rows = f"{layer}.{target.module}", cast(rows, like.dtype)
        tensors[f"{module}.gate.weight"] = narrow(rows, 0, 0, count)
        for number, expert in enumerate(config.experts):
            names = (f"{module}.experts.{number}.{projection}.weight" for projection in target.projections)
            tensors |= zip(names, read_mlp(expert, layer, (number,)), strict=True)
        for expert in config.shared_experts:
            # With no prompts its gate is a row of zeros. That lets half through, which the gain makes up for.
            gain = 1 if expert.positive_prompts or config.gate_mode in RANDOM_GATES else 2
            names = (f"{module}.shared_expert.{projection}.weight" for projection in target.projections)
            tensors |= zip(names, read_mlp(expert, layer, ("shared",), gain), strict=True)
            tensors[f"{module}.shared_expert_gate.weight"] = narrow(rows, 0, count, count + 1)
    biases = _make_biases(tensors, layers) if target is QWEN2 else {}
    tensors = cast_weights(tensors | biases, np.dtype(config.dtype)) if config.dtype else tensors | biases

    files = make_side_files(target, config, base, tensors[EMBEDDING].shape[0], like.shape[0])
    result = replace(result, tensors=tensors, files=files, pipeline=None)
    shared = " and a shared one" if config.shared_experts else ""
    result = result.with_headline(
        f"a {target.model_type} model with {count} experts{shared}, {config.experts_per_token} for each token, and "
        f"{config.gate_mode} gates; attention, embeddings, config and tokenizer from {base.name}"
    )
    result = result.with_note(f"zeros, since {target.model_type} has biases that {base.name} lacks", biases)
    if "auto_map" in base.files.config:
        result = result.with_warning(f"the code that came with {base.name} does not run the result; transformers' does")
    return _warn_of_routing(result, config, opened, routers.collapsed)


def _check_names(base: Checkpoint, mlp_names: list[str]) -> None:
    matrices = {name for name, tensor in base.tensors.items() if len(tensor.shape) == 2 and tensor.is_float}
    if missing := [name for name in (EMBEDDING, *mlp_names) if name not in matrices]:
        raise WeightsmithError(
            f"The base_model {base.label} lacks {abridge(missing)}. It must be whole, with the names that transformers "
            "gives a causal language model; `weightsmith convert --to hf` writes them."
        )


def _add_noise(tensor: Tensor, spread: float | None, key: tuple[int | str, ...]) -> Tensor:
    return add_changes(tensor, [Change(spread or 0, draw_matrix(tensor.shape[0], tensor.shape[1], key))])


def _make_biases(tensors: Mapping[str, Tensor], layers: list[str]) -> dict[str, Tensor]:
    """Make the biases that Qwen2's attention cannot do without in most loaders."""
    modules = (f"{layer}.self_attn.{projection}" for layer in layers for projection in QWEN2.biases)
    weights = {f"{module}.bias": tensors.get(f"{module}.weight") for module in modules}
    return {name: zeros(t.dtype, t.shape[:1]) for name, t in weights.items() if t and name not in tensors}


def _warn_of_routing(
    result: Checkpoint, config: MoeConfig, opened: Mapping[ModelReference, Checkpoint], collapsed: list[int]
) -> Checkpoint:
    experts = config.experts
    if len({(opened[expert.source_model], expert.residual_scale) for expert in experts}) == 1:
        result = result.with_headline(
            "all the experts start from one model, so the result gains nothing until it is trained"
        )
    if config.gate_mode in RANDOM_GATES:
        prompted = any(e.positive_prompts or e.negative_prompts for e in (*experts, *config.shared_experts))
        result = result.with_warning(f"prompts have no effect on {config.gate_mode} gates") if prompted else result
        return result.with_headline("the routers are random, so train the model before you use it")
    prompts = [(sorted(expert.positive_prompts), sorted(expert.negative_prompts)) for expert in experts]
    twins = (f"experts[{n}] and experts[{first}]" for n, own in enumerate(prompts) if (first := prompts.index(own)) < n)
    result = result.with_warning("no router can tell experts apart that have the same prompts", twins)
    return result.with_warning(
        "some routers rank the same expert first for every token of the prompts; make the prompts differ more, also "
        "in their last word, or add negative_prompts. They are in the layers",
        map(str, collapsed),
    )
