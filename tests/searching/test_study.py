import os
import signal
import subprocess
import sys
from pathlib import Path

import optuna
import pytest
from filelock import FileLock

import weightsmith as ws
from support.cli import PROGRAM, refused, succeeds
from support.models import assert_same_tensors, read_tensors, write_llama
from support.scoring import CHAT, DOCUMENTS, write_lines

COMMAND = "search", "a + s*(b - a)", "a=a", "b=b", "--text", "text.jsonl", "--json", "--vary", "s=0:1.5"
SCORER = """
import os, signal
def count(model, tokenizer):
    with open("calls", "a") as calls:
        calls.write(".")
    if os.path.getsize("calls") == int(os.environ.get("DIE_AT", 0)):
        os.kill(os.getpid(), signal.SIGKILL)
    return 0
"""


def list_scores(found):
    return [(trial["number"], trial["values"], trial["score"]["value"]) for trial in found["trials"]]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_a_killed_search_goes_on_as_if_it_had_never_stopped():
    Path("score.py").write_text(SCORER)
    line = *COMMAND, "--scorer", "score.py:count", "--sampler", "tpe", "--trials", "8"
    killed = subprocess.run([*PROGRAM, *line, "-o", "out"], env=os.environ | {"DIE_AT": "8"}, capture_output=True)
    assert killed.returncode == -signal.SIGKILL and not Path("out").exists()  # after 2 inputs and 5 trials
    with open("out.search/trials.journal", "a") as journal:
        journal.write('{"op_code":4,"wor')
    assert "--resume" in refused(*line, "-o", "out")

    resumed = succeeds(*line, "-o", "out", "--resume")
    assert "Resuming after 5 trials" in resumed.err and Path("calls").stat().st_size == 8 + 3
    assert list_scores(resumed.json) == list_scores(succeeds(*line, "-o", "whole").json)
    assert_same_tensors(read_tensors("out"), read_tensors("whole"))
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("out.search/trials.journal"))
    assert optuna.load_study(study_name=None, storage=storage).best_value == resumed.json["best"]["score"]["value"]


def test_a_finished_search_can_be_extended_but_not_changed():
    line = *COMMAND, "-o", "out", "--sampler", "grid", "--overwrite"
    first = succeeds(*line, "--trials", 2).json
    more = succeeds(*line, "--trials", 3, "--resume")
    assert (
        list_scores(more.json)[:2] == list_scores(first) and more.err.count("Trial ") == 1 and "Input" not in more.err
    )
    assert [trial["values"]["s"] for trial in more.json["trials"]] == [0, 1.5, 0.75]

    assert "changed: the objective" in refused(*line, "--resume", "--objective", "text.bits_per_byte")
    write_lines("text.jsonl", DOCUMENTS[::-1])
    write_llama("b", 7, layers=4, **CHAT)
    assert "changed: the merge or its inputs, the data" in refused(*line, "--resume")
    with FileLock("out.search/trials.lock"):
        assert "Another search is using" in refused(*line)
    assert len(succeeds(*line, "--trials", 2).json["trials"]) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters on Linux only")
def test_a_local_ray_cluster_gives_the_same_scores():
    def search(**options):
        models, lines = {"a": "a", "b": "b"}, []
        found = ws.search(
            "a + s*(b - a)", models, vary={"s": [-1e9, 0, 0.3, 0.6, 1.5]}, text=DOCUMENTS, chat="chat.jsonl",
            dtype="float16", threads=1, progress=lines.append, **options,
        )  # fmt: skip
        return [trial.standing.to_dict() for trial in found.trials], found.winner.to_dict(), found.verdict, lines[0]

    *here, _ = search()
    *there, workers = search(ray="local")
    assert here == there and "too large" in there[0][0]["failure"] and "with 1 thread each" in workers
