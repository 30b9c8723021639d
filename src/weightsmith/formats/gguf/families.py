"""The architectures that llama.cpp and transformers share, as data that serves both directions."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightsmith.errors import WeightsmithError

EMBEDDING, HEAD, ROUTER = "token_embd", "output", "ffn_gate_inp"
EXPERTS = ("ffn_gate_exps", "ffn_up_exps", "ffn_down_exps")

# Modules by their GGUF names. Those of a layer follow `blk.N.` there, and `model.layers.N.` in transformers.
_OUTSIDE = {EMBEDDING: "model.embed_tokens", "output_norm": "model.norm", HEAD: "lm_head"}
_ATTENTION = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"} | {"attn_output": "self_attn.o_proj"}
_MLP = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
_NORMS = {"attn_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
_QK_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_POST_NORMS = {"post_attention_norm": "post_attention_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_MOE = {ROUTER: "mlp.gate"} | {f"{name}_exps": module.replace(".", ".experts.{}.") for name, module in _MLP.items()}
_QKV = ("attn_q", "attn_k", "attn_v")

# Settings by their GGUF keys, which follow the architecture's name.
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
}
_MOE_KEYS = {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"}
_QWEN_MOE_KEYS = _KEYS | _MOE_KEYS | {"expert_feed_forward_length": "moe_intermediate_size"}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_FINAL_CAP = {"final_logit_softcapping": "final_logit_softcapping"}
REAL_KEYS = ("epsilon", "scale", "softcapping")  # the endings of the keys that are not counts

_SILU, _GELU = {"hidden_act": ("silu", "swish")}, ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu")
_NO_BIAS = {"attention_bias": (False, None)}
_ALL_SPARSE: dict[str, tuple[Any, ...]] = {"decoder_sparse_step": (1,), "mlp_only_layers": ([], None)}


@dataclass(frozen=True)
class Family:
    model_type: str
    model_class: str
    architecture: str
    layer: Mapping[str, str]
    defaults: Mapping[str, Any]  # transformers', for the configs that leave them out
    keys: Mapping[str, str] = field(default_factory=_KEYS.copy)
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=_SILU.copy)  # the values that llama.cpp computes with
    biases: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # by the setting that adds them, or "" if none
    outside: Mapping[str, str] = field(default_factory=_OUTSIDE.copy)
    stack: str = "model.layers"
    rope_types: tuple[str, ...] = ("linear", "yarn")  # that llama.cpp follows
    interleaves_rope: bool = False  # rotates neighbouring rows of q and k, where transformers pairs the two halves
    norms_add_one: bool = False
    needs_head: bool = False  # even if it is tied
    needs_full_width: bool = False  # the heads must add up to the hidden size
    window_period: int = 0  # by default each so many layers have one with full attention; 0 if it ignores windows
    deep_at: int = 0  # with this many layers, llama.cpp scales attention by hidden size / heads, not by the head size


def _list_defaults(
    layers: int, hidden: int, inner: int, heads: int, kv_heads: int | None, length: int, **more: Any
) -> Any:
    sizes = dict(zip(_KEYS.values(), (layers, length, hidden, inner, heads, kv_heads), strict=False))
    return sizes | {"rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False} | more


_LLAMA = Family(
    "llama",
    "LlamaForCausalLM",
    "llama",
    _ATTENTION | _MLP | _NORMS,
    _list_defaults(32, 4096, 11008, 32, None, 2048),
    biases={"attention_bias": tuple(_ATTENTION), "mlp_bias": tuple(_MLP)},
    rope_types=("linear", "yarn", "llama3", "longrope"),
    interleaves_rope=True,
)
_MISTRAL = replace(
    _LLAMA,
    model_type="mistral",
    model_class="MistralForCausalLM",
    defaults=_list_defaults(32, 4096, 14336, 32, 8, 131072, sliding_window=4096),
    keys=_KEYS | _WINDOW,
    biases={},
)
_GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    "gemma2",
    _ATTENTION | _MLP | _NORMS | _POST_NORMS | {"ffn_norm": "pre_feedforward_layernorm"},
    _list_defaults(26, 2304, 9216, 8, 4, 8192, head_dim=256, query_pre_attn_scalar=256, sliding_window=4096)
    | {"tie_word_embeddings": True, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    _KEYS | _WINDOW | _FINAL_CAP | {"attn_logit_softcapping": "attn_logit_softcapping"},
    _NO_BIAS | {"hidden_activation": _GELU, "use_bidirectional_attention": (False, None)},
    outside={name: module for name, module in _OUTSIDE.items() if name != HEAD},
    rope_types=(),
    norms_add_one=True,
    window_period=2,
    deep_at=46,
)
FAMILIES = (
    _LLAMA,
    _MISTRAL,
    replace(
        _MISTRAL,
        model_type="mixtral",
        model_class="MixtralForCausalLM",
        layer=_ATTENTION
        | _NORMS
        | {ROUTER: "block_sparse_moe.gate"}
        | {name: f"block_sparse_moe.experts.{{}}.w{n}" for name, n in zip(EXPERTS, "132", strict=True)},
        defaults=_list_defaults(32, 4096, 14336, 32, 8, 131072, rms_norm_eps=1e-5, rope_theta=1e6)
        | {"num_local_experts": 8, "num_experts_per_tok": 2},
        keys=_KEYS | _WINDOW | _MOE_KEYS | {"expert_count": "num_local_experts"},
    ),
    replace(
        _LLAMA,
        model_type="granite",
        model_class="GraniteForCausalLM",
        architecture="granite",
        defaults={**_LLAMA.defaults, "logits_scaling": 1.0}
        | {f"{part}_multiplier": 1.0 for part in ("attention", "embedding", "residual")},
        keys=_KEYS
        | {"attention.scale": "attention_multiplier", "logit_scale": "logits_scaling"}
        | {f"{part}_scale": f"{part}_multiplier" for part in ("embedding", "residual")},
    ),
    Family(
        "qwen2",
        "Qwen2ForCausalLM",
        "qwen2",
        _ATTENTION | _MLP | _NORMS,
        _list_defaults(32, 4096, 22016, 32, 32, 32768, use_sliding_window=False, sliding_window=4096),
        biases={"": _QKV},
        needs_full_width=True,
    ),
    Family(
        "qwen2_moe",
        "Qwen2MoeForCausalLM",
        "qwen2moe",
        _ATTENTION
        | _NORMS
        | _MOE
        | {f"{name}_shexp": module.replace(".", ".shared_expert.") for name, module in _MLP.items()}
        | {f"{ROUTER}_shexp": "mlp.shared_expert_gate"},
        _list_defaults(24, 2048, 5632, 16, 16, 32768, use_sliding_window=False, sliding_window=4096, qkv_bias=True)
        | {"num_experts": 60, "num_experts_per_tok": 4, "moe_intermediate_size": 1408}
        | {"shared_expert_intermediate_size": 5632},
        _QWEN_MOE_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"},
        _SILU | _ALL_SPARSE | {"norm_topk_prob": (False,)},
        {"qkv_bias": _QKV},
        needs_head=True,
        needs_full_width=True,
    ),
    Family(
        "qwen3",
        "Qwen3ForCausalLM",
        "qwen3",
        _ATTENTION | _MLP | _NORMS | _QK_NORMS,
        _list_defaults(32, 4096, 22016, 32, 32, 32768, use_sliding_window=False, sliding_window=4096, head_dim=128),
        fixed=_SILU | _NO_BIAS,
    ),
    Family(
        "qwen3_moe",
        "Qwen3MoeForCausalLM",
        "qwen3moe",
        _ATTENTION | _NORMS | _QK_NORMS | _MOE,
        _list_defaults(24, 2048, 6144, 32, 4, 32768, use_sliding_window=False, sliding_window=4096)
        | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": False},
        _QWEN_MOE_KEYS,
        _SILU | _NO_BIAS | _ALL_SPARSE | {"norm_topk_prob": (True,)},
    ),
    _GEMMA2,
    replace(
        _GEMMA2,
        model_type="gemma3_text",
        model_class="Gemma3ForCausalLM",
        architecture="gemma3",
        layer={**_GEMMA2.layer, **_QK_NORMS},
        defaults={**_GEMMA2.defaults, "max_position_embeddings": 131072, "rope_theta": 1e6}
        | {"attn_logit_softcapping": None, "final_logit_softcapping": None},
        keys=_KEYS | _WINDOW | _FINAL_CAP,
        outside=_OUTSIDE,
        rope_types=("linear", "yarn"),
        window_period=6,
        deep_at=62,
    ),
    Family(
        "olmo2",
        "Olmo2ForCausalLM",
        "olmo2",
        _ATTENTION | _MLP | _QK_NORMS | _POST_NORMS,
        _list_defaults(32, 4096, 11008, 32, None, 2048, rms_norm_eps=1e-5),
        fixed=_SILU | _NO_BIAS,
        needs_head=True,
        needs_full_width=True,
    ),
    Family(
        "phi3",
        "Phi3ForCausalLM",
        "phi3",
        _NORMS
        | {"attn_qkv": "self_attn.qkv_proj", "attn_output": "self_attn.o_proj"}
        | {"ffn_up": "mlp.gate_up_proj", "ffn_down": "mlp.down_proj"},
        _list_defaults(32, 3072, 8192, 32, None, 4096, rms_norm_eps=1e-5, original_max_position_embeddings=4096),
        _KEYS | _WINDOW,
        rope_types=("longrope",),
        needs_full_width=True,
    ),
    Family(
        "gpt2",
        "GPT2LMHeadModel",
        "gpt2",
        gpt2_layer := {"attn_norm": "ln_1", "attn_qkv": "attn.c_attn", "attn_output": "attn.c_proj"}
        | {"ffn_norm": "ln_2", "ffn_up": "mlp.c_fc", "ffn_down": "mlp.c_proj"},
        {"n_layer": 12, "n_positions": 1024, "n_embd": 768, "n_head": 12, "layer_norm_epsilon": 1e-5}
        | {"tie_word_embeddings": True},
        dict(zip(_KEYS, ("n_layer", "n_positions", "n_embd", "n_inner", "n_head"), strict=False))
        | {"attention.layer_norm_epsilon": "layer_norm_epsilon"},
        {"activation_function": ("gelu_new", *_GELU), "add_cross_attention": (False,)},
        {"": (*gpt2_layer, "output_norm")},
        {
            EMBEDDING: "transformer.wte",
            "position_embd": "transformer.wpe",
            "output_norm": "transformer.ln_f",
            HEAD: "lm_head",
        },
        "transformer.h",
    ),
    Family(
        "gpt_oss",
        "GptOssForCausalLM",
        "gpt-oss",
        _ATTENTION
        | {"attn_norm": "input_layernorm", "post_attention_norm": "post_attention_layernorm", ROUTER: "mlp.router"}
        | {"attn_sinks": "self_attn.sinks"}
        | dict.fromkeys(EXPERTS, "mlp.experts"),
        _list_defaults(36, 2880, 2880, 64, 8, 131072, rms_norm_eps=1e-5, rope_theta=150_000.0, head_dim=64)
        | {"num_local_experts": 128, "num_experts_per_tok": 4, "sliding_window": 128},
        _KEYS
        | _WINDOW
        | _MOE_KEYS
        | {"expert_count": "num_local_experts", "expert_feed_forward_length": "intermediate_size"},
        {"swiglu_limit": (7.0,), "swiglu_alpha": (1.702,), "attention_bias": (True,)},
        {"": (*_ATTENTION, ROUTER, *EXPERTS)},
        needs_head=True,
        window_period=2,
    ),
)

_BY_TYPE = {family.model_type: family for family in FAMILIES}
# For text alone, the language models of these compute what the plain ones do.
_SAME_FOR_TEXT = {"qwen2_vl": "qwen2", "qwen2_5_vl": "qwen2", "qwen3_vl": "qwen3", "gemma3": "gemma3_text"}
_SAME_FOR_TEXT |= {"qwen3_vl_moe": "qwen3_moe"}


def find_family(model_type: object, label: str) -> Family:
    name = str(model_type)
    if family := _BY_TYPE.get(_SAME_FOR_TEXT.get(name.removesuffix("_text"), name)):
        return family
    raise WeightsmithError(
        f"{label} is of the type {name}, which weightsmith cannot take to or from GGUF. It knows "
        f"{', '.join(_BY_TYPE)}. Use a folder of safetensors, which llama.cpp's own converter may take."
    )
