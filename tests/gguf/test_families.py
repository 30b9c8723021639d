"""Each family to GGUF and back. llama.cpp's logits are the oracle one way, and transformers' the other."""

from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import weightsmith as ws
from support import llama_cpp
from support.cli import cli, refused, succeeds
from support.gguf_files import write_gguf
from support.gguf_models import (
    FAMILIES,
    IDS,
    ROWS,
    compute_logits,
    load,
    measure_error,
    randomise,
    read_file,
    write_byte_tokenizer,
    write_family,
)
from support.llama_cpp import needs_llama_cpp
from support.models import read_json, read_tensors, write_json, write_tensors

CLOSE = 0.008  # llama.cpp keeps keys and values in float16


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 8.0, "original_max_position_embeddings": 64}
LONG = {"long_factor": [1.0, 2, 3, 4, 5, 6, 7, 8], "short_factor": [1.0, 2, 3, 4, 5, 6, 7, 8], **YARN}
ALTERNATING = ["sliding_attention", "full_attention"]
VARIANTS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "tied, with a copy of the head": ("olmo2", {"tie_word_embeddings": True}),
    "linear": ("llama", rope("linear", factor=4.0)),
    "llama3": ("llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN)),
    "llama3 with other bounds": ("granite", rope("llama3", low_freq_factor=2.0, high_freq_factor=3.0, **YARN)),
    "yarn": ("qwen2", rope("yarn", **YARN)),
    "yarn's attention factor": ("qwen3", rope("yarn", attention_factor=1.6, **YARN)),
    "yarn's mscale": ("mistral", rope("yarn", mscale=3.0, mscale_all_dim=0.5, **YARN)),
    "yarn's betas": ("llama", rope("yarn", beta_fast=4, beta_slow=2, truncate=False, **YARN)),
    "longrope": ("phi3", rope("longrope", **LONG) | {"original_max_position_embeddings": 64}),
    "longrope in llama": ("llama", rope("longrope", **LONG)),
    "partial rotation": ("phi3", rope("default", partial_rotary_factor=0.5)),
    "gemma 2's query scalar and theta": ("gemma2", rope("default") | {"query_pre_attn_scalar": 8}),
    "gemma 2 without caps": ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
    "gemma 2 at 46 layers": ("gemma2", {"num_hidden_layers": 46, "intermediate_size": 8, "query_pre_attn_scalar": 64}),
    "gemma 3's query scalar": ("gemma3_text", {"query_pre_attn_scalar": 8, "final_logit_softcapping": 2.0}),
    "gemma 3's layer types": ("gemma3_text", {"layer_types": ALTERNATING * 3, "tie_word_embeddings": False}),
    "gemma 3's two ropes": (
        "gemma3_text",
        {
            "rope_parameters": {
                "full_attention": rope("linear", factor=8.0)["rope_parameters"],
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
    ),
    "gpt-2's attention scales": ("gpt2", {"scale_attn_weights": False, "scale_attn_by_inverse_layer_idx": True}),
    "gpt-oss with square experts": ("gpt_oss", {"intermediate_size": 32}),
    "gpt-oss that truncates": ("gpt_oss", rope("yarn", factor=8.0, original_max_position_embeddings=16, truncate=True)),
    "qwen2-moe without biases": ("qwen2_moe", {"qkv_bias": False}),
}
CASES = {name: (name, {}) for name in FAMILIES} | VARIANTS


@pytest.fixture(params=CASES)
def expected(request):
    model_type, settings = CASES[request.param]
    logits = compute_logits(write_family("model", model_type, **settings))
    ws.convert("model").save("model.gguf", sync=False)
    return logits


@needs_llama_cpp
def test_llama_cpp_computes_what_transformers_does(expected):
    assert measure_error(llama_cpp.compute_logits("model.gguf", IDS), expected) < CLOSE


def test_transformers_loads_what_comes_back(expected):
    report = ws.convert("model.gguf").save("back", sync=False)
    assert not report.warnings
    assert measure_error(compute_logits(load("back")), expected) < 1e-4


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("mistral", {"sliding_window": 16}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 1}, "sliding_window"),
        ("llama", {"hidden_act": "relu"}, "hidden_act"),
        ("llama", rope("dynamic", factor=2.0), "dynamic"),
        ("qwen2", rope("yarn", beta_fast=4, **YARN), "betas"),
        ("qwen2", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN), "llama3"),
        ("gemma2", {"layer_types": ALTERNATING[::-1]}, "layer_types"),
        ("gemma2", {"tie_word_embeddings": False}, "lm_head.weight"),
        ("gemma3_text", {"num_hidden_layers": 2}, "layer_types"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, "layer_types"),
        ("gemma3_text", {"rope_scaling": {"rope_type": "yarn", "attention_factor": 1.6, **YARN}}, "attention_factor"),
        ("gpt_oss", {"swiglu_limit": 3.0}, "swiglu_limit"),
    ],
)
def test_what_llama_cpp_would_ignore_is_refused(model_type, settings, named):
    write_family("model", model_type, **settings)
    assert named in refused("convert", "model", "-o", "model.gguf")


