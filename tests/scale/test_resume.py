import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import weightsmith as ws
from support.cli import cli, refused, succeeds
from support.jobs import interrupted_at, job, plain_result, save, spell_job
from support.models import edit_json, read_files, read_tensors, write_tensors
from weightsmith.engine.publish import DiskStage
from weightsmith.engine.resume import Journal

pytestmark = pytest.mark.usefixtures("models")

STAGED = Path(".out.weightsmith/new")

# Forks one run per point, so that the imports are paid once. A point counts the calls that touch the output.
KILLER = """
import json, os, pathlib, sys
import weightsmith as ws
from weightsmith.storage.sink import FileSink

model = ws.chat_vector("subject", chat="chat", base="base")
calls, fatal = 0, None

def counted(owner, name):
    original = getattr(owner, name)
    def call(*arguments, **options):
        global calls
        calls += 1
        if calls == fatal:
            os.kill(os.getpid(), 9)
        return original(*arguments, **options)
    setattr(owner, name, call)

for owner, names in {FileSink: "write", os: "fsync", pathlib.Path: "rename replace write_bytes"}.items():
    for name in names.split():
        counted(owner, name)
model.save("whole", max_shard_size="100kB")
total = calls
for number, share in enumerate(json.loads(sys.argv[1])):
    if not (child := os.fork()):
        calls, fatal = 0, max(1, round(share * total))
        model.save(f"out{number}", max_shard_size="100kB", command=sys.argv[2])
        os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -9
"""


def stamps(folder):
    return {path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in Path(folder).glob("*")}


def leave_half():
    with pytest.raises(KeyboardInterrupt):
        save("out", interrupted_at(0.5), resume=True)
    assert len(stamps(STAGED)) > 3
    return stamps(STAGED)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks after loading native libraries")
def test_killed_at_20_points_and_resumed():
    seeded = random.Random(0)
    shares = [0, *(seeded.random() for _ in range(16)), 0.988, 0.994, 1]  # the last fall within publishing
    subprocess.run([sys.executable, "-c", KILLER, json.dumps(shares), spell_job()], check=True)
    expected, kept = plain_result(), 0
    for number in range(len(shares)):
        output, workspace = f"out{number}", Path(f".out{number}.weightsmith")
        assert not os.path.exists(output) or read_files(output) == expected
        if os.path.exists(output):  # killed in its last sync
            continue
        before = stamps(workspace / "new") | stamps(workspace / "ready")
        succeeds(*job(), "-o", output, "--resume")
        assert read_files(output) == expected and not workspace.exists()
        redone = [name for name, stamp in before.items() if stamps(output)[name] != stamp]
        assert len(set(redone) - {"weightsmith.json"}) <= 1  # the kill may fall between a commit and its entry
        kept += len(before) - len(redone)
    assert kept > 5 * len(shares)


def test_an_interrupted_run_keeps_its_files_when_told_to_resume():
    left = leave_half()
    assert not os.path.exists("out")
    assert f"resuming: {len(left)} of" in succeeds(*job(), "-o", "out", "--resume", "--threads", 3).err
    assert left.items() < stamps("out").items()
    assert read_files("out") == plain_result()


def test_a_run_without_resume_says_so_and_can_still_be_stopped():
    left = leave_half()
    with pytest.raises(KeyboardInterrupt):
        save("out", interrupted_at(0))
    assert stamps(STAGED) == left
    assert "stop and give --resume" in succeeds(*job(), "-o", "out").err
    assert read_files("out") == plain_result()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (["--scale", 0.5], "the operation or its settings"),
        (["--exclude", "*layers.0.*"], "the operation or its settings"),
        (["--dtype", "float16"], "--dtype"),
        (["--max-shard-size", "200kB"], "--max-shard-size"),
        (["--device", "torch"], "--device"),
    ],
)
def test_a_changed_option_starts_afresh(options, reason):
    leave_half()
    assert f"differs from the unfinished run: {reason}\n" in succeeds(*job(), *options, "-o", "out", "--resume").err
    assert read_files("out") == plain_result(*options)


@pytest.mark.parametrize("part", ["weights", "config"])
def test_a_changed_input_starts_afresh(part):
    leave_half()
    if part == "weights":
        write_tensors("base", {name: tensor * 2 for name, tensor in read_tensors("base").items()})
    else:
        edit_json("base/config.json", note="edited")
    assert "input 3 (base)" in succeeds(*job(), "-o", "out", "--resume").err
    assert read_files("out") == plain_result()


def test_damaged_leftovers_are_written_again():
    first, second, *_ = sorted(leave_half())
    (STAGED / first).unlink()
    (STAGED / second).write_bytes(b"short")
    entries = sorted(STAGED.with_name("journal").glob("[0-9a-f]*.json"))
    entries[0].write_bytes(entries[0].read_bytes()[:9])
    entries[1].write_bytes(bytes(40))
    succeeds(*job(), "-o", "out", "--resume")
    assert read_files("out") == plain_result()


