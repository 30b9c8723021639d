"""Against real FSDP2: three CPU ranks that meet through a file and talk over loopback, started once."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch

import weightsmith as ws
from support.cli import cli, refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    WORDS,
    assert_same_tensors,
    edit_json,
    load_model,
    read_json,
    read_tensors,
    write_json,
    write_tokenizer,
)
from support.pipelines import write_model
from support.ranks import ON_LOOPBACK, run_once

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="the ranks are forked")]

SAVES = (
    *("trainer", "trainer/pytorch_model_fsdp_0", "trainer/pytorch_model_fsdp_0/.metadata", "trainer-by-rank"),
    *("verl", "verl/actor", "verl/actor/model_world_size_3_rank_1.pt"),
    *("with-optimizer", "flat", "no-collectives", "safetensors", "hf-shards", "two#policy"),
)
OUT = ("-o", "out", "--no-sync")


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return run_once(tmp_path_factory, "fsdp", train)


def train(folder):
    write_model(folder / "model", "llama", tie_word_embeddings=True)
    with open(folder / "ranks.log", "wb") as log:
        command = [sys.executable, Path(__file__).with_name("fsdp_trainer.py"), folder]
        if not subprocess.run(command, env=os.environ | ON_LOOPBACK, stdout=log, stderr=log, timeout=900).returncode:
            (folder / "done").touch()


@pytest.fixture
def trained(runs):
    tensors = torch.load(runs / "full/seen.pt")["tensors"]
    assert torch.equal(tensors.pop(HEAD), tensors[EMBEDDING])
    assert not torch.equal(tensors[QUERY], read_tensors(runs / "model")[QUERY])
    return tensors


@torch.no_grad()
def assert_logits(runs, model):
    seen = torch.load(runs / "lora/seen.pt")
    assert (load_model(runs / "model")(seen["ids"]).logits - seen["logits"]).abs().max() > 0.05
    torch.testing.assert_close(model(seen["ids"]).logits, seen["logits"], atol=1e-5, rtol=0)


def copy_without(runs, save, *lost):
    shutil.copytree(runs / save, "save", ignore=shutil.ignore_patterns(*lost))


@pytest.mark.parametrize("save", SAVES)
def test_a_save_comes_back_bit_for_bit(runs, trained, save):
    config = () if "verl" in save else ("--config", runs / "model")
    assert not succeeds("convert", runs / "full" / save, *config, *OUT).err
    assert_same_tensors(read_tensors("out"), trained)
    assert set(os.listdir("out")) == {*os.listdir(runs / "model"), "README.md", "weightsmith.json"}


def test_a_save_is_a_model_for_every_command(runs, trained):
    save, model = runs / "full/trainer", runs / "model"
    assert "--config" in succeeds("convert", save, "-o", "bare").err
    succeeds("calc", "(a + b)/2", f"a={save}", f"b={runs / 'full/flat'}", "--config", model, *OUT)
    assert_same_tensors(read_tensors("out"), trained)
    assert Path("out/tokenizer.json").exists()
    assert cli("diff", save, "out", "--config", model).status == 0
    assert succeeds("inspect", save, "--json").json["format"] == "fsdp"
    assert "--config had no effect" in succeeds("calc", "2*a", "a=out", "--config", model, "-o", "twice").err


def test_the_tokenizer_that_was_trained_with_stays(runs):
    copy_without(runs, "full/trainer")
    write_tokenizer("save", WORDS, added=["<new>"], template="own")
    assert "config from model" in succeeds("convert", "save", "--config", runs / "model", *OUT).out
    assert "<new>" in Path("out/tokenizer.json").read_text() and Path("out/chat_template.jinja").read_text() == "own"


def test_of_several_models_the_user_picks_one(runs, trained):
    assert "policy, critic" in refused("convert", runs / "full/two", *OUT)
    critic = ws.open(f"{runs}/full/two#critic")
    assert torch.equal(torch.from_numpy(critic[NORM].read()), 2 * trained[NORM])
    for role in ("actor", "critic"):
        shutil.copytree(runs / "full/verl/actor", f"step/{role}")
    assert "actor, critic" in refused("convert", "step", *OUT)


@pytest.mark.parametrize(
    ("save", "lost", "named"),
    [
        ("trainer", "__1_0.distcp", "lacks __1_0.distcp"),
        ("trainer", ".metadata", "no .metadata"),
        ("no-collectives", "__1.metadata", "lacks __1.metadata"),
        ("no-collectives", "__2*", "__2.metadata missing"),
        ("verl", "model_*_2.pt", "lacks model_world_size_3_rank_2.pt"),
        ("trainer-by-rank", "*rank0.bin", "lacks pytorch_model_fsdp_0_rank0.bin"),
        ("trainer-by-rank", "*rank2.bin", "pytorch_model_fsdp_0_rank2.bin missing"),
        ("hf-shards", "shard-00002*", "lacks shard-00002"),
        ("hf-shards", "shard-00003*", "is [22, 32], not [32, 32]"),
    ],
)
def test_what_is_lost_is_named(runs, save, lost, named):
    copy_without(runs, f"full/{save}", lost)
    assert named in refused("convert", "save", "--config", runs / "model", *OUT)


def test_shards_without_whole_shapes_need_a_config(runs):
    assert "no more than 3 ranks" in succeeds("convert", runs / "full/hf-shards", *OUT).err


def test_a_chunk_that_is_cut_off_or_overwritten(runs):
    copy_without(runs, "full/trainer/pytorch_model_fsdp_0")
    size = os.path.getsize("save/__1_0.distcp")
    os.truncate("save/__1_0.distcp", size - 1)
    assert "__1_0.distcp is cut short" in refused("convert", "save", *OUT)
    Path("save/__1_0.distcp").write_bytes(bytes(size))
    assert "__1_0.distcp is damaged: its chunk of model.odd" in refused("convert", "save", *OUT)


def test_one_ranks_file_under_another_name_is_refused(runs):
    shutil.copy(runs / "full/verl/actor/model_world_size_3_rank_1.pt", "pytorch_model.bin")
    assert "only one rank's part of odd" in refused("convert", "pytorch_model.bin", *OUT)


def test_gathered_weights_beside_a_save_win(runs):
    copy_without(runs, "full/trainer")
    shutil.copytree(runs / "model", "save", dirs_exist_ok=True)
    assert not succeeds("convert", "save", *OUT).err
    assert_same_tensors(read_tensors("out"), read_tensors(runs / "model"))
    assert not succeeds("convert", "save/pytorch_model_fsdp_0", "-o", "sharded").err
    assert Path("sharded/config.json").exists()


@pytest.mark.parametrize("save", ["adapter-only", "with-base", "verl"])
def test_an_adapter_merges_to_the_unmerged_logits(runs, save):
    assert "--alpha" in refused("merge-adapter", runs / "lora" / save, "--base", runs / "model", *OUT)
    assert not succeeds("merge-adapter", runs / "lora" / save, "--base", runs / "model", "--alpha", 5, *OUT).err
    assert_logits(runs, load_model("out"))


@pytest.mark.parametrize("save", ["adapter-only", "with-base"])
def test_an_adapters_config_gives_its_alpha_and_its_base(runs, save):
    copy_without(runs, f"lora/{save}")
    shutil.copy(runs / "lora/adapter_config.json", "save")
    assert "has an alpha of 5" in refused("merge-adapter", "save", "--alpha", 6, *OUT)
    assert not succeeds("merge-adapter", "save", *OUT).err
    assert_logits(runs, load_model("out"))
    assert not Path("out/adapter_config.json").exists()


def test_a_save_with_the_frozen_weights_is_its_own_base(runs):
    assert not succeeds("merge-adapter", runs / "lora/with-base", "--config", runs / "model", "--alpha", 5, *OUT).err
    assert_logits(runs, load_model("out"))


@pytest.mark.parametrize("has_mergers_config", [False, True])
def test_verl_states_alpha_in_a_file_of_its_own(runs, has_mergers_config):
    copy_without(runs, "lora/verl")
    write_json("save/actor/lora_train_meta.json", {"r": 2, "lora_alpha": 5, "task_type": "CAUSAL_LM"})
    if has_mergers_config:
        Path("save/actor/lora_adapter").mkdir()
        edit_json(shutil.copy(runs / "lora/adapter_config.json", "save/actor/lora_adapter"), lora_alpha=0)
    assert "has an alpha of 5" in refused("merge-adapter", "save", "--alpha", 50, *OUT)
    assert not succeeds("merge-adapter", "save", *OUT).err
    assert_logits(runs, load_model("out"))
    assert set(os.listdir("out")) == {*os.listdir(runs / "model"), "README.md", "weightsmith.json"}


def test_an_adapter_converts_to_one_that_peft_loads(runs):
    copy_without(runs, "lora/adapter-only")
    write_json("save/lora_train_meta.json", {"lora_alpha": 5})
    succeeds("convert", "save", *OUT)
    assert read_json("out/adapter_config.json")["modules_to_save"] == ["model.norm"]
    assert_logits(runs, peft.PeftModel.from_pretrained(load_model(runs / "model"), "out"))


def test_an_adapter_takes_the_given_config_and_keeps_its_tokenizer(runs):
    copy_without(runs, "lora/adapter-only")
    write_json("save/lora_train_meta.json", {"lora_alpha": 5})
    write_tokenizer("save", WORDS, added=["<new>"])
    adapter = ws.open("save", config=runs / "model")
    adapter.save("out", sync=False)
    assert adapter.config == read_json(runs / "model/config.json") and "<new>" in Path("out/tokenizer.json").read_text()
