"""The sparse architectures, which dense models each can hold, and the config that makes it compute as they do."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.naming.expected import MOST_LAYERS
from weightsmith.operations.experts.config import MoeConfig
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tokenizer.roles import with_tokenizer_class_named

PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
DEFAULT_THETA = 1e4

# What the dense classes take for a key that a config leaves out. The sparse classes would take other values.
_SHARED_DEFAULTS = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32, "rms_norm_eps": 1e-6}
_LLAMA_IDS = {"bos_token_id": 1, "eos_token_id": 2}
_QWEN = {"num_key_value_heads": 32, "max_position_embeddings": 32768}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"num_key_value_heads": None, "max_position_embeddings": 2048, **_LLAMA_IDS},
    "mistral": {"num_key_value_heads": 8, "max_position_embeddings": 131072, **_LLAMA_IDS},
    "qwen2": _QWEN,
    "qwen3": {"head_dim": 128, **_QWEN},
}
_WINDOW_KEYS = ("sliding_window", "use_sliding_window", "max_window_layers", "layer_types")


@dataclass(frozen=True)
class SparseArchitecture:
    """The tensors are named as `save_pretrained` names them, which every loader reads."""

    model_type: str
    model_class: str
    dense_types: tuple[str, ...]
    count_key: str = "num_experts"
    module: str = "mlp"
    projections: tuple[str, ...] = PROJECTIONS
    biases: tuple[str, ...] = ()  # the attention's projections that may have one
    shared_experts: int = 0


MIXTRAL = SparseArchitecture(
    "mixtral", "MixtralForCausalLM", ("llama", "mistral"), "num_local_experts", "block_sparse_moe", ("w1", "w3", "w2")
)
QWEN2 = SparseArchitecture(
    "qwen2_moe",
    "Qwen2MoeForCausalLM",
    ("qwen2", "llama", "mistral"),
    biases=("q_proj", "k_proj", "v_proj"),
    shared_experts=1,
)
QWEN3 = SparseArchitecture("qwen3_moe", "Qwen3MoeForCausalLM", ("qwen3",), biases=(*QWEN2.biases, "o_proj"))
# A config gives the start of one of these names, which include mergekit's, in any case and with any punctuation.
_NAMES = {"mixtral": MIXTRAL, "qwenmoe": QWEN2, "qwen2moe": QWEN2, "qwen3moe": QWEN3}


def read_dense_settings(base: Checkpoint) -> dict[str, Any]:
    """Return the base's config, with the defaults of its class spelled out."""
    config = base.files.config
    kind, model_class = str(config.get("model_type")), str(config.get("architectures") or "ForCausalLM")
    if kind not in _DEFAULTS or "ForCausalLM" not in model_class:
        found = f"is a {model_class.strip('[]')} of the type {kind}" if config else f"has no {CONFIG}"
        raise WeightsmithError(
            f"The base_model {base.label} {found}. Give a causal language model of one of the types "
            f"{abridge(_DEFAULTS)}, for which transformers has a mixture of experts that computes alike."
        )
    # Mistral's configs often give null for head_dim, which Qwen's sparse classes would take for the number itself.
    settings = {key: value for key, value in config.items() if (key, value) != ("head_dim", None)}
    for key, value in (_SHARED_DEFAULTS | {"tie_word_embeddings": False} | _DEFAULTS[kind]).items():
        settings.setdefault(key, value)
    if type(layers := settings["num_hidden_layers"]) is not int or not 0 < layers <= MOST_LAYERS:
        raise WeightsmithError(f"{base.files[CONFIG].label} gives {layers!r} as num_hidden_layers. Correct it.")
    return settings | {"num_key_value_heads": settings["num_key_value_heads"] or settings["num_attention_heads"]}


