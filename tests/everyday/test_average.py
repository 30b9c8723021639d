"""`average`, against float64 and against torch's own moving average."""

import os
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import weightsmith as ws
from support.adapters import adapted, lora, write_lora
from support.cli import refused, succeeds
from support.models import (
    NORM,
    QUERY,
    assert_rounded_once,
    assert_same_tensors,
    load_model,
    read_json,
    read_tensors,
    write_llama,
    write_tensors,
)
from weightsmith.formats.runs import read_steps

STEPS = (50, 500, 1000, 1500)  # in the order of their names, 1000 comes first


def write_run(pattern="checkpoint-{}", **options):
    return [write_llama(f"run/{pattern.format(step)}", step, config={"step": step}, **options) for step in STEPS]


def assert_mean(folder, models, weights):
    for name, actual in read_tensors(folder).items():
        exact = sum(weight * model[name].double() for weight, model in zip(weights, models, strict=True))
        assert_rounded_once(actual, exact / sum(weights), scale=2)


@pytest.mark.parametrize("pattern", ["checkpoint-{}", "global_step_{}", "global_step{}", "step-{}"])
def test_a_run_is_ordered_by_step(pattern):
    models = write_run(pattern, dtype=torch.bfloat16)
    write_llama("run", 9), os.makedirs("run/logs/checkpoint-7")  # the final model, and no checkpoint
    succeeds("average", "run", "--last", 3, "-o", "out", "--no-sync")
    assert_mean("out", models[1:], [1, 1, 1])
    assert read_json("out/config.json")["step"] == 1500


def test_it_agrees_with_calc_and_transformers_loads_it():
    write_llama("a", tied=True), write_llama("b", 1, tied=True)
    succeeds("average", "a", "b", "--weight", 3, "--weight", 1, "--exclude", NORM, "-o", "short", "--no-sync")
    succeeds("calc", "0.75*a + 0.25*b", "a=a", "b=b", "--exclude", NORM, "-o", "long", "--no-sync")
    assert_same_tensors(load_model("short").state_dict(), load_model("long").state_dict())
    assert read_json("short/weightsmith.json")["history"]["operation"] == "average"


@pytest.mark.parametrize("given", [["run"], sorted(f"run/checkpoint-{step}/" for step in STEPS)], ids=["run", "glob"])
def test_the_moving_average_is_torchs(given):
    write_run()
    modules = [load_model(f"run/checkpoint-{step}", dtype=torch.float64) for step in STEPS]
    oracle = torch.optim.swa_utils.AveragedModel(modules[0], avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.6))
    for module in modules:
        oracle.update_parameters(module)
    assert not succeeds("average", *given, "--ema", 0.6, "-o", "out", "--no-sync").err
    for name, actual in read_tensors("out").items():
        assert_rounded_once(actual, oracle.module.state_dict()[name], scale=2)
    assert "oldest checkpoint makes 100%" in succeeds("average", *given, "--ema", 0.999, "-o", "x", "--dry-run").err


def test_weights_stay_with_their_checkpoints():
    models = write_run()
    ws.average("run/checkpoint-1000", "run/checkpoint-500", weights=[1, 4]).save("named", sync=False)
    ws.average("run", last=2, weights=[1, 4]).save("latest", sync=False)
    assert_mean("named", models[1:3], [4, 1])
    assert_mean("latest", models[2:], [1, 4])


@pytest.mark.parametrize("target", [{"to": "deepspeed", "tp": 2}, {"to": "paddle"}], ids=lambda target: target["to"])
def test_checkpoints_in_other_formats(target):
    models = [write_llama(name, seed) for seed, name in enumerate("ab")]
    for step, name in enumerate("ab"):
        ws.convert(name, **target).save(f"run/checkpoint-{step}", sync=False)
    ws.convert(ws.average("run")).save("out", sync=False)
    assert_mean("out", models, [1, 1])


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_one_model_of_each_distributed_checkpoint():
    models = [write_llama(name, seed) for seed, name in enumerate("abc")]
    for step in (0, 1):
        dcp.save({"student": models[step], "teacher": models[2]}, checkpoint_id=f"run/step-{step}", no_dist=True)
    succeeds("average", "run#student", "--config", "a", "-o", "out", "--no-sync")
    assert_mean("out", models[:2], [1, 1])
    load_model("out")


