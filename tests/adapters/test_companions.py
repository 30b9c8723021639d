"""Weights that trainers save beside an adapter. The oracle is the forward pass of the model as it was trained."""

import shutil
from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, lora, merged, outputs, relative_error, write_lora
from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    load_model,
    read_files,
    write_llama,
    write_tensors,
    write_tokenizer,
)
from support.ranks import as_rank

MERGE = ("merge-adapter", "adapter", "--base", "base", "-o", "out")
LORA = {QUERY.removesuffix(".weight"): (16, 16)}
VALUE_HEAD = {"v_head.summary.weight": torch.ones(1, 16), "v_head.summary.bias": torch.ones(1)}


def save(tensors, name):
    if name.endswith(".safetensors"):
        write_tensors("adapter", tensors, name)
    else:
        torch.save(tensors, f"adapter/{name}")


def train(model, *parts):
    """Train a LoRA, and with it the base's parameters that have one of these in their names, which are returned."""
    model = adapted(model, lora(["q_proj", "v_proj"]))
    model.save_pretrained("adapter", save_embedding_layers=False)
    trained = {n: p.data for n, p in model.named_parameters() if "lora_" not in n and any(x in n for x in parts)}
    for tensor in trained.values():
        tensor += 0.1 * torch.randn_like(tensor)
    return model, trained


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("file", "prefix"),
    [
        ("non_lora_trainables.bin", "base_model.model."),
        ("trainable_params.bin", ""),
        ("vit.safetensors", "base_model.model."),
        ("whatever.pt", ""),
    ],
)
def test_they_replace_the_bases_tensors_before_the_lora(file, prefix, tied):
    write_llama("base", tied=tied)
    before = outputs(model := load_model("base"))
    model, trained = train(model, "norm", "embed_tokens", "0.self_attn.q_proj")
    save({prefix + name.removeprefix("base_model.model."): tensor for name, tensor in trained.items()}, file)
    assert relative_error(outputs(merged()), outputs(model), before) < TOLERANCE
    assert not Path("merged", file).exists()
    assert not succeeds(*MERGE).err


def test_they_are_weighted_with_their_adapter():
    base = write_llama("base")
    write_lora("adapter", LORA)
    save({NORM: base[NORM] + 1}, "trainable_params.bin")
    torch.testing.assert_close(
        torch.from_numpy(ws.merge_adapter("base", "adapter", weights=[0.5])[NORM].read()), base[NORM] + 0.5
    )


def test_an_embedding_with_a_row_that_the_head_lacks():
    base = write_llama("base")
    write_lora("adapter", LORA)
    write_tokenizer("adapter", added=["<pad>"])
    save({EMBEDDING: (grown := torch.randn(9, 16))}, "trainable_params.bin")
    state = merged().state_dict()
    assert torch.equal(state[EMBEDDING], grown) and torch.equal(state[HEAD][:8], base[HEAD])


@pytest.mark.parametrize("rows", [8, 12])
def test_the_rows_of_added_tokens_follow_the_last_token(rows):
    write_llama("base", rows=rows)
    model = load_model("base")
    model.resize_token_embeddings(max(rows, 10), mean_resizing=False)
    model, _ = train(model)
    layers = {"input_embeddings": model.get_input_embeddings(), "output_embeddings": model.get_output_embeddings()}
    save({key: layer.weight.data[8:10].normal_() for key, layer in layers.items()}, "new_embeddings.safetensors")
    write_tokenizer("adapter", added=["<x>", "<y>"])
    inputs = {"input_ids": torch.tensor([[3, 8, 9, 4]])}
    assert relative_error(outputs(merged(), inputs), outputs(model, inputs)) < TOLERANCE


def test_a_projector_that_the_base_lacks_is_kept_with_a_warning():
    write_llama("base")
    write_lora("adapter", LORA)
    save({"base_model.model.model.mm_projector.0.weight": torch.ones(2, 2)}, "non_lora_trainables.bin")
    assert "model.mm_projector.0.weight" in succeeds(*MERGE).err
    assert ws.open("out")["model.mm_projector.0.weight"].read().sum() == 4


def test_a_file_that_fits_nothing_is_copied_with_a_warning():
    write_llama("base")
    write_lora("adapter", LORA)
    save({"probe.weight": torch.ones(2)}, "probe.pt")
    save({"x.lora_A.weight": torch.ones(2)}, "earlier.pt")
    warnings = succeeds(*MERGE).err
    assert "probe.pt" in warnings and "earlier.pt" in warnings
    assert read_files("out").keys() & {"probe.pt", "earlier.pt"} == {"probe.pt"}


