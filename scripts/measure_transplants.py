"""Measure each method of transplant-tokenizer in bits per byte, on a text with one document on each line.

usage: python scripts/measure_transplants.py MODEL DONOR TEXT [--methods affine omp] [--also FOLDER] [--bytes 30000]

Each document is scored after an end-of-text token, in float32. `--also` scores folders that another tool wrote.
The standard error is that of the difference from the first method, over the documents.
"""

import argparse
import math
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers

import weightsmith as ws
from weightsmith.operations.transplanting.methods import METHODS

PROMPT = "The history of the railway in Britain began"

parser = argparse.ArgumentParser()
parser.add_argument("model")
parser.add_argument("donor")
parser.add_argument("text", type=Path)
parser.add_argument("--methods", nargs="*", default=list(METHODS))
parser.add_argument("--also", nargs="*", default=[])
parser.add_argument("--bytes", type=int, default=30_000)
options = parser.parse_args()
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

lines = [line.strip() for line in options.text.read_text(encoding="utf-8").splitlines() if line.strip()]
sizes = np.array([len(line.encode()) for line in lines])
sizes = sizes[sizes.cumsum() <= options.bytes]


@torch.no_grad()
def score(folder):
    """Return each document's bits, and how the model continues a prompt."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer, bits = transformers.AutoTokenizer.from_pretrained(folder), []
    for line in lines[: len(sizes)]:
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(line, add_special_tokens=False)]])
        assert tokenizer.decode(ids[0, 1:], clean_up_tokenization_spaces=False) == line, "the tokenizer loses text"
        bits.append(model(ids, labels=ids).loss.item() * (ids.numel() - 1) / math.log(2))
    written = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=20, do_sample=False)
    return np.array(bits), tokenizer.decode(written[0])


def measure_all():
    for method in options.methods:
        with tempfile.TemporaryDirectory() as scratch:
            started, folder = time.process_time(), f"{scratch}/model"
            ws.transplant_tokenizer(options.model, options.donor, method=method).save(folder, sync=False)
            yield method, f"{time.process_time() - started:.1f} s", *score(folder)
    yield from ((folder, "", *score(folder)) for folder in (*options.also, options.model))


print(f"{len(sizes)} documents, {sizes.sum():,} bytes\n\n| Rows | Bits per byte | Error | CPU time | Writes |")
print("|---" * 5 + "|")
first = None
for name, seconds, bits, written in measure_all():
    first = bits if first is None else first
    gaps = bits - first - (bits - first).sum() / sizes.sum() * sizes
    error = gaps.std(ddof=1) * math.sqrt(len(sizes)) / sizes.sum()
    print(f"| {name} | {bits.sum() / sizes.sum():.3f} | {error:.3f} | {seconds} | {written!r} |", flush=True)
