"""Adapters that mlx-lm trained. The oracle is the logits that it gave with them loaded."""

import shutil
from pathlib import Path

import pytest
import torch

from support.adapters import TOLERANCE
from support.cli import refused, succeeds
from support.mlx import FIXTURES, measure_error
from support.models import HEAD, assert_same_tensors, edit_json, read_json, read_tensors, write_tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CONFIG, WEIGHTS = "lora/adapter_config.json", "adapters.safetensors"
MODULE = "model.layers.1.self_attn.q_proj"


@pytest.mark.parametrize(
    "case", ["llama/lora", "llama/dora", "llama/full", "mixtral/lora", "mixtral/full", "gpt_oss/lora", "gpt_oss/full"]
)
def test_the_merged_model_gives_the_logits_of_mlx_lm(case):
    model_type, kind = case.split("/")
    assert measure_error(FIXTURES / model_type, kind) < TOLERANCE
    is_tied = model_type == "llama"
    assert read_json("merged/config.json")["tie_word_embeddings"] == is_tied == (HEAD not in read_tensors("merged"))


def stack_experts(tensors):
    """As mlx_lm.convert stores Mixtral."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for layer in range(2):
        block = f"model.layers.{layer}.block_sparse_moe"
        for old, new in (("w1", "gate_proj"), ("w3", "up_proj"), ("w2", "down_proj")):
            experts = [tensors[f"{block}.experts.{expert}.{old}.weight"] for expert in range(4)]
            stacked[f"{block}.switch_mlp.{new}.weight"] = torch.stack(experts)
    return stacked


@pytest.mark.parametrize("kind", ["lora", "full"])
def test_a_base_that_mlx_lm_converted_keeps_its_layout(kind):
    shutil.copytree(FIXTURES / "mixtral", ".", dirs_exist_ok=True)
    succeeds("merge-adapter", kind, "-o", "plain")
    write_tensors("base", stack_experts(read_tensors("base")))
    succeeds("merge-adapter", kind, "-o", "stacked")
    torch.testing.assert_close(read_tensors("stacked"), stack_experts(read_tensors("plain")))


@pytest.fixture
def llama():
    shutil.copytree(FIXTURES / "llama", ".", dirs_exist_ok=True)


def test_the_base_that_it_names_and_a_step_on_the_way(llama):
    first = read_tensors("lora")
    write_tensors("lora", {name: 2 * tensor for name, tensor in first.items()}, f"0000100_{WEIGHTS}")
    assert "warning" not in succeeds("merge-adapter", "lora", "--weight", 4).err.replace("warning: unusually", "")
    succeeds("merge-adapter", f"lora/0000100_{WEIGHTS}", "-o", "step")
    assert_same_tensors(read_tensors("step"), read_tensors("lora_merged"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_parameters": {"rank": 2}}, 'no "scale"'),
        ({"lora_parameters": None}, 'no "rank"'),
        ({"lora_parameters": {"rank": 2, "scale": "3"}}, "should be a number"),
        ({"lora_parameters": {"rank": 4, "scale": 3}}, "the config says 4"),
        ({"lora_parameters": {"rank": 2, "scale": 3, "alpha": 16}}, "--ignore-option alpha"),
        ({"fine_tune_type": "dora"}, "is missing"),
        ({"fine_tune_type": "full"}, "match nothing"),
        ({"fine_tune_type": "other"}, "lora, dora, full"),
    ],
)
def test_a_config_that_leaves_the_update_in_doubt(llama, changes, message):
    edit_json(CONFIG, **changes)
    assert message in refused("merge-adapter", "lora")


def test_other_refusals(llama):
    assert "merge-adapter" in refused("convert", "lora", "-o", "out")
    assert "fit nothing" in refused("merge-adapter", FIXTURES / "mixtral/lora", "--base", "base", "-o", "out")
    tensors = read_tensors("lora")
    del tensors[f"{MODULE}.lora_b"]
    write_tensors("lora", tensors, WEIGHTS)
    assert f"{MODULE}.lora_a, which belong to no pair" in refused("merge-adapter", "lora")
    Path(CONFIG).unlink()
    assert "gives the scale" in refused("merge-adapter", "lora", "--base", "base")
