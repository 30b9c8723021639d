"""Random bfloat16 models shaped like Llama 3, with a tokenizer of its size, and adapters for them.

usage: python -m benchmarks.models SHAPE NAME OUT
"""

import itertools
import json
import string
import sys
import zlib
from dataclasses import dataclass, replace

import numpy as np

from weightsmith.api.model import to_model
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.history import Origin
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT32
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import json_file, memory_file
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Computed

SHAPES = {  # vocabulary, hidden, inner, layers, tied
    "tiny": (2048, 256, 512, 2, True),
    "small": (2048, 2048, 8192, 2, True),
    "1b": (128256, 2048, 8192, 16, True),
    "8b": (128256, 4096, 14336, 32, False),
}
HEADS, KV_HEADS, SPECIAL_TOKENS = 32, 8, 256
# Each tile takes a random stretch of this, which is many times quicker than drawing billions of numbers.
NOISE = np.random.default_rng(0).standard_normal(1 << 25, FLOAT32)


@dataclass(frozen=True)
class Noise(Computed):
    mean: float
    spreads: tuple[tuple[str, float], ...]  # each seed adds normal noise of this spread

    def compute(self, box, evaluator):
        values = np.full([axis.stop - axis.start for axis in box], self.mean, FLOAT32)
        for seed, spread in self.spreads:
            start = np.random.default_rng([zlib.crc32(seed.encode()), box[0].start]).integers(NOISE.size // 2)
            values += spread * NOISE[start : start + values.size].reshape(values.shape)
        return values


def linear_layers(shape):
    _, hidden, inner, layers, _ = SHAPES[shape]
    own = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qo"},
        **{f"self_attn.{name}_proj": (hidden * KV_HEADS // HEADS, hidden) for name in "kv"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
    }
    return {f"model.layers.{layer}.{name}": size for layer in range(layers) for name, size in own.items()}


def tokenizer(size):
    words = ("".join(w) for length in range(1, 5) for w in itertools.product(string.ascii_lowercase, repeat=length))
    vocab = {word: id for id, word in enumerate(itertools.islice(words, size - SPECIAL_TOKENS))}
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    added = [{"id": len(vocab) + i, "content": f"<|special_{i}|>", **flags} for i in range(SPECIAL_TOKENS)]
    merges = [f"{word[:cut]} {word[cut:]}" for word in vocab for cut in range(1, min(len(word), 3))]
    splitting = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": added,
        "pre_tokenizer": splitting,
        "model": {"type": "BPE", "vocab": vocab, "merges": merges},
    }


def model(shape, name):
    rows, hidden, inner, layers, tied = SHAPES[shape]
    norms = [f"model.layers.{i}.{kind}_layernorm" for i in range(layers) for kind in ("input", "post_attention")]
    sizes = linear_layers(shape) | dict.fromkeys([*norms, "model.norm"], (hidden,))
    sizes |= dict.fromkeys(["model.embed_tokens", *([] if tied else ["lm_head"])], (rows, hidden))
    tensors = {
        f"{module}.weight": Noise(
            BFLOAT16, size, float(len(size) == 1), ((module, 0.02), *[(name + module, 0.002)] * (name != "base"))
        )
        for module, size in sizes.items()
    }
    stop = 2 if name == "chat" else 1
    ids = {"bos_token_id": rows - SPECIAL_TOKENS, "eos_token_id": rows - SPECIAL_TOKENS + stop}
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": rows,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": f"<|special_{stop}|>"}
    if name == "chat":
        settings["chat_template"] = "{% for message in messages %}{{ message.content }}<|special_2|>{% endfor %}"
    files = {"config.json": config | ids, "generation_config.json": ids, "tokenizer_config.json": settings}
    sources = {file: json_file(file, contents) for file, contents in files.items()}
    sources["tokenizer.json"] = memory_file("tokenizer.json", json.dumps(tokenizer(rows), indent=2).encode())
    return Checkpoint(name, tensors, SideFiles(sources), Origin(name))


def adapter(shape, name):
    method, rank = name.split("-")[0], int(name.split("-")[1])
    tensors = {}
    for module, (outputs, inputs) in linear_layers(shape).items():
        key = f"base_model.model.{module}"
        tensors[f"{key}.lora_A.weight"] = Noise(FLOAT32, (rank, inputs), 0, ((key + "A", 0.02),))
        tensors[f"{key}.lora_B.weight"] = Noise(FLOAT32, (outputs, rank), 0, ((key + "B", 0.01),))
        if method == "dora":
            tensors[f"{key}.lora_magnitude_vector"] = Noise(FLOAT32, (outputs,), 0.02 * inputs**0.5, ((key, 0.01),))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "lora_alpha": 2 * rank,
        "use_dora": method == "dora",
        "target_modules": sorted({module.rpartition(".")[2] for module in linear_layers(shape)}),
    }
    files = SideFiles({"adapter_config.json": json_file("adapter_config.json", config)})
    return Checkpoint(name, tensors, files, Origin(name), Kind.ADAPTER)


def quantised(shape, name):
    """The base with random 4-bit codes for its linear layers: GPTQ's, or MXFP4 with the transposition of gpt-oss."""
    plain, generator = model(shape, "base"), np.random.default_rng(0)
    tensors = dict(plain.tensors)
    for module, (outputs, inputs) in linear_layers(shape).items():
        del tensors[f"{module}.weight"]
        if name == "gptq":
            parts = {
                "qweight": generator.integers(-(2**31), 2**31, (inputs // 8, outputs), np.int32),
                "qzeros": np.full((inputs // 128, outputs // 8), 0x77777777, np.int32),
                "scales": generator.uniform(0.004, 0.008, (inputs // 128, outputs)).astype(np.float16),
                "g_idx": np.arange(inputs, dtype=np.int32) // 128,
            }
        else:
            parts = {
                "weight_blocks": generator.integers(0, 256, (inputs, outputs // 32, 16), np.uint8),
                "weight_scales": generator.integers(118, 121, (inputs, outputs // 32), np.uint8),
            }
        tensors |= {f"{module}.{part}": constant(values) for part, values in parts.items()}
    settings = {"quant_method": name, "bits": 4, "group_size": 128}
    return replace(plain, tensors=tensors, files=plain.files.patch("config.json", {"quantization_config": settings}))


if __name__ == "__main__":
    shape, name, output = sys.argv[1:]
    make = quantised if name in ("gptq", "mxfp4") else adapter if "-" in name else model
    to_model(make(shape, name)).save(output, sync=False)
