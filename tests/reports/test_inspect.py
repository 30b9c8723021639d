import itertools
import re
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import weightsmith as ws
from support import SMOL_CHAT
from support.cli import succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    TEMPLATE,
    edit_json,
    load_model,
    reshard,
    write_json,
    write_llama,
    write_tensors,
)
from weightsmith.reports.folding import fold_names
from weightsmith.tensors.stored import Stored

CHAT = {"added": ["<im_start>", "<im_end>"], "template": TEMPLATE, "eos": "<im_end>"}


@pytest.mark.parametrize("tied", [True, False])
def test_a_model_from_headers_alone(tied, monkeypatch):
    write_llama("model", tied=tied, rows=16, dtype=torch.bfloat16, extra={NORM: torch.ones(16)}, **CHAT)
    reshard("model", 3)
    monkeypatch.setattr(Stored, "fetch", lambda *_: pytest.fail("a weight was read"))
    found = ws.inspect("model")
    assert found.parameters == load_model("model").num_parameters()
    assert found.dtypes == {"bfloat16": found.parameters - 16, "float32": 16}
    assert sorted(found.files.values()) == sorted(path.stat().st_size for path in Path("model").glob("*.safetensors"))
    assert found.ties == (((EMBEDDING, HEAD),) if tied else ())
    assert (found.architecture, found.chat_template, found.problems) == ("LlamaForCausalLM", TEMPLATE, ())
    text = succeeds("inspect", "model").out
    for line in ("10 tokens (5 added); 16 rows, of which 6 are padding", "<im_end> (9)", "in 3 files", "No problem"):
        assert line in text
    assert re.search(r"model.layers.\{0-1\}.mlp.up_proj.weight +bfloat16 +\[24, 16\]", text)
    assert succeeds("inspect", "model", "--json").json["parameters"] == found.parameters


def test_shared_storage_is_a_tie_and_counts_once():
    shared = torch.ones(8, 4)
    torch.save({EMBEDDING: shared, HEAD: shared, "a": (other := torch.ones(3)), "b": other}, "model.pt")
    found = ws.inspect("model.pt")
    assert (found.parameters, set(found.ties), found.problems) == (35, {(EMBEDDING, HEAD), ("a", "b")}, ())


def test_how_it_was_made():
    for seed, name in enumerate(("bio", "chat", "base")):
        write_llama(name, seed)
    succeeds("calc", "a - b", "a=chat", "b=base", "-o", "delta")
    succeeds("chat-vector", "bio", "--chat", "chat", "--base", "base", "--scale", 0.5, "-o", "first")
    succeeds("resize-vocab", "first", "--add-token", "<x>", "-o", "second")
    assert ws.inspect("delta").kind == "delta"
    assert re.search(
        r"resize-vocab.*<x>.*first.*chat-vector scale=0.5.*subject: bio", succeeds("inspect", "second").out, re.S
    )
    edit_json("second/weightsmith.json", history={"operation": 1, "inputs": {"x": [], "y": {}}, "parameters": 7})
    succeeds("inspect", "second")


def test_an_adapter():
    names = (f"base_model.model.layers.{layer}.q_proj.lora_{factor}.weight" for layer in range(3) for factor in "AB")
    write_tensors("lora", dict.fromkeys(names, torch.ones(2, 2)), "adapter_model.safetensors")
    assert "no adapter_config.json" in ws.inspect("lora").problems[0]
    write_json("lora/adapter_config.json", {"peft_type": "LORA", "r": 2, "lora_alpha": 8, "use_dora": False})
    found = ws.inspect("lora")
    assert (found.kind, found.parameters, found.problems) == ("adapter", 24, ())
    assert found.adapter == {"peft_type": "LORA", "r": 2, "lora_alpha": 8}


def rewrite(name, change):
    Path("model", name).write_bytes(change(Path("model", name).read_bytes()))


@pytest.mark.parametrize(
    ("options", "spoil", "problem"),
    [
        ({"extra": {HEAD: None}}, None, "random head"),
        ({"extra": {QUERY: torch.ones(0)}}, None, "ZeRO-3"),
        ({"extra": {"_orig_mod.extra": torch.ones(1)}}, None, "wrapper"),
        ({"config": {"vocab_size": 9}}, None, "vocab_size 9 and the embedding has 8 rows"),
        ({"config": {"num_hidden_layers": 3}}, None, "3 layers, and the weights hold 2"),
        ({"config": {"eos_token_id": 99}}, None, "never produce the stop id 99"),
        ({"config": {"quantization_config": {"quant_method": "novel"}}}, None, "novel"),
        ({"added": ["<new>"], "rows": 8}, None, "none for 1 token: <new>"),
        (CHAT, lambda: edit_json("model/generation_config.json", eos_token_id=2), "may never stop"),
        ({}, Path("model/config.json").unlink, "no config.json"),
        ({}, lambda: write_json("model/adapter_config.json", {}), "applies that adapter"),
        ({}, lambda: rewrite("config.json", lambda data: b"\xef\xbb\xbf" + data), "not plain UTF-8"),
        ({}, lambda: rewrite("config.json", lambda data: data[:-1]), "not valid JSON"),
        ({}, lambda: rewrite("tokenizer_config.json", lambda data: data[:-1]), "not valid JSON"),
        ({}, lambda: rewrite("tokenizer.json", lambda _: b"version https://git-lfs"), "Git LFS"),
        ({}, lambda: rewrite("tokenizer.json", lambda _: b"{}"), "do not hold a vocabulary"),
    ],
)
def test_problems(options, spoil, problem):
    write_llama("model", **options)
    if spoil:
        spoil()
    text = succeeds("inspect", "model").out
    assert re.search(f"problem: .*{problem}.*\n1 problem found", text), text


def expanded(pattern):
    def choices(part):
        spans = ([int(end) for end in span.split("-")] for span in part[1:-1].split(","))
        return [str(n) for span in spans for n in range(span[0], span[-1] + 1)] if part[0] == "{" else [part]

    return [".".join(parts) for parts in itertools.product(*map(choices, pattern.split(".")))]


@given(st.sets(st.lists(st.sampled_from(["a", "w1", "01", "0", "1", "2", "10"]), min_size=1, max_size=3).map(".".join)))
def test_a_pattern_stands_for_exactly_its_names(names):
    groups = fold_names(names)
    assert sorted(name for group in groups.values() for name in group) == sorted(names)
    assert all(expanded(pattern) == group for pattern, group in groups.items())


def test_experts_fold_and_a_gap_shows():
    names = {f"layers.{layer}.experts.{expert}.w1" for layer in range(12) for expert in range(8)}
    assert list(fold_names(names)) == ["layers.{0-11}.experts.{0-7}.w1"]
    assert list(fold_names(names - {"layers.3.experts.5.w1"})) == [
        "layers.{0-2,4-11}.experts.{0-7}.w1",
        "layers.3.experts.{0-4,6-7}.w1",
    ]


@pytest.mark.hub
@pytest.mark.usefixtures("chat_model_is_served")
def test_a_hub_model_is_not_downloaded(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    found = ws.inspect(SMOL_CHAT)
    assert (found.parameters, found.stop_tokens[0].text, found.problems) == (134_515_008, "<|im_end|>", ())
    assert 0 < sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()) < 20e6
