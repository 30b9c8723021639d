"""GPT-2's tokenizer into SmolLM2-135M, both from the Hub, whatever the shape. mergekit takes over 20 CPU minutes.

With `--shape tiny`, a generated model gets a tokenizer in which a quarter of the tokens are renamed.
"""

import sys

from benchmarks.harness import Comparison, Job
from benchmarks.peers.mergekit import find_tool

REAL = {"smollm2": "HuggingFaceTB/SmolLM2-135M", "gpt2": "openai-community/gpt2"}
DOWNLOAD = """
import sys, huggingface_hub
wanted = {"allow_patterns": ["*.json", "*.txt", "model.safetensors"], "ignore_patterns": "*/*"}
huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], **wanted)
"""
RENAME = """
import json, pathlib, shutil, sys
path = pathlib.Path(shutil.copytree(*sys.argv[1:]), "tokenizer.json")
model = (tokenizer := json.loads(path.read_text()))["model"]
model |= {"vocab": {text + "!" * (id % 4 == 3): id for text, id in model["vocab"].items()}, "merges": []}
path.write_text(json.dumps(tokenizer))
"""


def comparisons(bench):
    def make(name, script, source):
        return bench.made(name, lambda path: [sys.executable, "-c", script, source, path])

    if bench.shape == "tiny":
        model, donor = bench.model("base"), make("donor", RENAME, bench.model("chat"))
    else:
        model, donor = (make(name, DOWNLOAD, repository) for name, repository in REAL.items())
    command = bench.weightsmith("transplant-tokenizer", model, "--donor", donor, "-o", bench.out, "--no-sync")
    jobs = [Job("weightsmith", command), Job("weightsmith --method omp", [*command, "--method", "omp"], once=True)]
    if tool := find_tool(bench, "tokensurgeon"):
        jobs.append(Job(tool.name, [tool, model, donor, bench.out], "peer", once=True))
    yield Comparison("Tokenizer transplant", jobs, [model, donor])
