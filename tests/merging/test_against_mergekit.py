"""The real mergekit as the oracle, by the outputs that scripts/make_mergekit_fixtures.py stored.

To run it afresh instead, set WEIGHTSMITH_MERGEKIT_PYTHON to the Python of an environment that has it.
"""

import os
import shutil

import pytest
import torch

from support.cli import succeeds
from support.mergekit_cases import (
    LANGUAGE,
    STORED,
    TEMPLATES,
    TOKENIZERS,
    render_chats,
    run_mergekit,
    write_inputs,
    write_recipes,
)
from support.merging import DETERMINISTIC
from support.models import EMBEDDING, HEAD, load_model, load_tokenizer, read_json, read_tensors

PYTHON = os.environ.get("WEIGHTSMITH_MERGEKIT_PYTHON")
pytestmark = [pytest.mark.slow] if PYTHON else []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mergekit")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_recipes()
        if PYTHON:
            write_inputs()
            run_mergekit(PYTHON)
        else:
            shutil.copytree(STORED, folder, dirs_exist_ok=True)
    return folder


@pytest.fixture
def outputs(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    succeeds("merge", f"{name}.yml", f"ours/{name}")
    return f"ours/{name}", f"theirs/{name}"


@pytest.mark.parametrize("name", DETERMINISTIC | LANGUAGE)
def test_the_weights_are_mergekits(name, outputs):
    kind = "AutoModelForImageTextToText" if name in ("vision", "modules") else "AutoModelForCausalLM"
    ours, theirs = (load_model(output, kind) for output in outputs)
    noise = {} if name == "out_dtype" else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **noise)


@pytest.mark.parametrize("name", TOKENIZERS)
def test_each_token_has_mergekits_rows(name, outputs):
    def by_token(output):
        tensors, ids = read_tensors(output), load_tokenizer(output).get_vocab()
        assert read_json(f"{output}/config.json")["vocab_size"] == len(tensors[EMBEDDING])
        ids |= {f"padding {id}": id for id in range(len(ids), len(tensors[EMBEDDING]))}
        return {text: (tensors[EMBEDDING][id], tensors[HEAD][id]) for text, id in ids.items()}

    torch.testing.assert_close(*map(by_token, outputs), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", TEMPLATES)
def test_chats_read_as_with_mergekits_templates(name, outputs):
    def tidy(texts):
        # These three of mergekit's print stray newlines and indentation, which the formats do not have.
        return ["".join(text.split()) for text in texts] if name in ("alpaca", "exaone", "llama3") else texts

    assert tidy(render_chats(outputs[0])) == tidy(read_json("theirs/chats.json")[name])