def test_a_refusal_leaves_the_leftovers_alone():
    left = leave_half()
    Path("out").mkdir()
    Path("out/notes.txt").touch()
    assert "not empty" in refused(*job(), "--scale", 2, "-o", "out", "--resume")
    assert stamps(STAGED) == left


def test_a_file_is_synced_before_it_is_recorded(monkeypatch):
    synced, recorded, write_entry = set(), [], DiskStage.write_entry

    def checked(stage, name, data):
        if isinstance(entry := json.loads(data), dict) and "size" in entry:
            status = (stage.new / entry["name"]).stat()
            recorded.append((status.st_ino, status.st_size) in synced)
        write_entry(stage, name, data)

    monkeypatch.setattr(os, "fsync", lambda file: synced.add((os.fstat(file).st_ino, os.fstat(file).st_size)))
    monkeypatch.setattr(DiskStage, "write_entry", checked)
    files = save("out", None).files
    assert recorded == [True] * len(files)
    save("unsynced", None, sync=False)
    assert len(recorded) == len(files)
    assert "--no-sync" in refused(*job(), "-o", "other", "--resume", "--no-sync")


def test_a_file_that_vanishes_is_noticed_before_publishing():
    def progress(done, total):
        if done > total / 2:
            next(STAGED.iterdir(), Path("nothing")).unlink(missing_ok=True)

    with pytest.raises(ws.WeightsmithError, match="gone or cut short"):
        save("out", progress)
    assert not os.path.exists("out")


def stop_publishing(monkeypatch, target):
    """As a kill would, just before something is moved to `target`."""

    def stopping(move):
        def call(path, to):
            if Path(to).resolve() == Path(target).resolve():
                raise KeyboardInterrupt
            return move(path, to)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for name in ("rename", "replace"):
            patch.setattr(Path, name, stopping(getattr(Path, name)))
        patch.setattr(DiskStage, "_take_back", lambda stage: None)
        patch.setattr(Journal, "abandon", lambda journal, failure: None)
        save(Path(target).parent if target.endswith(".json") else target, None, overwrite=True)


@pytest.mark.parametrize("replacing", [False, True])
def test_files_put_at_the_output_after_a_stop_while_publishing_are_safe(monkeypatch, replacing):
    if replacing:
        shutil.copytree("base", "out")
    stop_publishing(monkeypatch, "out")
    Path("out").mkdir()
    Path("out/thesis.txt").write_text("mine")
    assert ("put there since" if replacing else "not empty") in refused(*job(), "-o", "out", "--resume")
    assert read_files("out") == {"thesis.txt": b"mine"}
    shutil.rmtree("out")
    succeeds(*job(), "-o", "out", "--resume")
    assert read_files("out") == plain_result() and not STAGED.parent.exists()


def test_the_same_holds_for_one_file_and_for_a_folder_that_is_filled_file_by_file(monkeypatch):
    stop_publishing(monkeypatch, "one.safetensors")
    Path("one.safetensors").write_text("mine")
    assert "exists" in refused(*job(), "-o", "one.safetensors")
    assert Path("one.safetensors").read_text() == "mine"
    Path("out").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(Path, "cwd", Path("out").resolve)
        stop_publishing(monkeypatch, "out/config.json")
        Path("out/config.json").write_text("mine")
        assert "put there since" in refused(*job(), "-o", "out")
    assert Path("out/config.json").read_text() == "mine"


def test_a_swap_that_fails_puts_the_old_model_back(monkeypatch):
    shutil.copytree("base", "out")
    rename = Path.rename

    def failing(path, to):
        if path.name == "ready" and to.name == "out":
            raise PermissionError(13, "Permission denied")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", failing)
    outcome = cli(*job(), "-o", "out", "--overwrite")
    assert outcome.status == 2 and "Permission denied" in outcome.err
    assert read_files("out") == read_files("base")
    assert f"kept in {STAGED.resolve()}" in outcome.err and read_files(STAGED) == plain_result()


def test_files_made_from_an_input_that_changed_meanwhile_are_not_kept():
    weights, doubled = Path("base/model.safetensors"), {name: t * 2 for name, t in read_tensors("base").items()}

    def progress(done, total):
        if done > total / 2 and not os.path.exists("original"):
            write_tensors(".", doubled, "other.safetensors")
            os.link(weights, "original")
            os.replace("other.safetensors", weights)

    with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
        save("out", progress, resume=True, threads=1)
    os.replace("original", weights)  # its size and time are the first ones again
    succeeds(*job(), "-o", "out", "--resume")
    assert read_files("out") == plain_result()


def test_a_result_that_was_moved_away_after_a_stop_while_tidying_is_written_again(monkeypatch):
    shutil.copytree("base", "out")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(DiskStage, "_finish", mock.Mock(side_effect=KeyboardInterrupt))
        save("out", None, overwrite=True, resume=True)
    os.rename("out", "taken")
    succeeds(*job(), "-o", "out", "--resume")
    assert read_files("out") == plain_result()