def test_files_that_disagree_or_do_not_fit_are_refused():
    write_llama("base")
    write_lora("adapter", LORA)
    save({NORM: torch.ones(16)}, "one.bin")
    save({NORM: torch.zeros(16)}, "other.bin")
    assert NORM in refused(*MERGE)
    Path("adapter/other.bin").unlink()
    save({NORM: torch.ones(17)}, "one.bin")
    assert "one.bin" in refused(*MERGE)


@pytest.mark.parametrize("file", ["value_head.safetensors", "value_head.bin", "pytorch_model.bin"])
def test_a_value_head_gets_a_warning(file):
    write_llama("base")
    write_lora("adapter", LORA)
    save(VALUE_HEAD, file)
    assert "no reward model" in succeeds(*MERGE).err
    load_model("out")
    assert Path("out", file).exists() == (file != "pytorch_model.bin")
    assert succeeds("inspect", "adapter", "--json").json["kind"] == "adapter"
    assert ws.open("adapter").keys() == ws.open("adapter/adapter_model.safetensors").keys()


@pytest.mark.parametrize("has_header", [True, False])
def test_an_empty_adapter_points_to_a_checkpoint(has_header):
    write_llama("base")
    write_lora("adapter/checkpoint-10", LORA)
    shutil.copy("adapter/checkpoint-10/adapter_config.json", "adapter")
    write_tensors("adapter", {}, "adapter_model.safetensors")
    if not has_header:
        Path("adapter/adapter_model.safetensors").write_bytes(b"")
    assert "checkpoint-10" in refused(*MERGE)


def test_factors_that_are_distributed_tensors_are_refused():
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    base = write_llama("base")
    write_lora("adapter", LORA)
    tensors = {name: torch.from_numpy(tensor.read().copy()) for name, tensor in ws.open("adapter").items()}
    with as_rank(0, 2):
        mesh = DeviceMesh("cpu", [0, 1])
        shards = {name: DTensor.from_local(t[: len(t) // 2], mesh, [Shard(0)]) for name, t in tensors.items()}
        save(shards | {f"base_model.model.{HEAD}": base[HEAD] + 1}, "adapter_model.bin")
    Path("adapter/adapter_model.safetensors").unlink()
    message = refused(*MERGE)
    assert "lora_A" in message and "full_tensor" in message


@pytest.mark.parametrize("file", ["mm_projector.bin", "model_extra.bin"])
def test_they_are_applied_although_the_base_has_a_copy_of_the_old_values(file):
    torch.save({NORM: write_llama("base")[NORM]}, "base/mm_projector.bin")
    write_lora("adapter", LORA)
    save({"state_dict": {NORM: torch.full([16], 7.0)}, "epoch": 1}, file)
    assert merged().model.norm.weight.eq(7).all()
    assert not list(Path("merged").glob("*.bin"))


def test_a_name_under_another_prefix_counts_only_if_the_whole_file_fits():
    base = write_llama("base")
    write_lora("adapter", LORA)
    save({"norm.weight": torch.ones(16), "linear.weight": torch.ones(2, 16)}, "probe.bin")
    assert torch.equal(merged().model.norm.weight, base[NORM])


@pytest.mark.parametrize(("prefix", "is_applied"), [("", False), ("base_model.model.", True)])
def test_a_whole_model_beside_the_adapter_gets_a_warning(prefix, is_applied):
    base, other = write_llama("base"), write_llama("other", 1)
    write_lora("adapter", LORA)
    save({prefix + name: tensor for name, tensor in other.items()}, "snapshot.pt")
    assert "snapshot.pt" in succeeds(*MERGE).err
    assert torch.equal(load_model("out").model.norm.weight, (other if is_applied else base)[NORM])


def test_frozen_quantised_weights_are_left_out():
    base, frozen = write_llama("base"), "model.layers.1.mlp.up_proj.weight"
    write_lora("adapter", LORA)
    saved = {NORM: torch.ones(16), frozen: torch.ones(192, 1, dtype=torch.uint8), f"{frozen}.absmax": torch.ones(6)}
    save({f"base_model.model.{name}": tensor for name, tensor in saved.items()}, "non_lora_state_dict.bin")
    state = merged().state_dict()
    assert state[NORM].eq(1).all() and torch.equal(state[frozen], base[frozen])
