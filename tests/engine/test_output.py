"""The output appears whole or not at all, and nothing else is lost."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import weightsmith as ws
from support.cli import cli, refused, succeeds
from support.jobs import without_record
from support.models import (
    NORM,
    QUERY,
    assert_same_tensors,
    load_model,
    read_files,
    read_json,
    read_tensors,
    write_llama,
)
from weightsmith.storage.sink import FileSink
from weightsmith.tensors.tensor import TILE

AVERAGE = ("calc", "(a + b)/2", "a=a", "b=b")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks or signals")


@pytest.fixture(autouse=True)
def inputs(in_a_scratch_folder):
    return write_llama("a", 1), write_llama("b", 2)


def average():
    return (ws.open("a") + ws.open("b")) / 2


@pytest.mark.parametrize(("output", "relation"), [("a", "is"), ("b/../b", "is"), (".", "contains"), ("a/x/y", "lies")])
def test_output_overlapping_an_input(output, relation):
    before = read_files(".")
    assert f" {relation} " in refused(*AVERAGE, "-o", output, "--overwrite")
    assert read_files(".") == before


@posix_only
def test_overlap_through_symlinks():
    os.symlink("a", "link")
    assert "is the input" in refused(*AVERAGE, "-o", "link", "--overwrite")
    assert "lies inside" in refused(*AVERAGE, "-o", "link/out")
    write_llama("blobs", 3)
    os.remove("b/model.safetensors")
    os.symlink("../blobs/model.safetensors", "b/model.safetensors")
    assert "contains the input" in refused(*AVERAGE, "-o", "blobs", "--overwrite")


def test_an_input_file_is_not_overwritten():
    shutil.copy("a/model.safetensors", "w.safetensors")
    assert "is the input" in refused("calc", "2*a - b", "a=w.safetensors", "b=b", "-o", "w.safetensors", "--overwrite")


def test_overwrite_replaces_a_model_and_leaves_no_old_shard():
    succeeds(*AVERAGE, "-o", "out", "--max-shard-size", "4kB")
    assert len(list(Path("out").glob("*.safetensors"))) > 2
    sharded = read_tensors("out")
    load_model("out")
    assert "is not empty" in refused(*AVERAGE, "-o", "out")
    succeeds(*AVERAGE, "-o", "out", "--overwrite")
    assert [path.name for path in Path("out").glob("model*")] == ["model.safetensors"]
    assert_same_tensors(read_tensors("out"), sharded)
    assert sorted(os.listdir()) == ["a", "b", "out"]


def test_overwrite_keeps_the_old_model_until_the_new_one_is_whole(inputs):
    write_llama("out", 3)
    before = read_files("out")
    write_llama("b", 2, extra={QUERY: torch.full_like(inputs[1][QUERY], torch.nan)})
    assert QUERY in refused(*AVERAGE, "-o", "out", "--overwrite")
    assert read_files("out") == before


@pytest.mark.parametrize("stranger", [".git/HEAD", "checkpoint-10/model.safetensors", "notes.txt"])
def test_overwrite_refuses_what_we_would_not_write(stranger):
    write_llama("out", 3)
    Path("out", stranger).parent.mkdir(exist_ok=True)
    Path("out", stranger).write_text("precious")
    assert stranger.split("/")[0] in refused(*AVERAGE, "-o", "out", "--overwrite")
    assert Path("out", stranger).read_text() == "precious"


def test_overwrite_refuses_what_is_not_a_model():
    os.mkdir("out")
    Path("out/config.json").write_text("{}")
    assert "does not hold a model" in refused(*AVERAGE, "-o", "out", "--overwrite")
    Path("file").write_text("text")
    assert "is a file" in refused(*AVERAGE, "-o", "file", "--overwrite")


def test_empty_folder_missing_parents_and_working_folder(monkeypatch):
    os.mkdir("empty")
    succeeds(*AVERAGE, "-o", "empty")
    succeeds(*AVERAGE, "-o", "x/y/z")
    assert read_files("empty") == read_files("x/y/z")
    expected, model = read_files("empty"), average()
    os.mkdir("here")
    monkeypatch.chdir("here")
    model.save(".")
    assert read_files(".")["model.safetensors"] == expected["model.safetensors"]
    assert read_files(".").keys() == expected.keys()


@pytest.fixture
def mount_point(monkeypatch):
    """`out` acts as one: it cannot be renamed, and nothing can be renamed into it or out of it."""
    os.mkdir("out")
    top, moves = Path("out").resolve(), []

    def guarded(move):
        def across(source, target):
            source, target = Path(source).resolve(), Path(target).resolve()
            if top in (source, target) or source.is_relative_to(top) != target.is_relative_to(top):
                raise OSError(errno.EXDEV, "Invalid cross-device link")
            moves.extend([target.name] if target.parent == top else [])
            return move(source, target)

        return across

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, guarded(getattr(Path, name)))
    return moves


def test_a_mount_point_is_filled_file_by_file_with_the_config_last(mount_point):
    os.mkdir("out/lost+found")
    succeeds(*AVERAGE, "-o", "out", "--max-shard-size", "4kB")
    assert mount_point[-1] == "config.json"
    assert mount_point.index("model.safetensors.index.json") > max(i for i, n in enumerate(mount_point) if "-of-" in n)
    succeeds(*AVERAGE, "-o", "out", "--overwrite")
    assert {*os.listdir("out")} == {*os.listdir("a"), "README.md", "weightsmith.json", "lost+found"}
    load_model("out")


def test_too_little_disk_is_refused_with_both_sizes(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1500))
    message = refused(*AVERAGE, "-o", "deep/out")
    assert "needs 20.1 kB" in message and "1.5 kB free" in message


def test_a_disk_that_fills_midway_is_cleaned_up(monkeypatch):
    write, budget = FileSink.write, iter(range(5, -99, -1))

    def failing(sink, data):
        if next(budget) < 0:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(sink, data)

    monkeypatch.setattr(FileSink, "write", failing)
    assert "disk filled up" in refused(*AVERAGE, "-o", "out")


def test_ctrl_c_leaves_nothing(monkeypatch):
    def interrupted(sink, data):
        raise KeyboardInterrupt

    monkeypatch.setattr(FileSink, "write", interrupted)
    assert cli(*AVERAGE, "-o", "out").status == 130
    assert sorted(os.listdir()) == ["a", "b"]


def test_a_second_run_is_refused_and_nothing_shows_until_the_end():
    messages = []

    def meanwhile(done, total):
        assert not Path("out").exists()
        if not messages:
            messages.append(refused(*AVERAGE, "-o", "out"))

    average().save("out", progress=meanwhile)
    assert "Another run is writing" in messages[0]
    load_model("out")


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("moment", ["while writing", "between the two renames"])
def test_kill_9(moment):
    write_llama("out", 3)
    old = read_files("out")
    program = f"""
