"""Adapters as mlx-lm saves them: LoRA, DoRA, and whole layers. All but the experts are restated in PEFT's terms."""

import re
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.quantised.mlx import has_own_layouts, undo_layouts
from weightsmith.naming.experts import find_orientations, fuse_experts
from weightsmith.naming.peft import ADAPTER_CONFIG, ROOT
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters import peft
from weightsmith.operations.adapters.dialects import AdapterOptions
from weightsmith.operations.adapters.edits import Patch
from weightsmith.operations.adapters.partial_updates import PartialUpdates
from weightsmith.operations.adapters.peft import as_trained
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.tensors.products import swap_last_axes
from weightsmith.tensors.tensor import Tensor

__all__ = ["as_trained", "find_base_name", "list_unknown_options", "lower"]

_KNOWN_PARAMETERS = ("rank", "scale", "dropout", "keys")  # the rest of the config only steers training
_EMBEDDING = re.compile(r"embed_tokens\w*|embed_in|embed_positions|w[tp]e|\w*embeddings?")
_PROJECTIONS = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "fc1": "up", "fc2": "down"}


def _read_config(adapter: Checkpoint) -> PeftConfig:
    if ADAPTER_CONFIG not in adapter.files:
        raise WeightsmithError(
            f"{adapter.label} has no {ADAPTER_CONFIG}, which gives the scale of the update. Put the one that mlx-lm "
            "wrote beside the weights."
        )
    return PeftConfig(adapter)


def find_base_name(adapter: Checkpoint) -> str | None:
    return str(_read_config(adapter).get("model", str, "")) or None


def list_unknown_options(adapter: Checkpoint) -> list[str]:
    parameters = _read_config(adapter).get("lora_parameters", dict, {})
    return [key for key, value in parameters.items() if key not in _KNOWN_PARAMETERS and value]


def lower(adapter: Checkpoint, base: Checkpoint, options: AdapterOptions) -> Patch:
    config, updates = _read_config(adapter), PartialUpdates(adapter, base)
    settings: dict[str, object] = {"peft_type": "LORA", "base_model_name_or_path": find_base_name(adapter)}
    kind = config.choice("fine_tune_type", ("lora", "dora", "full"))
    if kind == "full":
        tensors = _restate_layers(adapter, updates)
    else:
        rank, scale = (_read_parameter(config, key) for key in ("rank", "scale"))
        tensors = _restate_factors(adapter, scale, updates)
        settings |= {"r": rank, "lora_alpha": scale * rank, "use_dora": kind == "dora" or config.flag("use_dora")}
    files = adapter.files.with_json(ADAPTER_CONFIG, settings)
    restated = replace(adapter, tensors={ROOT + name: tensor for name, tensor in tensors.items()}, files=files)
    return updates.add_to(peft.lower(restated, base, options))


def _read_parameter(config: PeftConfig, key: str) -> float:
    if (value := config.get("lora_parameters", dict, {}).get(key)) is None:
        raise WeightsmithError(f'{config.label} has no "{key}" in "lora_parameters". Add the one used in training.')
    return float(config.check_type(key, value, float))


def _restate_factors(adapter: Checkpoint, scale: float, updates: PartialUpdates) -> dict[str, Tensor]:
    """Return the factors of plain layers under PEFT's keys, and hand those of experts to `updates`."""
    left, tensors = dict(adapter.tensors), dict[str, Tensor]()
    for module in [name.removesuffix(".lora_a") for name in left if name.endswith(".lora_a")]:
        if f"{module}.lora_b" not in left:
            continue
        first, second, leaf = left.pop(f"{module}.lora_a"), left.pop(f"{module}.lora_b"), module.rpartition(".")[2]
        if leaf in _PROJECTIONS and len(first.shape) == 3:
            updates.add_to_experts(module, _PROJECTIONS[leaf], scale, second, first)
            continue
        if {len(first.shape), len(second.shape)} != {2}:
            raise WeightsmithError(
                f"{adapter.label} has factors of {list(first.shape)} and {list(second.shape)} for {module}, a kind of "
                "layer that weightsmith does not know. Merge the adapter with mlx_lm.fuse."
            )
        if _EMBEDDING.fullmatch(leaf):  # with a row for each token, it is updated as a linear layer is
            parts, modules = {"lora_A": second, "lora_B": first}, _list_tied(module, updates.structure)
        else:
            parts = {"lora_A": swap_last_axes(first), "lora_B": swap_last_axes(second)}
            modules = [updates.name_in_base(module)]
        if magnitudes := left.pop(f"{module}.m", None):
            parts["lora_magnitude_vector"] = magnitudes
        tensors |= {f"{name}.{part}": tensor for name in modules for part, tensor in parts.items()}
    if left:
        raise WeightsmithError(
            f"{adapter.label} has {abridge(left)}, which belong to no pair of factors. If it holds whole layers, set "
            f'"fine_tune_type" to "full" in its {ADAPTER_CONFIG}.'
        )
    return tensors


def _list_tied(module: str, base: Structure) -> list[str]:
    """List an embedding and any head that is tied to it, which mlx-lm computes with the updated embedding."""
    embedding = base.roles.embedding
    if not embedding or embedding.split(".")[-2] != module.rpartition(".")[2]:
        return [module]
    return [name.removesuffix(".weight") for name in (embedding, *base.ties.find_partners(embedding))]


def _restate_layers(adapter: Checkpoint, updates: PartialUpdates) -> dict[str, Tensor]:
    """Return whole tensors under the base's names, and in its layouts."""
    base, transposed = updates.base, updates.structure.architecture.transposed_layers
    tensors = {updates.name_in_base(name): tensor for name, tensor in adapter.tensors.items()}
    if has_own_layouts(base.tensors) or any(".embed_q." in name for name in base.tensors):
        return tensors
    if split := [name for name in tensors if ".embed_q." in name]:
        raise WeightsmithError(
            f"{adapter.label} has {abridge(split, 1)}, which mlx-lm split off kv_b_proj. Merge it with mlx_lm.fuse."
        )
    tensors = dict(undo_layouts(replace(adapter, tensors=tensors, files=base.files)).tensors)
    if find_orientations(base.tensors):
        tensors = fuse_experts(tensors)
    conv1d = (name for name in tensors if name.endswith(".weight") and name.split(".")[-2] in transposed)
    return tensors | {name: swap_last_axes(tensors[name]) for name in conv1d if len(tensors[name].shape) == 2}
