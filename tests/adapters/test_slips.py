"""Unknown options, and the warnings for merges that run but are probably not what was meant."""

import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

import weightsmith as ws
from support.adapters import write_lora
from support.cli import refused, succeeds
from support.gguf_models import write_family
from support.models import (
    HEAD,
    NORM,
    QUERY,
    assert_same_tensors,
    edit_json,
    read_json,
    read_tensors,
    reshard,
    write_llama,
)
from support.paddle import copy_case

MODULE = {QUERY.removesuffix(".weight"): (16, 16)}
MERGE = ("merge-adapter", "adapter", "--base", "base", "-o", "out", "--overwrite")
OTHER_MODEL, UNCHECKED = "is another model than", "not checked that"


@pytest.mark.parametrize("config", ["adapter_config.json", "lora_config.json"])
def test_unknown_options_go_through_only_when_each_is_named(config):
    if config == "lora_config.json":
        copy_case("lora_mixer")
    else:
        write_llama("base"), write_lora("adapter", MODULE)
    succeeds(*MERGE, "--to", "hf")
    expected = read_tensors("out")
    edit_json(f"adapter/{config}", one=1, two="x")
    message = refused(*MERGE, "--ignore-option", "one")
    assert "--ignore-option two" in message and '"one"' not in message
    with pytest.raises(ws.WeightsmithError, match=r"`ignore_options=\['one'\]`"):
        ws.merge_adapter("base", "adapter", ignore_options="two")
    assert "ignored: one, two" in succeeds(*MERGE, "--to", "hf", "--ignore-option=one", "--ignore-option=two").out
    assert_same_tensors(read_tensors("out"), expected)


def test_known_options_cannot_be_ignored():
    write_llama("base"), write_lora("adapter", MODULE)
    succeeds(*MERGE)
    expected = read_tensors("out")
    assert "no effect" in succeeds(*MERGE, "--ignore-option", "lora_alpha").err
    assert_same_tensors(read_tensors("out"), expected)
    assert read_json("out/weightsmith.json")["history"]["parameters"]["ignore_options"] == ["lora_alpha"]
    edit_json("adapter/adapter_config.json", alora_invocation_tokens=[1])
    assert "Keep it unmerged" in refused(*MERGE, "--ignore-option", "alora_invocation_tokens")


@pytest.mark.parametrize("zero", [{"lora_alpha": 0}, {"alpha_pattern": {"q_proj": 0}}])
def test_an_alpha_of_zero(zero):
    base = write_llama("base")
    write_lora("adapter", MODULE, **zero)
    assert "lora_alpha is 0" in refused(*MERGE)
    write_lora("adapter", MODULE, extra={NORM: torch.ones(16)}, **zero)
    assert "warning: lora_alpha is 0" in succeeds(*MERGE).err
    assert_same_tensors(read_tensors("out"), base | {NORM: torch.ones(16)})


def test_an_alpha_of_zero_in_paddle():
    copy_case("lora_mixer")
    edit_json("adapter/lora_config.json", lora_alpha=0)
    assert "lora_alpha is 0" in refused(*MERGE)


@pytest.mark.parametrize(
    ("settings", "warns"),
    [
        ({"model_type": "gemma2"}, True),
        ({"model_type": "cohere2"}, True),
        ({"model_type": "home-made", "text_config": {"model_type": "gemma2"}}, True),
        ({"model_type": "llama"}, False),
    ],
)
def test_untying_a_model_that_vllm_always_ties(settings, warns):
    write_llama("base", tied=True, config=settings)
    write_lora("adapter", MODULE)
    assert "vLLM" not in succeeds(*MERGE).err
    write_lora("adapter", {"lm_head": (8, 16)})
    assert ("vLLM" in succeeds(*MERGE).err) == warns and HEAD in read_tensors("out")
    assert ("vLLM" in succeeds("calc", "(a+b)/2", "a=base", "b=out", "-o", "mean").err) == warns