@pytest.mark.parametrize(
    ("model_type", "settings", "named"),
    [
        ("mistral", {"sliding_window": 4096, "max_position_embeddings": 32768}, "past 4,096 tokens"),
        ("phi3", {"sliding_window": 2047, "max_position_embeddings": 4096}, "past 2,047 tokens"),
        ("llama", rope("dynamic", factor=2.0) | {"max_position_embeddings": 4096}, "past 4,096 tokens"),
        ("gpt_oss", {}, "truncate"),
        ("gpt2", {"activation_function": "gelu"}, "approximation"),
    ],
)
def test_a_slight_or_late_difference_is_a_warning(model_type, settings, named):
    write_family("model", model_type, **settings)
    assert named in succeeds("convert", "model", "-o", "model.gguf").err


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model.layers.1.mlp.up_proj.weight": None}, "lacks what llama.cpp calls blk.1.ffn_up.weight"),
        ({"lm_head.weight": None}, "output.weight"),
        ({"score.weight": torch.ones(2, 64)}, "no place for score.weight"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(64)}, "no place for model.layers.0.self_attn.q_proj.bias"),
        ({"model.norm.weight": torch.ones(65)}, "shapes contradict"),
    ],
)
def test_a_tensor_too_few_or_too_many_is_refused(change, named):
    write_family("model", "llama")
    write_tensors("model", {name: t for name, t in (read_tensors("model") | change).items() if t is not None})
    assert named in refused("convert", "model", "-o", "model.gguf")


@pytest.mark.parametrize("value", [None, "wide", [1], -1, 10**30, 0])
@pytest.mark.parametrize(
    "key", ["num_attention_heads", "rms_norm_eps", "rope_parameters", "sliding_window", "layer_types"]
)
def test_an_odd_setting_gives_no_traceback(key, value):
    write_family("model", "gemma2")
    write_json("model/config.json", read_json("model/config.json") | {key: value})
    assert "Traceback" not in cli("convert", "model", "-o", "model.gguf", "--dry-run").err


def test_another_family_is_refused_by_name():
    write_family("model", "llama")
    write_json("model/config.json", read_json("model/config.json") | {"model_type": "cohere"})
    assert "of the type cohere" in refused("convert", "model", "-o", "model.gguf")


@needs_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "text"),
    [
        ("gemma3", "gemma3_text"),
        ("llava", "llama"),
        ("qwen2_5_vl", "qwen2"),
        ("qwen3_vl", "qwen3"),
        ("qwen3_vl_moe", "qwen3_moe"),
    ],
)
def test_of_a_vision_language_model_the_text_model_is_written(model_type, text):
    own = {"model_type": text}
    if "qwen" in text:
        own = rope("default", mrope_section=[4, 2, 2]) | {"head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=FAMILIES[text] | own | {"vocab_size": ROWS, "eos_token_id": 257},
        vision_config=vision | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "image_size": 16, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=280,
    )
    model = randomise(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    model.save_pretrained("model")
    write_byte_tokenizer("model")
    assert "only the text model" in succeeds("convert", "model", "-o", "model.gguf").err
    assert measure_error(llama_cpp.compute_logits("model.gguf", IDS), compute_logits(model)) < CLOSE


def train_lora(model, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(**({"r": 4, "target_modules": "all-linear"} | settings)))
    for name, parameter in adapted.named_parameters():
        parameter.data += 0.1 * torch.randn_like(parameter) * ("lora_" in name)
    adapted.peft_config["default"].base_model_name_or_path = "model"
    adapted.save_pretrained("adapter")
    return compute_logits(adapted.eval())


@needs_llama_cpp
@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("llama", {"use_rslora": True, "alpha_pattern": {"q_proj": 3}, "rank_pattern": {"up_proj": 2}}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("gemma 2's query scalar and theta", {}),
        ("gpt-2's attention scales", {"fan_in_fan_out": True}),
        ("phi3", {}),
    ],
)
def test_llama_cpp_applies_a_lora_as_peft_does(case, settings):
    write_family("model", CASES[case][0], **CASES[case][1])
    before, expected = compute_logits(model := load("model")), train_lora(model, **settings)
    succeeds("convert", "model", "-o", "model.gguf")
    assert "warning" not in succeeds("convert", "adapter", "-o", "lora.gguf").err
    assert measure_error(llama_cpp.compute_logits("model.gguf", IDS, lora="lora.gguf"), expected) < CLOSE
    assert measure_error(before, expected) > 10 * CLOSE
    assert ws.inspect("lora.gguf").kind == "adapter"
    assert "GGUF LoRA" in refused("merge-adapter", "lora.gguf", "--base", "model", "-o", "out")


