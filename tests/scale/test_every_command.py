"""Each writing command streams, resumes, and has files that survive the journey to a Ray worker."""

import pickle
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.adapters import write_lora
from support.cli import cli, succeeds
from support.jobs import without_record
from support.merging import write_recipe
from support.models import QUERY, read_files
from weightsmith.engine import tasks
from weightsmith.engine.publish import DiskStage

COMMANDS = [
    ("calc", "a - b", "a=org/chat", "b=org/base"),
    ("merge-adapter", "lora"),
    ("delta", "make", "org/base", "org/chat"),
    ("delta", "make", "org/base", "org/chat", "--format", "additive"),
    ("delta", "apply", "org/base", "org/delta"),
    ("resize-vocab", "org/base", "--add-token", "<new>"),
    ("convert", "org/base", "--to", "deepspeed", "--tp", 2),
    ("convert", "org/base", "--to", "paddle"),
    ("merge", "recipe.yml"),
    ("average", "org/base", "org/chat+lora"),
    ("edit", "org/base", "--layers", "1,0,1"),
    ("combine-adapters", "lora", "lora", "--rank", 1),
    ("moe", "moe.yml"),
    *(
        ("transplant-tokenizer", "org/base", "--donor", "org/donor", "--method", m)
        for m in ("affine", "omp", "subword")
    ),
    ("extract-adapter", "org/chat", "--base", "org/base", "--rank", 2),
]


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: " ".join(map(str, command)))
def test_streamed_pickled_and_resumed(command, hub, models, monkeypatch, tmp_path_factory):
    write_lora("lora", {QUERY.removesuffix(".weight"): (64, 64)}, base_model_name_or_path="org/base")
    tuned = [{"model": f"org/{name}", "parameters": {"weight": 0.5, "density": 0.5}} for name in ("chat", "subject")]
    write_recipe({"merge_method": "dare_ties", "base_model": "org/base", "models": tuned})
    if "org/delta" in command:
        succeeds("delta", "make", "base", "chat", "-o", "delta")
    experts = [{"source_model": f"org/{n}", "positive_prompts": [n[0]], "noise_scale": 0.01} for n in ("chat", "base")]
    write_recipe({"base_model": "org/base", "gate_mode": "cheap_embed", "experts": experts}, "moe.yml")
    if "org/donor" in command:
        tokenizer = Path(shutil.copytree("chat", "donor"), "tokenizer.json")
        tokenizer.write_text(tokenizer.read_text().replace('"e"', '"ab"'))
    command = *command, "--max-shard-size", "400kB"
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_CACHE", str(tmp_path_factory.mktemp("downloads")))
        succeeds(*command, "-o", "plain")

    written, write_file = [], tasks.write_file

    def elsewhere(file, stage, count, evaluator):
        written.append(file.name)
        return write_file(*pickle.loads(pickle.dumps((file, stage))), count, evaluator)

    def interrupt(stage):
        raise KeyboardInterrupt

    monkeypatch.setattr(tasks, "write_file", elsewhere)
    with monkeypatch.context() as patch:
        patch.setattr(DiskStage, "publish", interrupt)
        assert cli(*command, "-o", "out", "--stream", "--resume").status == 130
    succeeds(*command, "-o", "out", "--stream", "--resume")
    assert read_files("out") == read_files("plain")
    assert sorted(written) == sorted(without_record(read_files("out")))
    assert not [path for path in Path(hub.cache).rglob("*") if path.suffix in (".safetensors", ".wsdelta")]


def test_a_run_on_the_hub_or_in_a_bucket(hub, bucket, models):
    for step, name in ((900, "base"), (1000, "chat"), (80, "subject")):
        shutil.copytree(name, f"run/checkpoint-{step}")
    bucket.upload(*Path("run").iterdir())
    succeeds("average", "chat", "base", "-o", "expected")
    for run in ("org/run@main", f"{bucket.url}/run"):
        succeeds("average", run, "--last", 2, "--stream", "-o", "out", "--overwrite")
        assert read_files("out")["model.safetensors"] == read_files("expected")["model.safetensors"]


def test_a_result_without_a_config_says_how_to_add_one(models):
    Path("alone.safetensors").write_bytes(Path("base/model.safetensors").read_bytes())
    assert "--config MODEL" in succeeds("calc", "2*a", "a=alone.safetensors", "-o", "bare").err
    assert not succeeds("convert", "bare", "--config", "base", "-o", "out").err
    assert Path("out/config.json").read_bytes() == Path("base/config.json").read_bytes()