def judge(base, named, **config):
    write_lora("adapter", MODULE, base_model_name_or_path=named, **config)
    outcome = succeeds("merge-adapter", "adapter", "--base", base, "-o", "out", "--overwrite")
    assert "/gone" not in Path("out/weightsmith.json").read_text()
    return OTHER_MODEL if OTHER_MODEL in outcome.err else UNCHECKED if UNCHECKED in outcome.out else None


def test_a_named_base_on_this_machine_is_compared_by_its_values():
    tensors = write_llama("base")
    shutil.copytree("base", "copy")
    reshard("copy", 3)
    succeeds("convert", "base", "--dtype", "bfloat16", "-o", "half")
    succeeds("resize-vocab", "base", "--add-token", "<x>", "-o", "grown")
    for same in ("base", Path("base").resolve(), "copy", "half", "grown"):
        assert judge(same, "base") is None
    write_llama("tuned", extra={QUERY: tensors[QUERY] + 1e-4})
    assert judge("tuned", "base") == OTHER_MODEL
    assert judge("tuned", None) is None
    assert judge("tuned", "adapter") == UNCHECKED


@pytest.mark.parametrize(("suffix", "scheme"), [("", "fp8"), (".gguf", "Q8_0")])
def test_a_quantised_base_is_judged_by_its_record(suffix, scheme):
    write_family("base", "llama")
    module = {QUERY.removesuffix(".weight"): ws.open("base")[QUERY].shape}
    write_lora("earlier", module, 1), write_lora("adapter", module, base_model_name_or_path="base")
    ws.open("base").save(f"same{suffix}", quantize=scheme, sync=False)
    ws.merge_adapter("base", "earlier").save(f"derived{suffix}", quantize=scheme, sync=False)
    command = "merge-adapter", "adapter", "-o", "out", "--dry-run", "--base"
    assert OTHER_MODEL not in succeeds(*command, f"same{suffix}").err
    assert OTHER_MODEL in succeeds(*command, f"derived{suffix}").err


def write_snapshot(repository, commit="a" * 40, seed=0):
    folder = Path("cache", "--".join(["models", *repository.split("/")]))
    write_llama(folder / "snapshots" / commit, seed)
    (folder / "refs").mkdir(exist_ok=True)
    (folder / "refs/main").write_text(commit)
    return folder / "snapshots" / commit


def test_a_named_repository_in_the_cache_is_compared_by_its_values(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(Path("cache").resolve()))
    old, new = write_snapshot("org/model", "b" * 40, seed=1), write_snapshot("org/model")
    write_llama("copy")
    assert judge("copy", "org/model") is judge(write_snapshot("mirror/renamed"), "org/model") is None
    assert judge(old, "org/model", revision="b" * 40) is None
    assert judge(new, "org/model", revision="b" * 40) == judge(old, "org/model") == OTHER_MODEL


def test_a_named_base_that_is_not_at_hand_is_judged_by_names_and_records():
    snapshot = write_snapshot("org/model-7b")  # not in the cache that is looked in
    succeeds("convert", snapshot, "--dtype", "float16", "-o", "converted")
    write_lora("earlier", MODULE, 1)
    succeeds("merge-adapter", "earlier", "--base", "converted", "-o", "derived")
    write_llama("download"), write_llama("Model-7B-Instruct")
    cases = [
        (snapshot, "org/model-7b", None),
        ("converted", "org/model-7b", None),
        ("derived", "org/model-7b", OTHER_MODEL),
        (snapshot, "org/another", OTHER_MODEL),
        ("converted", "org/another", OTHER_MODEL),
        ("Model-7B-Instruct", "org/model-7b", OTHER_MODEL),
        (snapshot, "unsloth/model-7b-bnb-4bit", UNCHECKED),
        (snapshot, "/gone/download", UNCHECKED),
        ("download", "org/model-7b", UNCHECKED),
        ("derived", "/gone/derived", UNCHECKED),
    ]
    assert [judge(base, named) for base, named, _ in cases] == [expected for *_, expected in cases]
    assert judge(snapshot, "org/model-7b", revision="c" * 40) == UNCHECKED
