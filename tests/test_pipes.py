"""A reader that has gone ends the program quietly, with a status that no verdict of `diff` shares."""

import os
import subprocess
import sys

import numpy as np
import pytest

from support.arrays import write_folder, write_model
from support.cli import PROGRAM

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform == "win32", reason="it has no EPIPE")]


@pytest.mark.parametrize(
    ("command", "closed"),
    [
        ("inspect many --json", "stdout"),
        ("diff a a", "stdout"),
        ("--help", "stdout"),
        ("inspect ./absent", "stderr"),
    ],
)
def test_a_closed_pipe(command, closed, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)  # a short output then fails only as the program ends
    write_model("a")
    write_folder("many", "model", {f"tensor_{number}x": np.ones(1, np.float32) for number in range(5000)})
    reader, writer = os.pipe()
    os.close(reader)
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, closed: writer}
    result = subprocess.run([*PROGRAM, *command.split()], **streams)
    os.close(writer)
    assert (result.returncode, result.stdout or result.stderr or b"") == (141, b"")
