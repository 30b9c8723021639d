"""Tiny models with every awkward trait, whose values are the same on any machine and with any library.

The values come from a hash and are small multiples of 1/256. So every float dtype holds them exactly, and their sums
and products are exact in any order.
"""

import hashlib
import math
from pathlib import Path

import numpy as np
import torch

from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    TEMPLATE,
    WORDS,
    llama_tensors,
    reshard,
    write_json,
    write_llama,
    write_tensors,
)

HIDDEN, INNER, LAYERS, EXPERTS = 8, 16, 2, 2
SIZES = {"hidden": HIDDEN, "inner": INNER, "layers": LAYERS}
CHAT_TOKENS = ("<im_start>", "<im_end>")
CHAT = {"template": TEMPLATE, "eos": "<im_end>"}
LINEAR = {"self_attn.q_proj": (HIDDEN, HIDDEN), "mlp.down_proj": (HIDDEN, INNER)}


def draw(key, shape, limit=96):
    numbers = np.frombuffer(hashlib.shake_256(key.encode()).digest(math.prod(shape)), np.uint8).astype(int)
    return torch.tensor((numbers % (2 * limit + 1) - limit).reshape(shape) / 256, dtype=torch.float32)


def draw_tuned(key, shape, tuning):
    """The base's values if `tuning` is empty. Otherwise about two thirds of them move."""
    change = draw(f"{tuning} {key}", shape, 63) * (draw(f"{tuning} {key} mask", shape, 1) >= 0)
    return draw(key, shape) + change * bool(tuning)


def write_model(folder, tuning="", *, words=WORDS, added=(), rows=None, tied=False, dtype=torch.float32, **options):
    """A Llama in which a token's row starts from the same values at any id. It takes `write_llama`'s options."""
    tokens = [*words, *added]
    labels = tokens + [f"padding {id}" for id in range(len(tokens), rows or 0)]
    shapes = {name: tensor.shape for name, tensor in llama_tensors(0, len(labels), tied, **SIZES).items()}
    tensors = {name: draw_tuned(name, shape, tuning) for name, shape in shapes.items()}
    for name in {EMBEDDING, HEAD} & shapes.keys():
        tensors[name] = torch.stack([draw_tuned(f"{name} {label}", (HIDDEN,), tuning) for label in labels])
    options["extra"] = {name: tensor.to(dtype) for name, tensor in tensors.items()} | options.get("extra", {})
    tensors = write_llama(folder, words=words, added=added, rows=rows, tied=tied, dtype=dtype, **SIZES, **options)
    write_vocabulary(folder, words, added)
    return tensors


def write_vocabulary(folder, words, added):
    """Spelt out, since what the tokenizers library saves changes with its version."""
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False) | {"special": True}
    special = [{"id": id, "content": text} | flags for id, text in enumerate((*words, *added)) if text[0] == "<"]
    model = {"type": "WordLevel", "vocab": {word: id for id, word in enumerate(words)}, "unk_token": words[0]}
    unused = dict.fromkeys(("truncation", "padding", "normalizer", "post_processor", "decoder"))
    parts = {"version": "1.0", "added_tokens": special, "pre_tokenizer": {"type": "WhitespaceSplit"}, "model": model}
    write_json(Path(folder, "tokenizer.json"), parts | unused)


def write_head_as_copy(folder, tuning=""):
    tensors = write_model(folder, tuning, tied=True)
    write_tensors(folder, tensors | {HEAD: tensors[EMBEDDING]})


def write_experts(folder, tuning, storage):
    """A Qwen3 MoE whose experts are "fused" or "apart", or a "mixtral", whose names on disk are not those in memory."""
    extra = {}
    for layer in range(LAYERS):
        mlp = f"model.layers.{layer}.mlp"
        extra |= {f"{mlp}.{part}_proj.weight": None for part in ("gate", "up", "down")}
        shapes = {"gate": (EXPERTS, 4, HIDDEN), "up": (EXPERTS, 4, HIDDEN), "down": (EXPERTS, HIDDEN, 4)}
        gate, up, down = (draw_tuned(f"{mlp} {part}", shape, tuning) for part, shape in shapes.items())
        block = f"model.layers.{layer}.block_sparse_moe" if storage == "mixtral" else mlp
        extra[f"{block}.gate.weight"] = draw_tuned(f"{mlp} router", (EXPERTS, HIDDEN), tuning)
        if storage == "fused":
            extra |= {f"{block}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{block}.experts.down_proj": down}
        else:
            names = ("w1", "w3", "w2") if storage == "mixtral" else ("gate_proj", "up_proj", "down_proj")
            for name, stack in zip(names, (gate, up, down), strict=True):
                extra |= {f"{block}.experts.{i}.{name}.weight": weight for i, weight in enumerate(stack)}
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "moe_intermediate_size": 4}
    if storage == "mixtral":
        config = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "intermediate_size": 4}
    write_model(folder, tuning, extra=extra, config=config | {"num_local_experts": EXPERTS, "num_experts_per_tok": 1})


