"""Against the real engine: two CPU ranks that meet through a file and talk over loopback, started once."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support.cli import refused, succeeds
from support.models import EMBEDDING, HEAD, NORM, assert_same_tensors, load_model, read_tensors, write_json
from support.pipelines import write_model
from support.ranks import ON_LOOPBACK, run_once

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="DeepSpeed is installed on Linux only"),
]

MODELS = {  # family, settings, pp, tp
    "mpt-2": ("mpt", {}, 2, 1),
    "mpt-12": ("mpt", {"n_layers": 12}, 2, 1),
    "mpt-split": ("mpt", {}, 1, 2),
    "llama-split": ("llama", {}, 1, 2),
    "llama-tied": ("llama", {"tie_word_embeddings": True}, 2, 1),
}
LOADS = {"module-only": {"load_module_only": True}, "no-optimizer": {"load_optimizer_states": False}}
PIPELINES = {f"{model}-{load}": (*MODELS[model], LOADS[load]) for model in MODELS for load in LOADS}
ZEROS = {
    f"zero{s}-{'bf16' if half else 'fp32'}": {"stage": s, "bf16": half} for s in (1, 2, 3) for half in (False, True)
}
EXCLUDING = {"bf16": False, "exclude_frozen": True}
OTHERS = {
    "plain": {"stage": 0, "bf16": False},
    **{f"no-frozen-{stage}": {"stage": stage, **EXCLUDING} for stage in (1, 2, 3)},
    "no-frozen-2-file": {"stage": 2, "config_file": True, **EXCLUDING},
    "no-embedding": {"stage": 1, "frozen": [EMBEDDING], **EXCLUDING},
}
ADAPTED = {
    f"lora-{stage}-{alone=}": {"stage": stage, "bf16": False, "exclude_frozen": alone, "lora": True}
    for stage in (2, 3)
    for alone in (False, True)
}


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return run_once(tmp_path_factory, "deepspeed", train)


def train(folder):
    jobs = ZEROS | OTHERS | ADAPTED
    for name in jobs:
        write_model(folder / name / "model", "llama", tie_word_embeddings=True)
    for name, (family, settings, pp, tp, load) in PIPELINES.items():
        model, start = folder / name / "model", folder / name / "start"
        write_model(model, family, **settings)
        succeeds("convert", model, "--to", "deepspeed", "--pp", pp, "--tp", tp, "-o", start, "--no-sync")
        jobs[name] = {"pp": pp, "tp": tp, "load": load}
    write_json(folder / "jobs.json", jobs)
    command = [sys.executable, Path(__file__).with_name("trainer.py"), folder / "jobs.json", f"file://{folder}/meeting"]
    environment = os.environ | ON_LOOPBACK | dict.fromkeys(("WORLD_SIZE", "LOCAL_SIZE"), "2")
    ranks = []
    try:
        for rank in "01":
            with open(folder / f"{rank}.log", "wb") as log:
                own = environment | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=own, stdout=log, stderr=log, cwd=folder))
        if not any(process.wait(900) for process in ranks):
            (folder / "done").touch()
    finally:
        for process in ranks:
            process.kill()
            process.wait()


@torch.no_grad()
def logits(folder, ids):
    return load_model(folder)(ids, use_cache=False).logits


@pytest.mark.parametrize("name", PIPELINES)
def test_the_engine_computes_the_models_logits(runs, name):
    seen = torch.load(runs / name / "seen.pt")
    torch.testing.assert_close(seen["loaded"], logits(runs / name / "model", seen["ids"]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", PIPELINES)
def test_a_trained_save_computes_the_engines_logits(runs, name):
    seen = torch.load(runs / name / "seen.pt")
    assert (seen["trained"] - seen["loaded"]).abs().max() > 0.05
    outcome = succeeds("convert", runs / name / "save", "--config", runs / name / "start", "-o", "out")
    torch.testing.assert_close(logits("out", seen["ids"]), seen["trained"], atol=1e-5, rtol=0)
    assert ("trained apart" in outcome.err) == ("tied" in name)


def test_a_lost_last_rank_is_named_without_a_config(runs):
    shutil.copytree(runs / "llama-split-module-only" / "save", "save", ignore=shutil.ignore_patterns("*model_01*"))
    assert "layer_00-model_01-model_states.pt" in refused("convert", "save", "-o", "out")


@pytest.mark.parametrize("name", [*ZEROS, "plain"])
def test_zero_equals_zero_to_fp32_and_keeps_frozen_tensors(runs, name):
    assert not succeeds("convert", runs / name / "save", "--config", runs / name / "model", "-o", "out").err
    expected, start = torch.load(runs / name / "seen.pt"), read_tensors(runs / name / "model")
    frozen = start[NORM].to(torch.bfloat16 if "bf16" in name else torch.float32)
    assert torch.equal(expected.pop(HEAD), expected[EMBEDDING])
    assert not torch.equal(expected[EMBEDDING], start[EMBEDDING])
    assert_same_tensors(read_tensors("out"), {NORM: frozen} | expected)


@pytest.mark.parametrize(
    "name, lost",
    [
        ("zero2-bf16", "bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt"),
        ("zero1-fp32", "zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        ("zero1-fp32", "mp_rank_00_model_states.pt"),
        ("zero3-fp32", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("zero3-fp32", "zero_pp_rank_1_mp_rank_00_optim_states.pt"),
    ],
)
def test_a_lost_zero_file_is_named(runs, name, lost):
    shutil.copytree(runs / name / "save", "save", ignore=shutil.ignore_patterns(lost))
    assert f"lacks {lost}" in refused("convert", "save", "-o", "out")


def test_without_optimizer_files_only_stages_1_and_2_have_weights(runs):
    for name in ("zero2-bf16", "zero3-bf16"):
        shutil.copytree(runs / name / "save", name, ignore=shutil.ignore_patterns("*optim_states.pt"))
    assert "optim_states.pt" in refused("convert", "zero3-bf16", "-o", "out")
    assert "not the masters" in succeeds("convert", "zero2-bf16", "-o", "out").err
    masters = torch.load(runs / "zero2-bf16" / "seen.pt")
    assert torch.equal(read_tensors("out")[EMBEDDING], masters[EMBEDDING].bfloat16())


@pytest.mark.parametrize(
    "source, stray, message",
    [
        ("zero2-fp32", "zero_pp_rank_2_mp_rank_00_optim_states.pt", "older save"),
        ("zero3-fp32", "zero_pp_rank_1_mp_rank_00_optim_states.pt", "do not fit together"),
        ("zero2-fp32", "mp_rank_01_model_states.pt", "tensor or expert parallelism"),
        ("zero2-fp32", "layer_0_expert_0_mp_rank_00_model_states.pt", "experts"),
    ],
)
def test_files_that_do_not_belong_are_refused(runs, source, stray, message):
    shutil.copytree(runs / "zero2-fp32" / "save", "save")
    original = runs / source / "save/global_step1/zero_pp_rank_1_mp_rank_00_optim_states.pt"
    shutil.copy(original, f"save/global_step1/{stray}")
    assert message in refused("convert", "save", "-o", "out")


@pytest.mark.parametrize("job", ["1", "2", "2-file", "3"])
def test_excluded_frozen_tensors_are_named(runs, job):
    save, model = runs / f"no-frozen-{job}" / "save", runs / f"no-frozen-{job}" / "model"
    assert NORM in succeeds("convert", save, "--config", model, "-o", "out").err
    assert ("exclude_frozen_parameters" in succeeds("convert", save, "-o", "bare").err) == (job != "1")


def test_exclusion_shows_without_optimizer_files(runs):
    shutil.copytree(runs / "no-frozen-2" / "save", "save", ignore=shutil.ignore_patterns("*optim_states.pt"))
    assert "exclude_frozen_parameters" in succeeds("convert", "save", "-o", "out").err


def test_an_excluded_embedding_is_taken_from_its_tied_head(runs):
    save, model = runs / "no-embedding" / "save", runs / "no-embedding" / "model"
    assert not succeeds("convert", save, "--config", model, "-o", "out").err
    assert torch.equal(read_tensors("out")[EMBEDDING], read_tensors(model)[EMBEDDING])


def test_another_models_config_is_noticed(runs):
    write_model("other", "llama", intermediate_size=64)
    assert "gate_proj" in refused("convert", runs / "zero3-fp32" / "save", "--config", "other", "-o", "out")


def test_gathered_weights_beside_a_save_win(runs):
    shutil.copytree(runs / "zero2-fp32" / "save", "checkpoint")
    shutil.copytree(runs / "zero2-fp32" / "model", "checkpoint", dirs_exist_ok=True)
    assert "global_step1/" in succeeds("convert", "checkpoint", "-o", "out").out
    assert_same_tensors(read_tensors("out"), read_tensors("checkpoint"))
    succeeds("convert", "checkpoint/global_step1", "-o", "masters")
    assert torch.equal(read_tensors("masters")[EMBEDDING], torch.load(runs / "zero2-fp32" / "seen.pt")[EMBEDDING])
    assert Path("masters/config.json").exists()


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_merges_to_the_unmerged_logits(runs, name):
    save, model, seen = runs / name / "save", runs / name / "model", torch.load(runs / name / "seen.pt")
    assert (logits(model, seen["ids"]) - seen["logits"]).abs().max() > 0.05
    assert "--alpha" in refused("merge-adapter", save, "--base", model, "-o", "out")
    assert not succeeds("merge-adapter", save, "--base", model, "--alpha", 5, "-o", "out").err
    torch.testing.assert_close(logits("out", seen["ids"]), seen["logits"], atol=1e-5, rtol=0)
    shutil.copytree(save, "checkpoint")
    shutil.copy(runs / name / "adapter_config.json", "checkpoint")
    assert not succeeds("merge-adapter", "checkpoint/global_step1", "-o", "configured").err
    assert_same_tensors(read_tensors("configured"), read_tensors("out"))
