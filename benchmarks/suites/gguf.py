"""Against llama.cpp's route, if its programs are on PATH. Its converter is timed only with --converter."""

import shutil
import sys

from benchmarks.harness import Comparison, Job


def comparisons(bench):
    model = bench.model("base")
    plain = bench.made("base.gguf", lambda path: bench.weightsmith("convert", model, "-o", path))
    for mix in ("Q4_K_M", "Q8_0"):
        output = bench.out / "model.gguf"
        jobs = [Job("weightsmith", bench.weightsmith("convert", model, "--quantize", mix, "-o", output, "--no-sync"))]
        if shutil.which("llama-quantize"):
            command = ["sh", "-c", 'mkdir "$0" && exec llama-quantize "$@"', bench.out, plain, output, mix]
            jobs.append(Job("llama-quantize", command, "peer", once=True))
        yield Comparison(f"GGUF, {mix}", jobs, [model, plain])
    jobs = [Job("weightsmith", bench.weightsmith("convert", model, "-o", bench.out / "model.gguf", "--no-sync"))]
    if bench.converter:
        command = [sys.executable, "-m", "benchmarks.peers.gguf_converter", bench.converter, model, bench.out]
        jobs.append(Job("convert_hf_to_gguf.py", command, "peer", once=True))
    yield Comparison("GGUF, BF16", jobs, [model])