def choose_architecture(config: MoeConfig, base: Checkpoint) -> SparseArchitecture:
    """Choose the first that the config allows and that fits, or say of each why it does not."""
    settings, prefix = read_dense_settings(base), re.sub(r"[\W_]", "", (config.architecture or "").lower())
    if prefix and "deepseek".startswith(prefix[:8]):
        raise WeightsmithError(
            "transformers loads the architecture DeepSeek MoE only with code from the model. Leave architecture out: "
            "mixtral computes the same, and so does qwen2_moe with a shared expert that has no prompts."
        )
    if not (named := [found for name, found in _NAMES.items() if name.startswith(prefix)]):
        raise WeightsmithError(f"Unknown architecture {config.architecture!r}. Use mixtral, qwen2_moe or qwen3_moe.")
    if not (suited := [found for found in dict.fromkeys(named) if settings["model_type"] in found.dense_types]):
        raise WeightsmithError(
            f"{named[0].model_type} cannot hold {base.label}, which is a {settings['model_type']} model. "
            "Leave architecture out, and the one that fits is chosen."
        )
    obstacles = {found: list(_list_obstacles(found, config, base, settings)) for found in suited}
    if all(obstacles.values()):
        refuse(f"{found.model_type} {problem}" for found, problems in obstacles.items() for problem in problems)
    return next(found for found in suited if not obstacles[found])


def _list_obstacles(
    target: SparseArchitecture, config: MoeConfig, base: Checkpoint, settings: dict[str, Any]
) -> Iterator[str]:
    if (count := len(config.shared_experts)) > target.shared_experts:
        most = "one shared expert" if target.shared_experts else "no shared expert"
        yield f"has {most}, and the config has {count}. List fewer under shared_experts."
    elif count < target.shared_experts:
        yield "needs a shared expert. List one under shared_experts; with residual_scale: 0 it changes nothing."
    if lost := [n for n in base.tensors if n.endswith(".bias") and n.split(".")[-2] not in target.biases]:
        yield f"has no place for these biases of {base.label}: {abridge(lost)}. Choose a base without them."
    if target is not QWEN2 and len(set(_list_windows(settings))) > 1:
        yield f"has one sliding_window for all layers, and those of {base.label} differ. Choose another base."


def _list_windows(settings: dict[str, Any]) -> list[int | None]:
    """List how far back each layer attends, with None for no limit."""
    layers, kind = range(settings["num_hidden_layers"]), settings["model_type"]
    if kind == "llama" or (kind != "mistral" and not settings.get("use_sliding_window")):
        return [None for _ in layers]
    if isinstance(types := settings.get("layer_types"), list):
        sliding = [layer_type == "sliding_attention" for layer_type in types]
    else:
        sliding = [kind == "mistral" or layer >= settings.get("max_window_layers", 28) for layer in layers]
    return [settings.get("sliding_window", 4096) if slides else None for slides in sliding]


def make_side_files(
    target: SparseArchitecture, config: MoeConfig, base: Checkpoint, rows: int, inner: int
) -> SideFiles:
    """Give the base's files the sparse config. `rows` is the embedding's length, and `inner` an expert's width."""
    dense = read_dense_settings(base)
    windows, left_out = _list_windows(dense), (*_WINDOW_KEYS, "auto_map", "mlp_bias", "pretraining_tp")
    settings = {key: value for key, value in dense.items() if key not in left_out} | {
        "architectures": [target.model_class],
        "model_type": target.model_type,
        "vocab_size": dense.get("vocab_size", rows),
        "intermediate_size": inner,
        target.count_key: len(config.experts),
        "num_experts_per_tok": config.experts_per_token,
        "sliding_window": (window := next(filter(None, windows), None)),
    }
    if target is not MIXTRAL:
        # Without norm_topk_prob the chosen experts' weights would add up to less than one.
        settings |= {"moe_intermediate_size": inner, "decoder_sparse_step": 1, "norm_topk_prob": True}
        settings["use_sliding_window"] = bool(window)
    if target is QWEN2:
        settings["shared_expert_intermediate_size"] = inner
        if window:
            settings["layer_types"] = ["sliding_attention" if size else "full_attention" for size in windows]
    if "rope_theta" not in (dense.get("rope_parameters") or ()):
        settings["rope_theta"] = dense.get("rope_theta") or DEFAULT_THETA
    return with_tokenizer_class_named(base.files).with_json(CONFIG, settings)