@pytest.mark.parametrize(
    ("tied", "settings", "named"),
    [
        (False, {"use_dora": True}, "use_dora"),
        (False, {"modules_to_save": ["norm"]}, "holds only factors"),
        (True, {"target_modules": ["embed_tokens"]}, "tied embeddings"),
    ],
)
def test_a_lora_that_gguf_cannot_hold_is_refused(tied, settings, named):
    train_lora(write_family("model", "llama", tie_word_embeddings=tied), **settings)
    assert named in (message := refused("convert", "adapter", "-o", "lora.gguf")) and "merge-adapter" in message


def test_a_lora_whose_base_is_gone_takes_a_config():
    train_lora(write_family("model", "llama"))
    Path("model").rename("moved")
    assert "--config" in refused("convert", "adapter", "-o", "lora.gguf")
    write_family("other", "llama", head_dim=32)
    assert "does not fit" in refused("convert", "adapter", "--config", "other", "-o", "lora.gguf")
    succeeds("convert", "moved", "-o", "base.gguf")
    succeeds("convert", "adapter", "--config", "base.gguf", "-o", "lora.gguf")
    assert read_file("lora.gguf")[0]["general.architecture"] == "llama"


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2_moe"])
def test_a_gguf_file_is_a_base_and_a_side_of_a_diff(model_type):
    write_family("model", model_type, torch.bfloat16)
    expected = train_lora(load("model"), target_modules=["c_attn"] if model_type == "gpt2" else ["q_proj", "k_proj"])
    succeeds("convert", "model", "-o", "model.gguf")
    diff = ws.diff("model", "model.gguf")
    assert not (diff.only_in_a or diff.only_in_b) and not any(one.distance.changed for one in diff.tensors.values())
    succeeds("merge-adapter", "adapter", "--base", "model.gguf", "-o", "merged", "--dtype", "float32")
    assert measure_error(compute_logits(load("merged")), expected) < 1e-4


@pytest.mark.parametrize("flags", [[], ["--config", "model"]])
@pytest.mark.parametrize(
    "case", ["gemma 2's query scalar and theta", "gemma 3's query scalar", "gpt-2's attention scales"]
)
def test_the_scaling_of_queries_is_undone(case, flags):
    write_family("model", CASES[case][0], **CASES[case][1])
    succeeds("convert", "model", "-o", "model.gguf")
    succeeds("convert", "model.gguf", *flags, "-o", "back")
    torch.testing.assert_close(read_tensors("back"), read_tensors("model"))


def test_old_and_unknown_keys():
    expected = compute_logits(write_family("model", "llama", **rope("linear", factor=4.0)))
    succeeds("convert", "model", "-o", "model.gguf")
    metadata, tensors = read_file("model.gguf")
    metadata["llama.rope.scale_linear"] = metadata.pop("llama.rope.scaling.factor")
    write_gguf("old.gguf", metadata | {"llama.attention.causal": False}, tensors)
    assert succeeds("convert", "old.gguf", "-o", "back").err.endswith("left out: llama.attention.causal\n")
    assert measure_error(compute_logits(load("back")), expected) < 1e-4


def test_an_unknown_architecture_or_tensor_is_inspected_but_not_converted():
    write_family("model", "llama")
    succeeds("convert", "model", "-o", "model.gguf", "--quantize", "q8_0")
    metadata, tensors = read_file("model.gguf")
    write_gguf("rwkv.gguf", metadata | {"general.architecture": "rwkv6"}, tensors)
    write_gguf("more.gguf", metadata, tensors | {"blk.0.attn_gate.weight": tensors["output.weight"]})
    assert "rwkv6" in refused("convert", "rwkv.gguf", "-o", "out")
    assert "blk.0.attn_gate.weight" in refused("convert", "more.gguf", "-o", "out")
    assert next(iter(ws.inspect("rwkv.gguf").dtypes)) == "Q8_0"
    found = ws.inspect("model.gguf")
    assert (found.format, found.architecture, found.tokens, found.problems) == ("gguf", "LlamaForCausalLM", 258, ())


@pytest.mark.parametrize("seed", range(4))
def test_damaged_keys_give_no_traceback(seed):
    write_family("model", ("mixtral", "gemma3_text", "gpt_oss", "gpt2")[seed])
    succeeds("convert", "model", "-o", "model.gguf")
    (metadata, tensors), generator = read_file("model.gguf"), np.random.default_rng(seed)
    odd = [
        0,
        1,
        2**32 - 1,
        0.5,
        np.float32("nan"),
        np.int32(-1),
        "text",
        True,
        ["a"],
        np.zeros(3, np.int32),
        np.zeros(0, np.float32),
    ]
    for key in [*metadata] * 2:
        changed = metadata | {key: odd[generator.integers(len(odd))]}
        write_gguf("bad.gguf", {k: v for k, v in changed.items() if k != key or generator.random() < 0.8}, tensors)
        for command in (["inspect", "bad.gguf"], ["convert", "bad.gguf", "-o", "out.gguf", "--dry-run"]):
            assert "Traceback" not in cli(*command).err, (key, changed[key])
