"""The real llama.cpp, as an oracle: its programs on PATH, and the library that was installed with them."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest


class LlamaCppError(AssertionError):
    """llama.cpp refused a file or aborted. The message is the end of its log."""


def find_library():
    """Look beside the programs, as in a build folder, and in the `lib` of their prefix."""
    if not (program := shutil.which("llama-quantize")):
        return None
    folder = Path(program).resolve().parent
    names = ("libllama.so", "libllama.dylib", "llama.dll")
    paths = (place / name for place in (folder, folder.parent / "lib") for name in names)
    return next((path for path in paths if path.exists()), None)


LIBRARY = find_library()
needs_llama_cpp = pytest.mark.skipif(
    LIBRARY is None and not os.environ.get("WEIGHTSMITH_REQUIRE_LLAMA_CPP"), reason="llama.cpp is not on PATH"
)


def run(program, *arguments):
    """Run a program, such as `llama-quantize`, and return what it printed to stdout."""
    result = subprocess.run(
        [str(part) for part in (program, *arguments)],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        env=os.environ | {"GGML_NO_BACKTRACE": "1"},
    )
    if result.returncode:
        raise LlamaCppError(f"exit status {result.returncode}:\n{result.stderr[-2000:]}")
    return result.stdout


def _ask(model, **request):
    assert LIBRARY, "llama.cpp is not on PATH"
    with tempfile.TemporaryDirectory() as folder:
        question, answer = Path(folder, "request.json"), Path(folder, "answer")
        question.write_text(json.dumps({"model": str(model), **request}))
        run(sys.executable, "-I", "-S", Path(__file__).with_name("run_libllama.py"), LIBRARY, question, answer)
        return answer.read_bytes()


def compute_logits(model, ids, *, lora=None, context=512):
    """The logits after each token, as `[len(ids), vocabulary]`. `context` is the length to allocate, 0 the model's."""
    ids = [int(id) for id in ids]
    answer = _ask(model, ids=ids, lora=lora and str(lora), context=context)
    return np.frombuffer(answer, np.float32).reshape(len(ids), -1).copy()


def generate(model, prompt, most=64):
    """The `text` and `ids` of a greedy continuation, and whether it `stopped`. No BOS is added to the prompt."""
    return SimpleNamespace(**json.loads(_ask(model, prompt=prompt, most=most, context=512)))


def inspect_tokenizer(model, texts=(), *, add_special=True):
    """The `ids` of each text, the `texts` that they spell, `size`, `stops`, `templates`, `bos`, `eos` and `pad`."""
    return SimpleNamespace(**json.loads(_ask(model, texts=list(texts), add_special=add_special)))


def tokenize(model, texts, *, add_special=True):
    """The ids of each text, in which special tokens are recognised."""
    return inspect_tokenizer(model, texts, add_special=add_special).ids
