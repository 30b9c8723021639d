"""Saves that do not record what they leave out, against their configs."""

from pathlib import Path

import pytest
import torch

from support.cli import succeeds
from support.models import EMBEDDING, HEAD, NORM, assert_same_tensors, edit_json, read_tensors, write_json
from support.pipelines import write_model


def warnings(tensors):
    Path("save").mkdir()
    torch.save({"module": tensors, "frozen_param_shapes": None}, "save/mp_rank_00_model_states.pt")
    return succeeds("convert", "save", "--config", "model", "-o", "out", "--no-sync").err


@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "module."])
@pytest.mark.parametrize("frozen, named", [("lm_head.", HEAD), ("model.", EMBEDDING), ("model.norm.", NORM)])
def test_a_layout_names_what_is_missing(prefix, frozen, named):
    tensors = write_model("model", "llama")
    text = warnings({prefix + name: t for name, t in tensors.items() if not name.startswith(frozen)})
    assert "exclude_frozen_parameters" in text and named in text


@pytest.mark.parametrize("architecture, remove", [("LlamaModel", "model."), ("LlamaForSequenceClassification", "")])
def test_other_heads_lack_nothing(architecture, remove):
    tensors = write_model("model", "llama")
    if "Classification" in architecture:
        tensors["score.weight"] = tensors[HEAD][:2]
    edit_json("model/config.json", architectures=[architecture])
    assert not warnings({name.removeprefix(remove): t for name, t in tensors.items() if name != HEAD})


@pytest.mark.parametrize("prefix", ["model.", "_forward_module.net.", "base_model.model."])
def test_a_wrappers_prefix_is_removed(prefix):
    tensors = write_model("model", "llama")
    assert not warnings({prefix + name: tensor for name, tensor in tensors.items()})
    assert_same_tensors(read_tensors("out"), tensors)


@pytest.mark.parametrize("frozen, named", [(None, ""), ("wte.weight", "the embedding"), ("h.1.ln_1.weight", "block 1")])
def test_any_type_has_its_blocks_and_an_embedding(frozen, named):
    Path("model").mkdir()
    write_json("model/config.json", {"architectures": ["NovelForCausalLM"], "vocab_size": 4, "n_layer": 2})
    names = {"wte.weight", "h.0.ln_1.weight", "h.1.ln_1.weight"} - {frozen}
    text = warnings({f"transformer.{name}": torch.ones(4, 2) for name in names})
    assert named in text and bool(text) == bool(frozen)
