"""Tiny models made with NumPy and safetensors alone, for the tests that also run without torch."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

QUERY = "model.layers.0.self_attn.q_proj.weight"
WORDS = ("<unk>", "<s>", "</s>", *"abcde")


def write_model(folder, seed=0, inner=24):
    """Write a Llama with a tokenizer, and return its weights."""
    hidden, rows = 16, len(WORDS)
    layer = {
        **{f"self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"},
        **{f"mlp.{name}_proj": (inner, hidden) for name in ("gate", "up")},
        "mlp.down_proj": (hidden, inner),
        **{f"{name}_layernorm": (hidden,) for name in ("input", "post_attention")},
    }
    shapes = {"model.embed_tokens": (rows, hidden), "lm_head": (rows, hidden), "model.norm": (hidden,)}
    shapes |= {f"model.layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shared, tuning = np.random.default_rng(0), np.random.default_rng(seed)  # like fine-tunes of one base
    arrays = {
        f"{name}.weight": (shared.normal(0, 0.3, shape) + tuning.normal(0, 0.01, shape)).astype(np.float32)
        for name, shape in shapes.items()
    }
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "float32",
        "vocab_size": rows,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
        "eos_token_id": 2,
    }
    flags = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": id, "content": word, **flags} for id, word in enumerate(WORDS[:3])],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(WORDS)}, "unk_token": WORDS[0]},
    }
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_folder(folder, "model", arrays, config=config, tokenizer=tokenizer, tokenizer_config=settings)
    return arrays


def write_adapter(folder, **config):
    """Write a LoRA on `QUERY`, and return its update."""
    down, up = (np.random.default_rng(0).normal(0, 0.1, shape).astype(np.float32) for shape in ((2, 16), (16, 2)))
    module = f"base_model.model.{QUERY.removesuffix('.weight')}"
    factors = {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    write_folder(
        folder, "adapter_model", factors, adapter_config={"peft_type": "LORA", "r": 2, "lora_alpha": 6} | config
    )
    return 3 * up @ down


def write_folder(folder, stem, arrays, **documents):
    Path(folder).mkdir(parents=True, exist_ok=True)
    save_file(arrays, Path(folder, f"{stem}.safetensors"), {"format": "pt"})
    for name, document in documents.items():
        Path(folder, f"{name}.json").write_text(json.dumps(document))


def read_arrays(folder):
    return {name: array for file in Path(folder).glob("*.safetensors") for name, array in load_file(file).items()}


def read_folder(folder):
    """Return the bytes of each file, by relative name."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_holds(folder, expected, tolerance=0.0):
    actual = read_arrays(folder)
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)