def write_fp8(folder, tuning=""):
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [4, 4]}}
    tensors = write_model(folder, tuning, dtype=torch.bfloat16, config=settings)
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight"):
            tensors[name] = (64 * weight).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = (1 + draw(f"{name} scale", [size // 4 for size in weight.shape])) / 64
    write_tensors(folder, tensors)


def write_adapter(folder, extra=None, layers=LINEAR, **config):
    """A LoRA of rank 2, under PEFT's names."""
    tensors = {}
    for layer in range(LAYERS):
        for module, (outputs, inputs) in layers.items():
            shapes = {"lora_A.weight": (2, inputs), "lora_B.weight": (outputs, 2)}
            shapes |= {"lora_magnitude_vector": (outputs,)} if config.get("use_dora") else {}
            names = {f"model.layers.{layer}.{module}.{part}": shape for part, shape in shapes.items()}
            tensors |= {name: draw(f"{folder} {name}", shape) for name, shape in names.items()}
    tensors |= {name: draw(f"{folder} {name}", shape) for name, shape in (extra or {}).items()}
    write_tensors(folder, {f"base_model.model.{name}": t for name, t in tensors.items()}, "adapter_model.safetensors")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": "base", "r": 2}
    settings |= {"lora_alpha": 4, "target_modules": [module.split(".")[-1] for module in layers]}
    write_json(Path(folder, "adapter_config.json"), settings | config)


def write_awkward_models():
    """Into the working folder. `a`, `b` and `c` are fine-tunes of `base`, and so on for each prefix."""
    for name in ("base", "a", "b", "c"):
        tuning = name.removeprefix("base")
        write_model(name, tuning)
        write_model(f"bf16-{name}", tuning, dtype=torch.bfloat16)
        write_model(f"tied-{name}", tuning, tied=True)
        write_head_as_copy(f"copy-{name}", tuning)
        for storage in ("apart", "fused", "mixtral"):
            write_experts(f"{storage}-{name}", tuning, storage)
        write_fp8(f"fp8-{name}", tuning)
        large = draw_tuned("large", (1100, 1000), tuning).bfloat16()  # more than one tile
        write_tensors(".", {"weight": large}, f"large-{name}.safetensors")
    write_model("chat", "chat", added=CHAT_TOKENS, **CHAT)
    write_model("tied-chat", "chat", added=CHAT_TOKENS, tied=True, **CHAT)
    write_model("grown", "a", added=("<gene>",), dtype=torch.float16)
    write_model("padded", "a", added=("<gene>",), rows=16)
    write_model("reordered", "b", words=(*WORDS[:3], *"bacde"), added=("<tool>", "<im_start>"))
    write_model("reserved-base", added=("<reserved_0>", "<reserved_1>"))
    write_model("reserved-a", "a", added=("<reserved_0>", "<reserved_1>"))
    buffers = {"model.layers.0.self_attn.rotary_emb.inv_freq": draw("inv_freq", (2,))}
    write_model("surplus", "a", extra=buffers | {"mtp.weight": draw("mtp", (3, 4)), "steps": torch.arange(3)})
    write_model("incomplete", "a", extra={NORM: None})
    write_model("pickled", "a")
    reshard("pickled", 2, "pytorch_model.bin", torch.save)

    write_adapter("lora")
    write_adapter("other-lora", layers={"self_attn.q_proj": (HIDDEN, HIDDEN)}, lora_alpha=1)
    write_adapter("dora", use_dora=True, use_rslora=True)
    write_adapter("pissa", init_lora_weights="pissa")
    write_adapter("saved-lora", {NORM: (HIDDEN,), HEAD: (len(WORDS), HIDDEN)}, modules_to_save=["norm", "lm_head"])
    head = {"lm_head.lora_A.weight": (2, HIDDEN), "lm_head.lora_B.weight": (len(WORDS), 2)}
    write_adapter("head-lora", head, target_modules=["q_proj", "down_proj", "lm_head"])
    rows = dict.fromkeys((EMBEDDING, HEAD), (len(WORDS) + 2, HIDDEN))
    write_adapter("rows-lora", rows, modules_to_save=["embed_tokens", "lm_head"])
    write_adapter("rowless-lora")
    for folder in ("rows-lora", "rowless-lora"):
        for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
            Path(folder, name).write_bytes(Path("chat", name).read_bytes())
    experts = {"experts.base_layer": (8, HIDDEN), "experts": (HIDDEN, 4)}
    factors = {}
    for module, (outputs, inputs) in experts.items():
        factors[f"model.layers.0.mlp.{module}.lora_A.weight"] = (2 * EXPERTS, inputs)
        factors[f"model.layers.0.mlp.{module}.lora_B.weight"] = (outputs, 2 * EXPERTS)
    targets = ["layers.0.mlp.experts.gate_up_proj", "layers.0.mlp.experts.down_proj"]
    write_adapter("experts-lora", factors, {}, target_parameters=targets, peft_version="0.22.0")
