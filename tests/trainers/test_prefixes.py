"""Models inside wrappers that nobody has listed."""

from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsmith as ws
from support.architectures import tiny_model
from support.cli import refused, succeeds
from support.models import HEAD, NORM, assert_same_tensors, edit_json, read_tensors, write_llama, write_tensors

OUT = ("-o", "out", "--no-sync")


def wrap(prefix, tensors):
    return {prefix + name: tensor for name, tensor in tensors.items()}


@settings(max_examples=30)
@given(
    path=st.lists(st.sampled_from(["model", "net", "lm_head", "policy", "0", "_llm"]), min_size=1, max_size=4),
    tied=st.booleans(),
)
def test_any_prefix_is_found(tmp_path_factory, path, tied):
    folder = tmp_path_factory.mktemp("wrapped")
    tensors = write_llama(folder, tied=tied)
    write_tensors(folder, wrap(".".join(path) + ".", tensors))
    assert_same_tensors({name: torch.from_numpy(t.read()) for name, t in ws.open(folder).items()}, tensors)


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("gpt2", "CausalLM"),
        ("mixtral", "CausalLM"),
        ("llava", "ImageTextToText"),
        ("t5", "Seq2SeqLM"),
        ("bert", "MaskedLM"),
    ],
)
def test_each_kind_of_architecture(family, kind):
    tiny_model(family, f"AutoModelFor{kind}").save_pretrained("model")
    tensors = read_tensors("model")
    succeeds("convert", "model", "-o", "plain", "--no-sync")
    write_tensors("model", wrap("student.net.", tensors))
    outcome = succeeds("convert", "model", *OUT)
    assert "the prefix student.net. removed" in outcome.out and not outcome.err
    assert_same_tensors(read_tensors("out"), read_tensors("plain"))


def test_a_lightning_checkpoint():
    tensors = write_llama("model")
    state = wrap("model.", tensors) | {"criterion.weight": torch.ones(8)}
    torch.save({"state_dict": state, "optimizer_states": [{"m": torch.ones(2)}], "epoch": 1}, "last.ckpt")
    assert "outside the model: criterion.weight" in succeeds("convert", "last.ckpt", "--config", "model", *OUT).err
    assert_same_tensors(read_tensors("out"), tensors)
    assert "wrapper's prefix" not in succeeds("inspect", "out").text


def test_a_bare_model_under_another_name_beside_its_head():
    tensors = write_llama("model")
    write_tensors("model", {"net." + name.replace("model.", "backbone."): t for name, t in tensors.items()})
    assert "wrapper's prefix" in succeeds("inspect", "model").text
    assert not succeeds("convert", "model", *OUT).err
    assert_same_tensors(read_tensors("out"), tensors)


@pytest.mark.parametrize("architecture", ["LlamaModel", "LlamaForCausalLM"])
def test_a_model_that_loads_keeps_its_names_and_all_its_tensors(architecture):
    tensors = write_llama("model")
    write_tensors("model", tensors := tensors | wrap("draft.", tensors))
    edit_json("model/config.json", architectures=[architecture])
    succeeds("convert", "model", *OUT)
    assert_same_tensors(read_tensors("out"), tensors)


@pytest.mark.parametrize("names", [("policy", "value_model"), ("model", "ref_model"), ("pair.actor", "pair.critic")])
@pytest.mark.parametrize("is_nested", [False, True])
def test_of_several_models_the_user_picks_one(names, is_nested):
    first, second = (write_llama("model", seed) for seed in (1, 2))
    second["score.weight"] = second.pop(HEAD)[:1]
    state = wrap(f"{names[0]}.", first) | wrap(f"{names[1]}.", second)
    if is_nested:
        outer = names[0].rpartition(".")[0]
        inner = {name.rpartition(".")[2]: own for name, own in zip(names, (first, second), strict=True)}
        state = {outer: inner} if outer else inner
    torch.save(state, "both.pt")
    if is_nested and names[0] == "model":  # the usual place of the one that was trained
        assert "ref_model" in succeeds("convert", "both.pt", "--config", "model", "-o", "usual").err
    else:
        message = refused("convert", "both.pt", "--config", "model", *OUT)
        assert "PATH#" in message and all(name.rpartition(".")[2] in message for name in names)
    assert not succeeds("convert", f"both.pt#{names[0]}", "--config", "model", *OUT).err
    assert_same_tensors(read_tensors("out"), first)
    assert torch.equal(torch.from_numpy(ws.open(f"both.pt#{names[1]}")[NORM].read()), second[NORM])
    assert "both.pt" in refused("convert", "both.pt#other", "-o", "none")


def test_the_only_state_dict_in_a_file_has_any_name():
    tensors = write_llama("model")
    torch.save({"net": tensors, "optimizer": {"state": {0: torch.ones(3)}}, "step": torch.tensor(5)}, "save.pt")
    succeeds("convert", "save.pt", "--config", "model", *OUT)
    assert_same_tensors(read_tensors("out"), tensors)


def test_a_path_with_a_hash_in_it_is_a_path():
    tensors = write_llama("run#1")
    Path("run").mkdir()
    succeeds("convert", "run#1", *OUT)
    assert_same_tensors(read_tensors("out"), tensors)
