"""The states inside a dense model as it reads prompts, from which the routers of a mixture of experts start."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.plan import count_elements
from weightsmith.errors import WeightsmithError, format_size
from weightsmith.kernels.dtypes import Array
from weightsmith.operations.experts.routers import PROBES, Tracer
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.verify.loading import explain_errors, run_quietly
from weightsmith.reports.verify.memory import available, estimate_memory


def load_tracer(model: Checkpoint) -> Tracer:
    """Load the model in the dtype that it is stored in."""
    dtype = count_elements(model).most_common(1)[0][0]
    if (needed := estimate_memory([model], dtype.itemsize)) > (free := available()):
        raise WeightsmithError(
            f"Hidden-state gates run {model.label}, which needs about {format_size(needed)} of memory, and "
            f"{format_size(free)} is available. Set gate_mode: cheap_embed, which loads no model."
        )
    loaded = LoadedModel(dtype.name)
    with run_quietly():
        loaded.load(model)
        # Padding attends to nothing, which eager attention turns into attending to everything.
        loaded.module.set_attn_implementation("sdpa")
    return partial(_trace, loaded.module.model, model.label)


def _trace(module: Any, label: str, batch: Sequence[Sequence[int]], pad: int, averages: bool) -> tuple[Array, Array]:
    """Give the state that enters each layer, and the inputs of each layer's MLP for some of the tokens.

    The first is the mean over the prompts, of their last position or of all. As in mergekit, that includes padding.
    """
    longest = max(map(len, batch))
    ids = torch.tensor([[pad] * (longest - len(prompt)) + list(prompt) for prompt in batch])
    mask = torch.tensor([[position >= longest - len(prompt) for position in range(longest)] for prompt in batch])
    entering: list[Array] = []
    router_inputs: list[Array] = []

    def note_state(_: Any, arguments: tuple[Any, ...]) -> None:
        states = arguments[0].double()
        entering.append((states.mean(1) if averages else states[:, -1]).mean(0).numpy())

    def note_router_input(_: Any, arguments: tuple[Any, ...]) -> None:
        states = arguments[0][mask]
        router_inputs.append(states[:: -(-len(states) // PROBES)].float().numpy().copy())

    with ExitStack() as hooks, run_quietly(), explain_errors(f"transformers cannot run {label}"):
        for layer in module.layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_state))
            hooks.enter_context(layer.mlp.register_forward_pre_hook(note_router_input))
        module(input_ids=ids, attention_mask=mask.long(), use_cache=False)
    return np.stack(entering), np.stack(router_inputs)
