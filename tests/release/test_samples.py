"""What a release stored still opens whole. scripts/make_release_samples.py writes the samples."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

import weightsmith as ws
from support import FIXTURES
from support.cli import refused, succeeds
from support.jobs import without_record
from support.models import assert_same_tensors, read_files, read_json, read_tensors
from support.pins import RELEASE, describe_file, find_breaks

KINDS = {
    **dict.fromkeys(("exact", "exact-sharded"), "exact delta"),
    **dict.fromkeys(("additive", "calculated", "calculated.safetensors"), "delta"),
    **dict.fromkeys(("nested", "pipeline", "custom-pipeline", "merged"), "weights"),
}


@pytest.fixture(autouse=True, params=[path.name for path in RELEASE.iterdir() if path.is_dir()])
def among_the_samples(request, in_a_scratch_folder):
    shutil.copytree(RELEASE / request.param, ".", dirs_exist_ok=True)


def read_record(sample):
    if Path(sample).is_dir():
        return read_json(f"{sample}/weightsmith.json")
    with safe_open(sample, "pt") as file:
        return json.loads(file.metadata()["weightsmith"])


def describe_folder(folder):
    return {name: describe_file(Path(folder, name)) for name in without_record(read_files(folder))}


@pytest.mark.parametrize("sample", KINDS)
def test_it_is_known_by_its_record(sample):
    found = succeeds("inspect", sample, "--json").json
    assert ws.open(sample).kind == found["kind"] == KINDS[sample]
    assert not find_breaks(read_record(sample), found["record"])
    assert found["problems"] == []


@pytest.mark.parametrize("delta", ["exact", "exact/delta.wsdelta", "exact-sharded", "additive", "calculated"])
def test_a_delta_restores_the_weights_and_the_side_files(delta):
    succeeds("delta", "apply", "base", delta, "-o", "out")
    assert describe_folder("out") == describe_folder("chat")


def test_a_delta_with_every_feature_restores_its_target():
    folder = FIXTURES / "delta/v1"
    ws.apply_delta(folder / "base.safetensors", folder / "delta.wsdelta").save("out")
    assert_same_tensors(read_tensors("out"), read_tensors(folder / "target"))


@pytest.mark.parametrize("delta", ["exact", "exact-sharded", "additive"])
def test_a_deltas_hashes_still_find_a_wrong_base(delta):
    ws.merge_adapter("base", "lora").save("wrong")
    assert "down_proj" in (message := refused("delta", "apply", "wrong", delta, "-o", "out")) or "q_proj" in message


@pytest.mark.parametrize("delta", ["additive", "calculated"])
def test_an_additive_delta_is_a_term(delta):
    (ws.open("base") + ws.open(delta)).save("out")
    assert_same_tensors(read_tensors("out"), read_tensors("chat"))


def test_a_single_file_keeps_its_whole_rows():
    ws.calc("base + delta / 2", {"base": "base", "delta": "calculated"}).save("expected")
    ws.calc("base + delta / 2", {"base": "chat", "delta": "calculated.safetensors"}).save("out")
    name, rows = "lm_head.weight", read_record("calculated.safetensors")["metadata"]["whole_rows"]
    assert rows and torch.equal(read_tensors("out")[name][rows], read_tensors("expected")[name][rows])


def test_a_nested_history_is_handed_on():
    earlier = read_record("nested")["history"]
    report = ws.merge_adapter("nested", "lora").save("out")
    inputs = read_record("out")["history"]["inputs"]
    assert inputs["base"]["history"] == earlier and "history" in earlier["inputs"]["base"]
    # The adapter is known by its fingerprint, so merging it a second time gets a warning.
    assert any("already" in note.text for note in report.warnings)
    assert not ws.merge_adapter("base", "lora").save("once").warnings


@pytest.mark.parametrize("sample", ["pipeline", "custom-pipeline"])
def test_a_pipeline_checkpoint_gives_its_model_back(sample):
    succeeds("convert", sample, "-o", "out")
    assert_same_tensors(read_tensors("out"), read_tensors("base"))
    succeeds("convert", "out", "--to", "deepspeed", "--tp", 2, "--pp", 2 if sample == "pipeline" else 1, "-o", "again")
    assert describe_folder("again") == describe_folder(sample)


def test_a_layout_file_reads_a_checkpoint_that_has_no_record():
    Path("custom-pipeline/weightsmith.json").unlink()
    ws.open("custom-pipeline", layout="layout.yaml").save("out")
    assert_same_tensors(read_tensors("out"), read_tensors("base"))


@pytest.mark.parametrize("recipe", ["recipe.yml", "merged/mergekit_config.yml", "from-the-card.yml"])
def test_a_recipe_gives_its_model_again(recipe):
    card = Path("merged/README.md").read_text("utf-8")
    Path("from-the-card.yml").write_text(card.split("```yaml\n")[1].split("```")[0], encoding="utf-8")
    succeeds("merge", recipe, "-o", "out")
    assert describe_folder("out") == describe_folder("merged")


@pytest.mark.parametrize("sample", [sample for sample in KINDS if "." not in sample])
def test_overwrite_knows_its_files(sample):
    succeeds("convert", "base", "-o", sample, "--overwrite")
    assert describe_folder(sample) == describe_folder("base")
