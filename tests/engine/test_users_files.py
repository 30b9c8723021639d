"""`--overwrite` and `--resume` touch only what is ours, and a finished result is never thrown away."""

import json
import os
import shutil
from pathlib import Path

import pytest
import xxhash

import weightsmith as ws
from support.arrays import QUERY, assert_holds, read_folder, write_model
from support.cli import cli, refused, succeeds
from weightsmith.engine import hashes
from weightsmith.engine.publish import DiskStage

FIRST, SECOND = ("convert", "a", "-o", "out"), ("convert", "b", "-o", "out", "--overwrite")
MERGE = "merge", "recipe.yml", "-o", "out", "--overwrite"
STAGED = Path(".out.weightsmith/new")


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder):
    recipe = {"merge_method": "linear", "models": [{"model": name, "parameters": {"weight": 1}} for name in "ab"]}
    Path("recipe.yml").write_text(json.dumps(recipe))
    return {name: write_model(name, seed) for seed, name in enumerate("abc")}


def assert_refused_for(name, *command):
    before = read_folder("out")
    assert name in refused(*command)
    assert read_folder("out") == before


def forget_hashes():
    """Leave the record as the first release wrote it."""
    record = json.loads(Path("out/weightsmith.json").read_text())
    del record["file_hashes"]
    Path("out/weightsmith.json").write_text(json.dumps(record))


@pytest.mark.parametrize("name", ["ds_config.json", "generation_config.json", "pytorch_model.bin", "README.md"])
@pytest.mark.parametrize("has_hashes", [True, False])
def test_a_file_added_to_a_result_is_neither_deleted_nor_replaced(name, has_hashes):
    succeeds(*FIRST, "--no-write-model-card")
    if not has_hashes:
        forget_hashes()
    Path("out", name).write_text("{}")
    assert_refused_for(name, *MERGE)
    os.remove(f"out/{name}")
    succeeds(*MERGE)


@pytest.mark.parametrize("name", ["ds_config.json", "README.md"])
def test_the_same_holds_beside_a_model_that_we_did_not_write(name):
    shutil.copytree("c", "out")
    Path("out", name).write_text("{}")
    assert_refused_for(name, *MERGE)


def test_a_file_that_would_be_written_again_with_the_same_bytes_is_no_obstacle(models):
    succeeds(*FIRST)
    for folder in ("b", "out"):
        Path(folder, "LICENSE").write_text("terms")
    succeeds(*SECOND)
    assert_holds("out", models["b"])


@pytest.mark.parametrize("name", ["README.md", "mergekit_config.yml", "config.json", "model.safetensors"])
def test_an_edited_file_is_not_replaced(name):
    succeeds(*MERGE)
    succeeds(*MERGE)
    data = bytearray(Path("out", name).read_bytes())
    data[len(data) // 2] ^= 1
    Path("out", name).write_bytes(data)
    assert_refused_for(f"changed since they were written, so --overwrite will not replace it: {name}", *MERGE)
    os.remove(f"out/{name}")
    succeeds(*MERGE)


def test_the_hashes_are_as_documented_and_notice_retrained_weights(monkeypatch):
    monkeypatch.setattr(hashes, "LARGEST_WHOLE", 5000)
    succeeds(*FIRST)
    config, weights = (Path("out", name).read_bytes() for name in ("config.json", "model.safetensors"))
    samples = b"".join(weights[(len(weights) - 4096) * index // 63 :][:4096] for index in range(64))
    assert json.loads(Path("out/weightsmith.json").read_text())["file_hashes"].items() > {
        ("config.json", xxhash.xxh3_128_hexdigest(len(config).to_bytes(8, "little") + config)),
        ("model.safetensors", xxhash.xxh3_128_hexdigest(len(weights).to_bytes(8, "little") + samples)),
    }
    shutil.copy("c/model.safetensors", "out")
    assert_refused_for("model.safetensors", *SECOND)


def test_lost_and_found_stays(models):
    succeeds(*FIRST, "--max-shard-size", "4kB")
    os.mkdir("out/lost+found")
    Path("out/lost+found/#12").write_text("recovered")
    succeeds(*SECOND)
    assert Path("out/lost+found/#12").read_text() == "recovered"
    assert_holds("out", models["b"])


def test_what_an_operating_system_puts_beside_files_is_ignored(models):
    succeeds(*FIRST)
    for name in ("._model.safetensors", "._weightsmith.json", ".DS_Store", "desktop.ini"):
        Path("out", name).write_bytes(b"\0\5\26\7")
    succeeds(*SECOND)
    assert_holds("out", models["b"])


@pytest.mark.parametrize("options", [[], ["--overwrite"]])
@pytest.mark.parametrize("newcomer", [None, "a model", "another result"])
def test_resuming_takes_only_this_jobs_files_for_its_result(models, monkeypatch, newcomer, options):
    def die(stage):
        raise KeyboardInterrupt

    succeeds(*FIRST)
    with monkeypatch.context() as patch:
        patch.setattr(DiskStage, "_finish", die)  # just after the last rename
        assert cli(*SECOND).status == 130
    again = "convert", "b", "-o", "out", "--resume", *options
    if not newcomer:
        assert "that is now done" in succeeds(*again).err
        assert_holds("out", models["b"])
        return
    succeeds("convert", "c", "-o", "result")
    shutil.rmtree("out")
    shutil.copytree("c" if newcomer == "a model" else "result", "out")
    outcome = cli(*again)
    assert outcome.status == 2 and "other files have been put there" in outcome.err and "now done" not in outcome.err
    assert_holds("out", models["c"])
    succeeds(*SECOND, "--resume")
    assert_holds("out", models["b"])


@pytest.mark.parametrize("sync", [True, False])
def test_a_finished_result_is_kept_if_a_file_was_put_in_its_way(models, sync):
    def intrude(done, total):
        Path("out").mkdir(exist_ok=True)
        Path("out/notes.txt").write_text("mine")

    with pytest.raises(ws.WeightsmithError, match="is not empty") as refusal:
        ws.open("a").save("out", progress=intrude, sync=sync)
    assert f"kept in {STAGED.resolve()}" in str(refusal.value) and ("resume" in str(refusal.value)) == sync
    assert "not empty" in refused("convert", "b", "-o", "out")  # which must not tidy it away
    assert_holds(STAGED, models["a"])
    assert read_folder("out") == {"notes.txt": b"mine"}
    inode = (STAGED / "model.safetensors").stat().st_ino
    os.remove("out/notes.txt")
    ws.open("a").save("out", resume=True)
    assert_holds("out", models["a"])
    assert not sync or Path("out/model.safetensors").stat().st_ino == inode


@pytest.mark.parametrize("change", ["saved again", "replaced", "removed"])
def test_an_input_that_changes_after_it_is_opened_is_not_read(change):
    os.utime("a/model.safetensors", ns=(1, 1))  # a coarse clock could give both saves one time
    model = ws.open("a")
    if change == "saved again":
        Path("a/model.safetensors").write_bytes(Path("b/model.safetensors").read_bytes())
    elif change == "replaced":
        os.replace("b/model.safetensors", "a/model.safetensors")
    else:
        os.remove("a/model.safetensors")
    for use in (model[QUERY].read, lambda: ws.diff(model, "c"), lambda: model.save("out")):
        with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
            use()
