"""Mixtures of experts, against transformers' forward pass and the stored results of the real mergekit-moe."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml

import weightsmith as ws
from support.adapters import write_lora
from support.cli import refused, succeeds
from support.experts import MOE_CASES, STORED, compute_logits, config_of, write_byte_level, write_dense
from support.merging import write_recipe
from support.models import (
    EMBEDDING,
    edit_json,
    load_model,
    load_tokenizer,
    read_files,
    read_json,
    read_tensors,
    write_json,
    write_llama,
)
from weightsmith.reports import hidden_states

UP, DOWN = (f"model.layers.0.mlp.{name}_proj.weight" for name in ("up", "down"))
BLOCK = "model.layers.0.block_sparse_moe"
SILENT = [{"source_model": "base", "residual_scale": 0}]


@pytest.fixture
def stored():
    shutil.copytree(STORED, ".", dirs_exist_ok=True)


def upcycling(count=4, **keys):
    return {"base_model": "base", "gate_mode": "random", "experts": [{"source_model": "base"}] * count} | keys


def build(config, *options):
    return succeeds("moe", write_recipe(config), "-o", "out", "--overwrite", *options)


def refusal(config):
    return refused("moe", write_recipe(config), "-o", "out")


@pytest.mark.parametrize("name", MOE_CASES)
def test_the_routers_and_logits_are_mergekits(name, stored):
    family, keys = MOE_CASES[name]
    build(config_of(family, **keys))
    ours, theirs = load_model("out"), read_tensors(f"theirs/{name}.safetensors")
    # mergekit averages and normalises hidden states in bfloat16.
    noise = 1e-5 if keys.get("gate_mode") == "cheap_embed" else 2e-2
    torch.testing.assert_close(compute_logits(ours), theirs.pop("logits"), rtol=0, atol=noise)
    torch.testing.assert_close({key: ours.state_dict()[key] for key in theirs}, theirs, rtol=0, atol=noise / 2)


ROPE = {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}
WINDOWS = {"use_sliding_window": True, "sliding_window": 3}


@pytest.mark.parametrize(
    "kind, settings, keys, expected",
    [
        ("llama", {"tie_word_embeddings": True, "rope_parameters": ROPE, "head_dim": 8}, {}, "mixtral"),
        ("llama", {"hidden_act": "gelu", "head_dim": 8}, {"shared_experts": SILENT}, "qwen2_moe"),
        ("mistral", {"sliding_window": 3}, {"experts_per_token": 1}, "mixtral"),
        ("mistral", {"sliding_window": 3}, {"shared_experts": SILENT}, "qwen2_moe"),
        ("qwen2", WINDOWS | {"max_window_layers": 1}, {"shared_experts": SILENT}, "qwen2_moe"),
        ("qwen3", {"attention_bias": True, "head_dim": 8}, {"gate_mode": "uniform_random"}, "qwen3_moe"),
        ("qwen3", WINDOWS | {"max_window_layers": 0, "head_dim": 8}, {"architecture": "Qwen3 MoE"}, "qwen3_moe"),
        ("qwen3", WINDOWS | {"max_window_layers": 2, "head_dim": 8}, {"architecture": "qwen"}, "qwen3_moe"),
    ],
)
def test_identical_experts_give_the_bases_logits(kind, settings, keys, expected):
    write_dense(kind, ["base"], **settings)
    outcome = build(upcycling(**keys))
    assert "gains nothing until it is trained" in outcome.out and not outcome.err
    assert read_json("out/config.json")["model_type"] == expected
    torch.testing.assert_close(compute_logits(load_model("out")), compute_logits(load_model("base")), rtol=0, atol=2e-5)
    for name in ("generation_config.json", "tokenizer.json", "tokenizer_config.json"):
        assert read_files("out")[name] == read_files("base")[name]


@pytest.mark.parametrize("kind", ["llama", "mistral", "qwen2", "qwen3"])
def test_what_a_config_leaves_out_keeps_the_dense_classs_default(kind):
    write_dense(kind, ["base"], **({"num_key_value_heads": 4} if kind == "llama" else {}))
    needed = ["architectures", "model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers"]
    needed += ["num_attention_heads", *["num_key_value_heads"] * (kind != "llama")]
    write_json("base/config.json", {key: read_json("base/config.json")[key] for key in needed})
    build(upcycling(**({"shared_experts": SILENT} if kind == "qwen2" else {})))
    dense, sparse = load_model("base"), load_model("out")
    torch.testing.assert_close(compute_logits(sparse), compute_logits(dense), rtol=0, atol=2e-5)
    for key in ("rms_norm_eps", "rope_parameters", "max_position_embeddings", "bos_token_id", "eos_token_id"):
        assert getattr(sparse.config, key) == getattr(dense.config, key), key
    assert (sparse.config.sliding_window or None) == getattr(dense.config, "sliding_window", None)


def test_a_head_dim_of_null_keeps_its_meaning():
    write_dense("mistral", ["base"])
    write_json("base/config.json", read_json("base/config.json") | {"head_dim": None})
    build(upcycling(shared_experts=SILENT))
    torch.testing.assert_close(compute_logits(load_model("out")), compute_logits(load_model("base")), rtol=0, atol=2e-5)


def test_keys_that_change_nothing_are_not_refused():
    write_llama("base")
    config = upcycling(experts=[{"source_model": "base", "negative_prompts": ["a"]}] * 2, num_experts_per_tok=2)
    assert "prompts have no effect on random gates" in build(config).err


def test_a_shared_expert_without_prompts_adds_its_whole_output(stored):
    config = config_of("llama", gate_mode="cheap_embed", shared_experts=[{"source_model": "llama-b"}])
    ws.moe(config | {"experts": config["experts"][::2]}).save("shared")
    ws.moe(config | {"experts": config["experts"][::2], "shared_experts": None}).save("plain")
    states = torch.randn(1, 5, 16, generator=torch.Generator().manual_seed(0))
    shared, plain, own = (
        load_model(n, dtype=torch.float32).model.layers[1].mlp for n in ("shared", "plain", "llama-b")
    )
    torch.testing.assert_close(shared(states), plain(states) + own(states))


def test_noise_and_random_routers_have_their_spread_and_follow_the_seed():
    base = write_llama("base", hidden=256, inner=300, layers=1)
    noisy = {"source_model": "base", "noise_scale": 0.01}
    config = upcycling(experts=[noisy, noisy | {"residual_scale": 0.5}, *upcycling(6)["experts"]])
    build(config, "--threads", 1)
    out = read_tensors("out")
    noises = [out[f"{BLOCK}.experts.{n}.w3.weight"] - base[UP] for n in (0, 1)]
    noises.append(2 * out[f"{BLOCK}.experts.1.w2.weight"] - base[DOWN])
    assert [noise.std().item() for noise in noises] == pytest.approx([0.01] * 3, rel=0.02)
    assert np.abs(np.corrcoef([noise.flatten() for noise in noises]) - np.eye(3)).max() < 0.02
    assert torch.equal(out[f"{BLOCK}.experts.2.w3.weight"], base[UP])
    name, router = f"{BLOCK}.experts.0.w3.weight", f"{BLOCK}.gate.weight"
    assert out[router].std().item() == pytest.approx(1, rel=0.1)
    assert np.array_equal(ws.moe(config)[name].read((slice(100, 290), slice(7, 9))), out[name][100:290, 7:9])
    assert not any(np.array_equal(ws.moe(config, seed=1)[key].read(), out[key]) for key in (name, router))
    uniform = ws.moe(config | {"gate_mode": "uniform_random"})[router].read()
    assert (uniform.min(), uniform.max()) == pytest.approx((-1 / 16, 1 / 16), rel=0.02)


def test_an_expert_may_be_a_model_with_an_adapter_or_a_lazy_model():
    base, other = write_llama("base"), write_llama("other", 1, dtype=torch.bfloat16)
    updates = write_lora("lora", {UP.removesuffix(".weight"): (24, 16), "model.layers.0.self_attn.q_proj": (16, 16)})
    config = upcycling(experts=[{"source_model": name} for name in ("base+lora", "other")])
    assert "its changes to these in base are lost: model.layers.0.self_attn.q_proj.weight" in build(config).err
    out = read_tensors("out")
    torch.testing.assert_close(out[f"{BLOCK}.experts.0.w3.weight"], (base[UP] + updates[UP[:-7]]).float())
    assert torch.equal(out[f"{BLOCK}.experts.1.w3.weight"], other[UP].float())
    lazy = ws.moe(config, models={"other": (ws.open("base") + ws.open("other")) / 2})
    np.testing.assert_allclose(lazy[f"{BLOCK}.experts.1.w3.weight"].read(), (base[UP] + other[UP]) / 2, atol=1e-7)


@pytest.mark.parametrize("mode", ["cheap_embed", "hidden"])
def test_routers_that_always_favour_one_expert_get_a_warning(mode, stored):
    def with_prompts(*prompts):
        experts = [
            {"source_model": f"llama-{n}", "positive_prompts": own} for n, own in zip("ab", prompts, strict=True)
        ]
        return build({"base_model": "llama", "gate_mode": mode, "experts": experts}).err

    assert not with_prompts(["a a", "a"], "e d e")
    warnings = with_prompts(["a b", ""], ["", "a b"])
    assert "same expert first" in warnings and "layers: 0, 1" in warnings and "experts[1] and experts[0]" in warnings
    assert ("layers: 0\n" in with_prompts(["a a c"], ["e d e c"])) == (mode == "hidden")  # layer 0 sees the last token


@pytest.mark.parametrize(
    "options, message",
    [
        ({"inner": 32}, "other has other shapes than the base: model.layers.0.mlp.down_proj.weight [16, 32] instead"),
        ({"layers": 3}, "The base lacks tensors of other: model.layers.2."),
        ({"extra": {UP: None}}, f"other lacks tensors of the base: {UP}"),
        ({"words": ("<unk>", "<s>", "</s>", *"abcdz")}, "other has another vocabulary than the base; only one"),
        ({"config": {"hidden_act": "gelu"}}, "other has another hidden_act than the base: gelu"),
    ],
)
def test_an_expert_that_does_not_fit_is_refused_by_name(options, message):
    write_llama("base"), write_llama("other", 1, **options)
    assert message in refusal(upcycling(experts=[{"source_model": "base"}, {"source_model": "other"}]))


def test_added_tokens_and_other_settings_of_an_expert_get_a_warning():
    base = write_llama("base")
    write_llama("other", 1, added=["<im_end>"], config={"rope_theta": 5e5})
    config = upcycling(experts=[{"source_model": "base"}, {"source_model": "other"}])
    warnings = build(config).err
    assert "the result lacks: <im_end>" in warnings and "rope_theta" in warnings
    assert torch.equal(read_tensors("out")[EMBEDDING], base[EMBEDDING])
    Path("other/tokenizer.json").unlink()
    shutil.rmtree("out")
    assert "other has another vocabulary than the base: 9 rows instead of 8" in refusal(config)


@pytest.mark.parametrize(
    "kind, settings, keys, message",
    [
        ("llama", {"attention_bias": True}, {}, "mixtral has no place for these biases of base: model.layers.0.self"),
        ("llama", {"attention_bias": True}, {"shared_experts": SILENT}, "model.layers.0.self_attn.o_proj.bias"),
        ("llama", {"mlp_bias": True}, {}, "model.layers.0.mlp.down_proj.bias"),
        ("llama", {}, {"shared_experts": SILENT, "architecture": "mixtral"}, "mixtral has no shared expert"),
        ("llama", {}, {"shared_experts": SILENT * 2}, "qwen2_moe has one shared expert, and the config has 2"),
        ("llama", {}, {"architecture": "DeepSeek MoE"}, "only with code from the model"),
        ("llama", {}, {"architecture": "qwen3"}, "qwen3_moe cannot hold base, which is a llama model"),
        ("llama", {}, {"architecture": "jamba"}, "Unknown architecture 'jamba'"),
        ("qwen2", {}, {}, "with residual_scale: 0 it changes nothing"),
        ("qwen3", WINDOWS | {"max_window_layers": 1}, {}, "qwen3_moe has one sliding_window for all layers"),
        ("gemma", {"head_dim": 4}, {}, "of the type gemma"),
    ],
)
def test_what_the_architecture_cannot_express_is_refused_by_name(kind, settings, keys, message):
    write_dense(kind, ["base"], **settings)
    assert message in refusal(upcycling(**keys))


@pytest.mark.parametrize(
    "config, message",
    [
        (upcycling(gate_mode="hiden"), "Did you mean hidden?"),
        (upcycling(expert_per_token=1), "Did you mean experts_per_token?"),
        (upcycling(num_experts_per_tok=1), "the key that counts is experts_per_token, which is 2"),
        (upcycling(1), "experts_per_token: each token cannot go to 2 of 1 experts"),
        (upcycling(0), "experts: list from 1"),
        (upcycling(base_model=None), "base_model: expected text"),
        (upcycling(gate_mode="cheap_embed"), "experts[0]: give positive_prompts"),
        (upcycling(experts=[{"source_model": "base", "positive_prompt": ["a"]}]), "Did you mean positive_prompts?"),
        (upcycling(experts=[{"source_model": "base", "positive_prompts": [{"Q": "a"}]}]), "in quotes"),
        (upcycling(experts=[{"source_model": "base", "noise_scale": -1}] * 2), "noise_scale: expected at least 0"),
        ({"merge_method": "linear"}, "`weightsmith merge`"),
        ("", "has 0 YAML documents"),
    ],
)
def test_mistakes_in_the_config(config, message):
    write_llama("base")
    assert message in refusal(config)


def test_a_config_as_people_publish_it_runs_and_is_saved_without_paths(stored):
    experts = [{"source_model": str(Path(f"llama-{n}").resolve()), "positive_prompts": [n], "name": n} for n in "ab"]
    config = {"base_model": {"model": "llama"}, "gate_mode": "cheap_embed", "dtype": "float16", "experts": experts}
    Path("moe.yml").write_bytes(b"\xef\xbb\xbf" + yaml.safe_dump(config).replace("\n", "\r\n\r\n").encode())
    assert "name in experts[1] has no effect" in succeeds("moe", "moe.yml", "-o", "out").err
    assert {tensor.dtype for tensor in read_tensors("out").values()} == {torch.float16}
    assert not any(str(Path.cwd()).encode() in contents for contents in read_files("out").values())
    succeeds("moe", "out/mergekit_moe_config.yml", "-o", "again")
    assert read_files("again")["model.safetensors"] == read_files("out")["model.safetensors"]


def test_the_tokenizer_keeps_its_class_under_the_new_type_of_model():
    write_dense("llama", ["base"])
    write_byte_level("base", [*"abcd12", "12", "ab"])
    write_json("base/tokenizer_config.json", {})
    build(upcycling(shared_experts=SILENT))
    assert load_tokenizer("out").tokenize("ab12") == ["ab", "12"]  # Qwen's class would split the digits


def test_the_tokenizer_keeps_the_roles_that_its_class_gave_it():
    write_dense("llama", ["base"])
    write_byte_level("base", [*"abcd"], ["<|endoftext|>"], tokenizer_class="GPT2Tokenizer")
    build(upcycling())
    assert load_tokenizer("out").eos_token == load_tokenizer("base").eos_token == "<|endoftext|>"


def test_prompts_are_not_cut_or_padded_as_the_tokenizers_last_call_was(stored):
    config, router = config_of("llama", gate_mode="cheap_embed"), f"{BLOCK}.gate.weight"
    before = ws.moe(config)[router].read()
    edit_json("llama/tokenizer.json", truncation={"max_length": 2, "strategy": "LongestFirst", "stride": 0})
    assert np.array_equal(ws.moe(config)[router].read(), before)


def test_hidden_gates_refuse_a_base_that_does_not_fit_in_memory(stored, monkeypatch):
    monkeypatch.setattr(hidden_states, "available", lambda: 1000)
    assert "Set gate_mode: cheap_embed" in refusal(config_of("llama"))


def test_copied_experts_and_embedding_gates_need_no_kernels(monkeypatch):
    write_llama("base", dtype=torch.bfloat16)
    experts = [{"source_model": "base", "positive_prompts": [prompt]} for prompt in ("a b", "c d")]
    config, gate = upcycling(gate_mode="cheap_embed", experts=experts), f"{BLOCK}.gate.weight"
    build(config, "--dtype", "float32")
    exact = read_tensors("out")[gate]
    monkeypatch.delattr("weightsmith.tensors.evaluator.load_kernels")
    build(config)
    assert read_tensors("out")[gate].equal(exact.bfloat16()) and not exact.equal(exact.bfloat16().float())
