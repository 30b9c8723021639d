"""Compare each GGUF type's error, and each mix's size, with llama-quantize's on a real model.

K types need rows that are multiples of 256 long, as GPT-2's are. llama.cpp's programs must be on PATH.
"""

import argparse
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

import weightsmith as ws
from weightsmith.codecs.ggml import decode
from weightsmith.formats.gguf.container import read_gguf
from weightsmith.formats.gguf.importance import read_importance
from weightsmith.formats.gguf.mixes import MIXES
from weightsmith.storage.local import open_local_file

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("--imatrix", help="then each column's error is weighed by its importance")
parser.add_argument("--mixes", nargs="+", default=[mix for mix in MIXES if mix.startswith("Q")])
options = parser.parse_args()
importance = read_importance(open_local_file(options.imatrix)) if options.imatrix else {}


def sum_errors(path, plain):
    errors = Counter()
    for name, tensor in read_gguf(open_local_file(path))[1].items():
        if tensor.type.is_quantised:
            squares = np.square(decode(tensor.data, tensor.type).read(dtype=np.float32) - plain[name].data.read())
            errors[tensor.type.name] += float((squares * importance.get(name, 1)).sum(dtype=float))
    return errors


with tempfile.TemporaryDirectory() as folder:
    plain, ours, theirs = (Path(folder, name, "model.gguf") for name in ("plain", "ours", "theirs"))
    theirs.parent.mkdir()
    model = ws.convert(options.model)
    model.save(plain, quantize="F32", sync=False)
    tensors, flags = read_gguf(open_local_file(plain))[1], ["--imatrix", options.imatrix] * bool(options.imatrix)
    print("| Mix | Size over theirs | Error over theirs |\n|---|---|---|")
    for mix in options.mixes:
        model.save(ours, quantize=mix, imatrix=options.imatrix, overwrite=True, sync=False)
        subprocess.run(["llama-quantize", *flags, plain, theirs, mix], check=True, capture_output=True)
        found, wanted = sum_errors(ours, tensors), sum_errors(theirs, tensors)
        ratios = ", ".join(f"{name} {(found[name] / error) ** 0.5:.4f}" for name, error in wanted.items())
        print(f"| {mix} | {ours.stat().st_size / theirs.stat().st_size:.4f} | {ratios} |", flush=True)