import os, pathlib, weightsmith as ws
def die(*_): os.kill(os.getpid(), 9)
rename = pathlib.Path.rename
pathlib.Path.rename = lambda path, to: die() if pathlib.Path(to).name == "out" else rename(path, to)
progress = lambda done, total: {moment == "while writing"} and done > total / 2 and die()
ws.open("a").save("out", overwrite=True, progress=progress)
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert read_files("out") == (old if moment == "while writing" else {})
    assert cli(*AVERAGE, "-o", "out").status == 2  # the old model, or the finished new one, is in the way
    assert_same_tensors(read_tensors("out"), write_llama("expected", 3 if moment == "while writing" else 1))
    assert sorted(os.listdir()) == ["a", "b", "expected", "out"]


def test_an_input_that_changes_during_the_run_is_noticed():
    model = average()
    write_llama("b", 3)
    os.utime("b/model.safetensors", ns=(1, 1))
    with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
        model.save("out")
    assert not Path("out").exists()


def test_everything_is_synced_before_it_is_published(monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, Path("out").exists())))
    succeeds(*AVERAGE, "-o", "unsynced", "--no-sync")
    assert not synced
    succeeds(*AVERAGE, "-o", "out")
    assert {(path.stat().st_ino, False) for path in Path("out").iterdir()} <= set(synced)


def test_a_folder_named_like_a_file_of_another_format_gets_a_warning():
    assert "is a folder" in succeeds(*AVERAGE, "-o", "model.onnx").err
    assert "is a folder" not in succeeds(*AVERAGE, "-o", "model-v1.5").err


def test_dry_run_writes_nothing_and_foretells_the_files():
    planned = succeeds(*AVERAGE, "-o", "out", "--dry-run", "--json").json
    assert not Path("out").exists() and planned["dry_run"]
    succeeds(*AVERAGE, "-o", "out")
    sizes = {name: len(data) for name, data in without_record(read_files("out")).items()}
    assert planned["files"] == sizes


def test_bytes_do_not_depend_on_the_threads():
    for seed, name in enumerate("ab"):  # large enough for several tiles
        write_llama(name, seed, dtype=torch.bfloat16, extra={"big": torch.randn(TILE // 300, 1111).bfloat16()})
    for threads in (1, 2, 7):
        succeeds("calc", "0.3*a + 0.7*b", "a=a", "b=b", "-o", f"out{threads}", "--threads", threads)
    assert read_files("out1") == read_files("out2") == read_files("out7")


def test_one_file_as_output():
    outcome = succeeds(*AVERAGE, "-o", "out.safetensors")
    assert "not written" in outcome.out and "config.json" in outcome.out
    succeeds(*AVERAGE, "-o", "folder")
    assert_same_tensors(read_tensors("out.safetensors"), read_tensors("folder"))
    assert "exists" in refused(*AVERAGE, "-o", "out.safetensors")
    succeeds("calc", "a - b", "a=a", "b=b", "-o", "out.safetensors", "--overwrite")
    assert ws.open("out.safetensors").kind == "delta"


def test_the_record_tells_the_story_without_local_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    Path("a/optimizer.pt").touch()
    succeeds("calc", "(a + b)/2", f"a={tmp_path / 'a'}", f"b={tmp_path / 'b'}", "-o", "first", "--exclude", NORM)
    succeeds("calc", "2*m - b", f"m={tmp_path / 'first'}", "b=b", "-o", "second")
    record = read_json("first/weightsmith.json")
    assert (record["format_version"], record["kind"]) == (1, "weights")
    assert record["history"]["parameters"]["coefficients"] == {"a": 0.5, "b": 0.5}
    assert (record["tensors"]["computed"], record["tensors"]["copied"]) == (20, 1)
    assert {"text": "excluded, so as in a", "names": [NORM], "warning": False} in record["notes"]
    first, later = record["history"]["inputs"], read_json("second/weightsmith.json")["history"]["inputs"]
    assert first["a"]["fingerprint"] != first["b"]["fingerprint"] == later["b"]["fingerprint"]
    assert later["m"]["history"] == record["history"]
    text = Path("second/weightsmith.json").read_text() + Path("first/weightsmith.json").read_text()
    assert tmp_path.name not in text and "hf_secret" not in text


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [("--dtype", "int8", "Unknown dtype"), ("--max-shard-size", "big", "as a size"), ("--threads", "0", "threads")],
)
def test_bad_options(option, value, expected):
    assert expected in refused(*AVERAGE, "-o", "out", option, value)


def test_quiet_prints_nothing():
    assert succeeds(*AVERAGE, "-o", "out", "--quiet").text == ""