def test_adapters_are_averaged_as_updates():
    base, module = write_llama("base"), QUERY.removesuffix(".weight")
    updates = [write_lora(f"run/checkpoint-{step}", {module: (16, 16)}, step)[module] for step in STEPS]
    succeeds("average", "run", "-o", "mean", "--no-sync")
    merged = ws.open("base+mean").state_dict()[QUERY]
    torch.testing.assert_close(merged.double(), base[QUERY].double() + sum(updates) / 4, rtol=0, atol=1e-6)
    assert "BASE+ADAPTER" in refused("average", "base", "mean", "-o", "out")


def test_adapters_that_were_saved_with_their_base():
    write_llama("base")
    for step in (1, 2):
        trained = adapted(load_model("base"), lora(["q_proj"]), step)
        trained.save_pretrained(f"alone/checkpoint-{step}")
        shutil.copytree("base", folder := f"run/checkpoint-{step}")
        write_tensors(folder, trained.get_base_model().state_dict())
        shutil.copy(f"alone/checkpoint-{step}/adapter_config.json", folder)
    assert len(ws.average("run").save("out", sync=False).warnings) == 2  # for each checkpoint's base
    assert_same_tensors(read_tensors("out"), ws.average("alone").state_dict())


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("run --last 9", "from 2 to the 4 checkpoints"),
        ("run --ema 1", "between 0 and 1"),
        ("run --ema 0.5 --weight 1", "--ema decides the weights, so it cannot go with --weight"),
        ("run --weight 1", "each of the 4 models, not 1"),
        ("run --last 2 --weight 1 --weight -1", "sum to 0"),
        ("run/checkpoint-50", "no folders such as checkpoint-500"),
    ],
)
def test_refusals(arguments, message):
    write_run()
    assert message in refused("average", *arguments.split(), "-o", "out")


@pytest.mark.parametrize(
    "locations, steps",
    [
        (["org/m/checkpoint-20@dev", "org/m/checkpoint-3@dev"], [20, 3]),
        (["r/global_step_20/actor", "r/global_step_3/actor"], [20, 3]),
        (["base+r/checkpoint-20", "base+r/checkpoint-3"], [20, 3]),
        (["./r/checkpoint-20/", "r/checkpoint-3"], [20, 3]),
        (["r/step-20.safetensors", "r/step-3.safetensors"], [20, 3]),
        (["a/checkpoint-20", "b/checkpoint-3"], None),
        (["misstep-2", "misstep-1"], None),
    ],
)
def test_only_checkpoints_of_one_run_are_sorted(locations, steps):
    assert read_steps(locations) == steps


def test_an_order_that_the_shell_made_of_other_names_gets_a_warning():
    for number in (9, 10, 11):
        write_llama(f"epoch_{number}", number)
    for order, count in {(10, 11, 9): 1, (9, 10, 11): 0}.items():
        assert len(ws.average(*(f"epoch_{n}" for n in order), last=2).save("out", dry_run=True).warnings) == count


def test_layers_that_only_the_first_model_has_get_a_warning():
    write_llama("deep", layers=3), write_llama("shallow", 1)
    for command in (("average", "deep", "shallow"), ("calc", "(a + b)/2", "a=deep", "b=shallow")):
        assert "so as in deep: model.layers.2." in succeeds(*command, "-o", "out", "--dry-run").err


def test_float32_is_not_called_wasteful_where_bfloat16_would_lose_the_update():
    first, other = write_llama("first"), write_llama("far", 1)
    write_llama("near", extra={name: tensor + 1e-3 * other[name] for name, tensor in first.items()})
    for name, is_lost in (("near", True), ("far", False)):
        command = "average", "first", name, "-o", "out", "--overwrite", "--no-sync"
        assert ("survived rounding" in succeeds(*command, "--dtype", "bfloat16").err) == is_lost
        assert ("would halve their size" in succeeds(*command).out) != is_lost
