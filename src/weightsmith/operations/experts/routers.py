"""The routers' first weights: random, or pointing towards each expert's prompts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.kernels.dtypes import FLOAT32, FLOAT64, Array, DType
from weightsmith.operations.experts.config import HIDDEN_GATES, RANDOM_GATES, Expert, MoeConfig
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.noise import draw_matrix
from weightsmith.tensors.stored import Stored, constant
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import take
from weightsmith.tokenizer.encoding import load_encoder
from weightsmith.tokenizer.roles import read_roles
from weightsmith.tokenizer.vocabulary import read_vocabulary

EMBEDDING = "model.embed_tokens.weight"
PROBES = 64  # tokens of each expert's prompts that the routers are tried on

Batch = Sequence[Sequence[int]]
# Runs a batch, padded with an id, and gives what `Reading` holds. The flag asks for the mean over the positions.
Tracer = Callable[[Batch, int, bool], tuple[Array, Array]]


class Reading(NamedTuple):
    """What the base makes of some prompts."""

    direction: Array  # [layers, hidden]
    router_inputs: Array  # [layers, tokens, hidden]


class Routers(NamedTuple):
    rows: Sequence[Tensor]  # for each layer, one row for each expert and then for each shared expert
    collapsed: list[int]  # the layers that favour one expert whatever the token


@dataclass(frozen=True)
class UnitRows(Stored):
    """Rows of length 1, which NumPy can round safely. The rest is copied, so the job is spared loading the kernels."""

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        return super().fetch(box, None, evaluator).astype(self.dtype if dtype is None else dtype)


def make_routers(
    config: MoeConfig, base: Checkpoint, layers: int, seed: int, load_tracer: Callable[[Checkpoint], Tracer]
) -> Routers:
    experts, hidden = [*config.experts, *config.shared_experts], base.tensors[EMBEDDING].shape[1]
    if config.gate_mode in RANDOM_GATES:
        bound = hidden**-0.5 if config.gate_mode == "uniform_random" else None
        return Routers([draw_matrix(len(experts), hidden, (seed, "router", n), bound) for n in range(layers)], [])
    batches, pad = _tokenize(base, experts)
    if config.gate_mode in HIDDEN_GATES:
        trace = load_tracer(base)
        readings = {key: Reading(*trace(ids, pad, config.gate_mode == "hidden_avg")) for key, ids in batches.items()}
    else:
        readings = {prompts: _read_embeddings(base, ids, layers) for prompts, ids in batches.items()}
    if not all(np.isfinite(reading.direction).all() for reading in readings.values()):
        raise WeightsmithError(f"{base.label} gives NaN or Inf for the prompts. Check it with `weightsmith verify`.")
    directions = {(): np.zeros((layers, hidden))} | {key: reading.direction for key, reading in readings.items()}
    rows = np.stack([_normalise(directions[e.positive_prompts] - directions[e.negative_prompts]) for e in experts], 1)
    probes = np.concatenate([_thin_out(readings[e.positive_prompts].router_inputs) for e in config.experts], 1)
    favourites = (probes @ rows[:, : len(config.experts)].swapaxes(1, 2)).argmax(2)
    is_collapsed = (favourites == favourites[:, :1]).all(1) & (len(config.experts) > 1)
    stored = [UnitRows(FLOAT32, layer.shape, constant(layer).source, 0) for layer in rows.astype(FLOAT32)]
    return Routers(stored, np.flatnonzero(is_collapsed).tolist())


def _tokenize(base: Checkpoint, experts: Sequence[Expert]) -> tuple[dict[tuple[str, ...], Batch], int]:
    """Give the ids of each list of prompts, which start with BOS if there is one, and the id to pad them with."""
    encode, vocabulary = load_encoder(base.files), read_vocabulary(base.files)
    if not (encode and vocabulary):
        raise WeightsmithError(
            f"{base.label} has no tokenizer.json or tokenizer.model to read the prompts with. Save its tokenizer "
            "beside it with transformers, or set gate_mode: random."
        )
    roles, rows = read_roles(base.files, vocabulary), base.tensors[EMBEDDING].shape[0]
    lists = (prompts for expert in experts for prompts in (expert.positive_prompts, expert.negative_prompts) if prompts)
    batches = {prompts: [encode(roles.get("bos_token", ""), text) for text in prompts] for prompts in lists}
    encoded = (pair for prompts, batch in batches.items() for pair in zip(prompts, batch, strict=True))
    if unusable := [repr(text[:80]) for text, ids in encoded if not ids or max(ids) >= rows]:
        raise WeightsmithError(
            f"These prompts give no tokens, or tokens that {base.label} has no rows for: {abridge(unusable)}. "
            "Reword them."
        )
    pads = (vocabulary.ids[roles[role]] for role in ("bos_token", "eos_token") if role in roles)
    return dict(batches), next((id for id in pads if id < rows), 0)


def _read_embeddings(base: Checkpoint, batch: Batch, layers: int) -> Reading:
    """Take the tokens' embeddings for the states in every layer."""
    rows = take(base.tensors[EMBEDDING], np.concatenate(batch))
    vectors = rows.read(dtype=rows.precision).astype(FLOAT64)  # widened by NumPy, which needs no kernels
    direction, states = _normalise(vectors.sum(0)), _thin_out(vectors[None].astype(FLOAT32))
    return Reading(np.tile(direction, (layers, 1)), np.broadcast_to(states, (layers, *states.shape[1:])))


def _thin_out(states: Array) -> Array:
    return states[:, :: -(-states.shape[1] // PROBES)]


def _normalise(vectors: Array) -> Array:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.where(norms, norms, 1))
