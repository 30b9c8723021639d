"""One file for each tensor-parallel rank, from PaddleNLP and from GPT-NeoX without a pipeline."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from support.cli import refused, succeeds
from support.models import assert_same_tensors, edit_json, read_json, read_tensors
from support.paddle import copy_case, edit_pdparams, load_pdparams, read_arrays, save_pdparams
from support.pipelines import write_model

OUT = ("-o", "out", "--no-sync")


def share_out(name, array, rank, degree, config):
    """A rank's share, by the rules of PaddleNLP 3.0's `_get_tensor_parallel_mappings` and `lora_split_mapping`."""
    layer, part = name.split(".")[-2:]
    counts = {"k_proj": "num_key_value_heads", "v_proj": "num_key_value_heads"}
    counts |= {"embed_tokens": "vocab_size", "lm_head": "vocab_size"}
    if "norm" in layer or (layer in counts and config[counts[layer]] % degree):
        return array
    if layer in ("o_proj", "down_proj", "embed_tokens") or (layer == "lm_head" and config.get("tie_word_embeddings")):
        return np.split(array, degree)[rank] if part in ("weight", "lora_A") else array
    if part == "lora_A":
        return array
    pieces = np.split(array, degree * (2 if layer == "gate_up_fused_proj" else 1), -1)
    return np.concatenate(pieces[rank::degree], -1)


def split_paddle(folder, stem, degree, config):
    arrays = load_pdparams(whole := Path(folder, f"{stem}.pdparams"))
    whole.unlink()
    for rank in range(degree):
        shares = {name: share_out(name, array, rank, degree, config).copy() for name, array in arrays.items()}
        save_pdparams(Path(folder, f"{stem}.tp{rank:02}.pdparams"), shares)
    edit_json(Path(folder, "lora_config.json" if "lora" in stem else "config.json"), tensor_parallel_degree=degree)
    return arrays


@pytest.mark.parametrize(
    ("case", "degree"),
    [("vera_pissa", 2), ("lora_bf16", 2), ("lora_tied_qwen2", 2), ("vera_pissa_fused", 2), ("lora_rslora_mistral", 4)],
)
def test_a_paddle_model_is_joined(case, degree):
    copy_case(case)
    whole = split_paddle("base", "model_state", degree, read_json("base/config.json"))
    assert not succeeds("convert", "base", "--to", "paddle", *OUT).err
    assert {n: (a.shape, a.tobytes()) for n, a in read_arrays("out").items()} == {
        n: (a.shape, a.tobytes()) for n, a in whole.items()
    }
    assert read_json("out/config.json")["tensor_parallel_degree"] == 1


@pytest.mark.parametrize(("case", "degree"), [("lora", 2), ("lora_rslora_mistral", 4)])
def test_a_paddle_lora_is_joined(case, degree):
    copy_case(case)
    succeeds("merge-adapter", "adapter", "--base", "base", "-o", "whole", "--no-sync")
    split_paddle("adapter", "lora_model_state", degree, read_json("base/config.json"))
    succeeds("merge-adapter", "adapter", "--base", "base", *OUT)
    assert_same_tensors(read_tensors("out"), read_tensors("whole"))


def test_paddle_ranks_that_are_lost_or_differ():
    copy_case("vera_pissa")
    split_paddle("base", "model_state", 2, read_json("base/config.json"))
    edit_pdparams(
        "base/model_state.tp01.pdparams", lambda a: a.update({"llama.norm.weight": a["llama.norm.weight"] + 1})
    )
    assert "llama.norm.weight differs between" in refused("convert", "base", *OUT)
    Path("base/model_state.tp01.pdparams").unlink()
    assert "lacks model_state.tp01.pdparams" in refused("convert", "base", *OUT)
    Path("base/model_state.tp00.pdparams").rename("base/model_state.tp00_pp00.pdparams")
    assert "pipeline" in refused("convert", "base", *OUT)


def save_neox(tp, **settings):
    """Put each rank's layers in one file under `sequential.I`, and return the model's tensors."""
    tensors = write_model("model", "gpt_neox", **{"num_hidden_layers": 9} | settings)
    succeeds("convert", "model", "--to", "deepspeed", "--tp", tp, "-o", "layers", "--no-sync")
    Path("save").mkdir()
    for rank in range(tp):
        files = Path("layers/global_step001").glob(f"layer_*-model_{rank:02}-*")
        module = {f"sequential.{int(f.name[6:8])}.{key}": t for f in files for key, t in torch.load(f).items()}
        torch.save({"module": module, "mp_world_size": tp}, f"save/mp_rank_{rank:02}_model_states.pt")
    shutil.rmtree("layers")
    return tensors


@pytest.mark.parametrize(("tp", "tied"), [(1, False), (2, True), (4, False)])
def test_gpt_neox_without_layer_files(tp, tied):
    tensors = save_neox(tp, tie_word_embeddings=tied)
    assert not succeeds("convert", "save", "--config", "model", *OUT).err
    assert_same_tensors(read_tensors("out"), tensors)


def test_a_lost_rank_of_gpt_neox_is_named():
    save_neox(2)
    Path("save/mp_rank_01_model_states.pt").unlink()
    assert "lacks mp_rank_01_model_states.pt" in refused("convert", "save", "--config", "model", *OUT)
