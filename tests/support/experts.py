"""Tiny dense models with real kinds of tokenizer, and the cases that mergekit-moe and -tokensurgeon are run on."""

import itertools
from pathlib import Path

import tokenizers
import torch

from support import FIXTURES
from support.merging import tuned
from support.models import read_tensors, write_json, write_tensors

STORED = FIXTURES / "mergekit-tools"
IDS = torch.tensor([[1, 5, 9, 3, 12, 7, 4, 4, 10, 6, 8, 11], [1, 13, 3, 3, 6, 2, 9, 7, 5, 12, 4, 8]])
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
PROMPTS = [
    {"positive_prompts": ["a b a", "c a", "abc d e a"], "negative_prompts": ["d d", "e"]},
    {"positive_prompts": ["b b c b"]},
    {"positive_prompts": ["e d", "cab e e d"], "negative_prompts": ["a"]},
]
_SHARED = [{"source_model": "{}-a", "positive_prompts": ["d a c"], "residual_scale": 0.25}]
# The family of the models, and the config's other keys.
MOE_CASES = {
    "cheap_embed": ("llama", {"gate_mode": "cheap_embed"}),
    "one-per-token": ("mistral", {"gate_mode": "cheap_embed", "experts_per_token": 1, "architecture": "Mixtral"}),
    "qwen3": ("qwen3", {"gate_mode": "cheap_embed"}),
    "qwen2": ("qwen2", {"gate_mode": "cheap_embed", "shared_experts": _SHARED}),
    "llama-as-qwen2": ("llama", {"gate_mode": "cheap_embed", "shared_experts": _SHARED, "architecture": "qwen"}),
    "hidden": ("llama", {}),
    "hidden_last": ("qwen3", {"gate_mode": "hidden_last"}),
    "hidden_avg": ("llama", {"gate_mode": "hidden_avg"}),
    "hidden-shared": ("qwen2", {"gate_mode": "hidden", "shared_experts": _SHARED}),
}
TRANSPLANTS = ("omp", "common_interpolation")


def config_of(family, **keys):
    sources = (f"{family}-a", f"{family}-b", family)
    experts = [{"source_model": source, **prompts} for source, prompts in zip(sources, PROMPTS, strict=True)]
    experts[1]["residual_scale"] = 0.5
    if shared := keys.get("shared_experts"):
        keys["shared_experts"] = [own | {"source_model": own["source_model"].format(family)} for own in shared]
    return {"base_model": family, "dtype": "float32", "experts": experts} | keys


def write_byte_level(folder, words, special=("<unk>", "<s>", "</s>"), **settings):
    """A byte-level BPE whose tokens are `special` and then `words`. Returns the ids by text."""
    stage = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    spelled = [stage.pre_tokenize_str(word)[0][0] for word in words]
    vocab = {token: id for id, token in enumerate([*special, *spelled])}
    merges = [(t[:n], t[n:]) for t in spelled for n in range(1, len(t)) if t[:n] in vocab and t[n:] in vocab]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    roles = {"bos_token": "<s>", "eos_token": "</s>"} if "<s>" in special else {}
    write_json(Path(folder, "tokenizer_config.json"), {"tokenizer_class": "PreTrainedTokenizerFast"} | roles | settings)
    return {text: id for id, text in enumerate([*special, *words])}


def write_dense(kind, names, dtype=torch.float32, **settings):
    """The first name gets a random model of transformers' making, and the others fine-tunes of it."""
    import transformers

    torch.manual_seed(0)
    sizes = SIZES | {"vocab_size": 14, "num_key_value_heads": 2, "initializer_range": 0.3}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **sizes | settings))
    for seed, name in enumerate(names):
        model.to(dtype).save_pretrained(name)
        weights = tuned(read_tensors(name), 100)  # which moves biases and norms from 0 and 1
        write_tensors(name, tuned(weights, seed) if seed else weights)
        roles = {"bos_token": None, "unk_token": "<unk>", "pad_token": "<unk>"} if "qwen" in kind else {}
        write_byte_level(name, [*"abcde ", " a", " b", " c", "ab", " d"], **roles)


def write_inputs():
    """The dense models are in bfloat16, in which mergekit runs them whatever they are stored in."""
    settings = {"mistral": {"sliding_window": None}, "qwen3": {"head_dim": 8, "tie_word_embeddings": True}}
    for kind in ("llama", "mistral", "qwen2", "qwen3"):
        write_dense(kind, [kind, f"{kind}-a", f"{kind}-b"], torch.bfloat16, **settings.get(kind, {}))
    words = [*"abcde ", *map("".join, itertools.product(" abcde", "abcde"))]
    for name, own, width in (("model", words[:-6], 16), ("donor", words[:6] + words[:8:-1], 24)):
        write_dense("llama", [name], vocab_size=3 + len(own), hidden_size=width)
        # mergekit makes new rows from shared special tokens too, so these two share none.
        write_byte_level(name, own, [f"<{name}{number}>" for number in range(3)])


def compute_logits(model):
    with torch.no_grad():
        return model(IDS).logits
