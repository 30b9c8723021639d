"""Store what mergekit-moe and mergekit-tokensurgeon make of the cases in tests/support/experts.py, and their inputs.

usage: python scripts/make_mergekit_tools_fixtures.py PYTHON

PYTHON is that of an environment with mergekit==0.1.5, and the torch and transformers of our `test` extra.
Of a mixture, its logits and routers are stored; of a transplant, its embedding and head.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

from support.experts import MOE_CASES, STORED, TRANSPLANTS, compute_logits, config_of, write_inputs
from support.merging import write_recipe
from support.models import EMBEDDING, HEAD, load_model, write_tensors

# One process for all cases, since mergekit takes long to import.
RUNNER = """
import json, sys
from importlib.metadata import entry_points
for tool, *arguments in json.loads(sys.argv[1]):
    entry_points(group="console_scripts")[f"mergekit-{tool}"].load()(arguments, standalone_mode=False)
"""

python = os.path.abspath(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    write_inputs()
    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(".", STORED)
    commands = [
        ["moe", write_recipe(config_of(family, **keys), f"{name}.yml"), f"theirs/{name}"]
        for name, (family, keys) in MOE_CASES.items()
    ]
    commands += [["tokensurgeon", "model", "donor", f"theirs/{name}", "-a", name, "-k", "4"] for name in TRANSPLANTS]
    subprocess.run([python, "-c", RUNNER, json.dumps(commands)], check=True, env=os.environ | {"PYTHONPATH": ""})
    for name in (*MOE_CASES, *TRANSPLANTS):
        weights = (model := load_model(f"theirs/{name}")).state_dict()
        if name in MOE_CASES:
            kept = {key: tensor for key, tensor in weights.items() if key.endswith("gate.weight")}
            kept["logits"] = compute_logits(model)
        else:
            kept = {key: weights[key] for key in (EMBEDDING, HEAD)}
        write_tensors(STORED / "theirs", kept, f"{name}.safetensors")
    os.chdir(STORED)
