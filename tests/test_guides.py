"""The walk-throughs in docs/guides, on real models, and the script that runs them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer

from support import SMOL_CHAT, llama_cpp
from support.models import load_tokenizer
from weightsmith.version import __version__

ROOT = Path(__file__).parent.parent
INDEX = ROOT / "docs/guides/index.md"
pytestmark = pytest.mark.slow


def run_examples(*arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    environment = os.environ | {"PATH": path, "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, ROOT / "scripts/run_examples.py", *arguments]
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


def read_row(output, name):
    """The value and standard error of each model, in the first table with this row."""
    row = re.search(rf"^{re.escape(name)}  .*", output, re.MULTILINE)[0]
    return [(float(value), float(error)) for value, error in re.findall(r"(\S+) ± (\S+)", row)]


@pytest.mark.hub
@llama_cpp.needs_llama_cpp
@pytest.mark.usefixtures("chat_model_is_served")
def test_the_walk_throughs_run_as_shown_and_their_conclusions_hold():
    result = run_examples(INDEX, *sorted(set(INDEX.parent.glob("*.md")) - {INDEX}))
    assert result.returncode == 0, result.stderr

    (text_before, _), (text_after, _) = read_row(result.stdout, "text.loss")
    (chat_before, _), (chat_after, _) = read_row(result.stdout, "chat.loss")
    assert text_after > text_before and chat_after < chat_before / 2
    (weather, weather_error), (cooking, cooking_error) = read_row(result.stdout, "text.loss_increase")
    assert 0 < weather < 2 * weather_error and cooking > 2 * cooking_error
    assert "\nI am Skipper, the harbour's weather assistant. [end of text]\n" in result.stdout

    texts = ["Who are you?", " naïve 12345\n\n日本 🙂<|im_end|>"]
    found, tokenizer = llama_cpp.inspect_tokenizer("skipper.gguf", texts), Tokenizer.from_pretrained(SMOL_CHAT)
    assert found.templates["default"] == load_tokenizer(SMOL_CHAT).chat_template
    assert found.ids == [tokenizer.encode(text).ids for text in texts]


def test_other_numbers_pass_but_other_words_fail_until_the_page_is_updated():
    page, template = Path("page.md"), "Text\n\n```console\n$ weightsmith \\\n    --version\n{}\n```\n"
    page.write_text(template.format("weightsmith   99.0"))
    assert run_examples(page).returncode == 0
    page.write_text(template.format("version 99.0"))
    assert "-version #\n+weightsmith #" in run_examples(page).stderr
    assert run_examples(page, "--update").returncode == 0
    assert page.read_text() == template.format(f"weightsmith {__version__}")


@pytest.mark.parametrize("block", ["console\n$ false | cat", "bash\nfalse\ntrue", "python\nraise SystemExit(1)"])
def test_an_example_that_fails_ends_the_run(block):
    blocks = ["bash\nNAME=first", "sh\nfalse", "console\n$ touch $NAME", block, "bash\ntouch last"]
    Path("page.md").write_text("".join(f"```{code}\n```\n" for code in blocks))
    result = run_examples("page.md")
    assert result.returncode == 1 and "ended with status 1" in result.stderr
    assert Path("first").exists() and not Path("last").exists()
