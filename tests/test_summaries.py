"""What a writing command prints, and in which order."""

import io
from contextlib import redirect_stderr, redirect_stdout

import pytest

from support.arrays import write_model
from support.cli import succeeds
from weightsmith.cli.app import run

COMMAND = ("calc", "a + 10*(b - a)", "a=a", "b=b", "-o", "out.onnx", "--overwrite")


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder, monkeypatch):
    monkeypatch.delenv("WEIGHTSMITH_VERBOSE")
    for seed, name in enumerate("ab"):
        write_model(name, seed)


def test_routine_notes_wait_for_verbose_and_stay_in_json():
    notes = succeeds(*COMMAND, "--json").json["notes"]
    routine = [note["text"] for note in notes if not (note["warning"] or note["headline"])]
    brief, full = succeeds(*COMMAND).text, succeeds(*COMMAND, "-v").text
    assert routine and f"--verbose shows {len(routine)} routine note" in brief
    for note in notes:
        assert note["text"] in full and (note["text"] in brief) == (note["text"] not in routine)


def test_warnings_come_before_routine_notes():
    terminal = io.TextIOWrapper(io.BytesIO(), "utf-8")
    with redirect_stdout(terminal), redirect_stderr(terminal):
        assert run([*COMMAND, "--verbose"]) == 0
    lines = terminal.buffer.getvalue().decode().splitlines()
    assert lines[0].startswith("Wrote out.onnx") and lines[-1].startswith("  config and tokenizer from")
    assert any(line.startswith("warning: the output is a folder") for line in lines[1:-1])
