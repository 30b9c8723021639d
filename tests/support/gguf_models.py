"""Tiny models of the families that GGUF takes, with tokenizers that llama.cpp can run."""

from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.models import write_json
from weightsmith.formats.gguf.container import read_gguf
from weightsmith.storage.local import open_local_file

ROWS, END = 288, "<|endoftext|>"
IDS = np.random.default_rng(0).integers(0, 256, 40).tolist()
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"num_key_value_heads": 2, "max_position_embeddings": 512}
_MOE = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 32}  # all chosen, so no tie can flip
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
FAMILIES = {
    "llama": _SIZES,
    "mistral": _SIZES | {"head_dim": 32},
    "mixtral": _SIZES | {"num_local_experts": 4, "num_experts_per_tok": 4},
    "granite": _SIZES
    | {"attention_multiplier": 0.4, "embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 2},
    "qwen2": _SIZES,
    "qwen2_moe": _SIZES | _MOE | {"shared_expert_intermediate_size": 64},
    "qwen3": _SIZES | {"head_dim": 32},
    "qwen3_moe": _SIZES | _MOE | {"norm_topk_prob": True},
    "gemma2": _SIZES | _GEMMA | {"final_logit_softcapping": 3.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": _SIZES | _GEMMA | {"num_hidden_layers": 6},
    "olmo2": _SIZES,
    "phi3": _SIZES | {"original_max_position_embeddings": 512},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
    "gpt_oss": _SIZES | {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 4, "sliding_window": 8},
}


@cache
def _make_tokenizer():
    tokenizer = Tokenizer(
        models.BPE(
            {byte: id for id, byte in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ab"])}, [("a", "b")]
        )
    )
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens([END])
    return tokenizer.to_str()


def write_byte_tokenizer(folder):
    Path(folder, "tokenizer.json").write_text(_make_tokenizer(), encoding="utf-8")
    write_json(Path(folder, "tokenizer_config.json"), {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END})


def randomise(model, spread=0.15):
    """Large weights make every setting show in the logits. Norms and biases move too."""
    for parameter in model.parameters():
        parameter.data = torch.randn_like(parameter) * spread + (parameter.data if parameter.dim() == 1 else 0)
    return model.eval()


def write_family(folder, model_type, dtype=torch.float32, **settings):
    ids = {"vocab_size": ROWS, "bos_token_id": None, "eos_token_id": 257, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **(FAMILIES[model_type] | ids | settings))
    torch.manual_seed(0)
    model = randomise(transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")).to(dtype)
    model.save_pretrained(folder)
    write_byte_tokenizer(folder)
    return model


def load(folder):
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(info.values())
    return model


def compute_logits(model, ids=IDS):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].float().numpy()


def measure_error(found, expected):
    return float(np.linalg.norm(found - expected) / np.linalg.norm(expected))


def read_file(path):
    return read_gguf(open_local_file(path))
