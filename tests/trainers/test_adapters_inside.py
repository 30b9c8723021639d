"""Adapters that were saved inside their models, against PEFT's unmerged forward pass."""

import shutil
from pathlib import Path

import peft
import pytest
import torch

import weightsmith as ws
from support.cli import refused, succeeds
from support.models import NORM, QUERY, load_model, read_tensors, write_llama, write_tensors

IDS = torch.tensor([[1, 3, 4, 5, 6, 7, 3, 5]])
OUT = ("-o", "out", "--no-sync")
TARGETS = ["q_proj", "down_proj"]


def train(config=None, name="default", tied=False, **settings):
    write_llama("base", tied=tied)
    torch.manual_seed(0)
    config = config or peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": TARGETS} | settings)
    return shake(peft.get_peft_model(load_model("base"), config, name))


@torch.no_grad()
def shake(model):
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter += 0.2 * torch.randn_like(parameter)
    return model.eval()


def save_inside(model, folder="inside"):
    """As a trainer does that saves the model within PEFT's wrapper."""
    shutil.copytree("base", folder)
    write_tensors(folder, model.get_base_model().state_dict())


@torch.no_grad()
def assert_merged(model, folder="out"):
    assert (load_model("base")(IDS).logits - model(IDS).logits).abs().max() > 0.01
    torch.testing.assert_close(load_model(folder)(IDS).logits, model(IDS).logits, atol=2e-5, rtol=0)


@pytest.mark.parametrize("base", [(), ("--base", "base")], ids=["own base", "given base"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"name": "sft", "modules_to_save": ["lm_head"], "tied": True},
        {"use_dora": True, "rank_pattern": {"q_proj": 4}},
        {"target_modules": ["embed_tokens", "lm_head", "v_proj"]},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_a_lora_inside_a_model(settings, base):
    save_inside(model := train(**settings))
    assert "--alpha" in refused("merge-adapter", "inside", *base, *OUT)
    assert "left out" not in succeeds("merge-adapter", "inside", *base, "--alpha", 6, *OUT).err
    assert_merged(model)


@pytest.mark.parametrize("base", [(), ("--base", "base")], ids=["own base", "given base"])
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=2, lora_alpha=6, target_modules=TARGETS, use_rslora=True),
        peft.LoraConfig(r=2, target_modules=TARGETS, init_lora_weights="pissa"),
        peft.LoraConfig(r=2, target_modules=TARGETS, trainable_token_indices=[3, 5]),
        peft.LoHaConfig(r=2, target_modules=TARGETS),
        peft.VeraConfig(r=8, target_modules=["o_proj"], d_initial=1.0),
    ],
    ids=["rslora", "pissa", "tokens", "loha", "vera"],
)
def test_with_its_config_any_type_merges(config, base):
    model = train(config)
    Path("save").mkdir()
    state = {f"llm.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"module": state}, "save/mp_rank_00_model_states.pt")
    config.save_pretrained("save")
    succeeds("merge-adapter", "save", *(base or ("--config", "base")), *OUT)
    assert_merged(model)
    assert not Path("out/adapter_config.json").exists()


def test_another_type_needs_its_config():
    save_inside(train(peft.LoHaConfig(r=2, target_modules=TARGETS)))
    assert "alpha is not enough" in refused("merge-adapter", "inside", "--alpha", 8, *OUT)


@pytest.mark.parametrize("base", [None, "base"])
def test_what_was_trained_beside_the_adapter_is_kept(base):
    model = train()
    model.get_parameter(f"base_model.model.{NORM}").requires_grad_()
    save_inside(shake(model))
    ws.merge_adapter(base, "inside", alpha=6).save("out")
    assert_merged(model)


def test_another_base_gets_the_adapter_alone():
    save_inside(model := train())
    other = write_llama("other", seed=1)
    assert (
        "only the adapter was taken" in succeeds("merge-adapter", "inside", "--base", "other", "--alpha", 6, *OUT).err
    )
    update = model.get_submodule(f"base_model.model.{QUERY.removesuffix('.weight')}").get_delta_weight("default")
    assert torch.equal(read_tensors("out")[NORM], other[NORM])
    torch.testing.assert_close(read_tensors("out")[QUERY], other[QUERY] + update)


def test_of_several_adapters_the_user_picks_one():
    model = train(name="reference")
    model.add_adapter("trained", peft.LoraConfig(r=3, lora_alpha=4, target_modules=["k_proj", "q_proj"]))
    model.set_adapter("trained")
    save_inside(shake(model))
    assert "adapters: reference, trained" in refused("merge-adapter", "inside", "--alpha", 4, *OUT)
    succeeds("merge-adapter", "inside#trained", "--alpha", 4, *OUT)
    assert_merged(model)


def test_an_adapter_that_lost_its_config():
    model = train(tied=True, modules_to_save=["embed_tokens"])
    model.save_pretrained("adapter")
    Path("adapter/adapter_config.json").unlink()
    assert "positive" in refused("merge-adapter", "adapter", "--base", "base", "--alpha", 0, *OUT)
    succeeds("merge-adapter", "adapter", "--base", "base", "--alpha", 6, *OUT)
    assert_merged(model)
