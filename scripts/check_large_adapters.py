"""Merge each of PEFT's further types into matrices of many tiles, and compare with the unmerged model.

    python scripts/check_large_adapters.py HIDDEN INNER [TYPE ...]

Prints the error as a share of the adapter's effect, and the merge's peak memory and CPU time. It needs GNU time.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import peft
import torch

from support.adapters import TOLERANCE, outputs, relative_error
from support.cli import PROGRAM
from support.models import llama_tensors, load_model, write_llama

# PEFT's own default sizes serve, but for these.
OPTIONS = {
    "FROD": {"target_modules": ["up_proj"], "progressbar": False},
    "BOFT": {"target_modules": ["up_proj"]},
    "RANDLORA": {"randlora_alpha": 1},
}
TYPES = """OFT BOFT HRA ROAD HIRA GLORA DELORA DEFT GRALORA PEANUT MISS C3A SHIRA SUPERTUNING PACA FOURIERFT WAVEFT OSF
FROD PVERA RANDLORA VBLORA TINYLORA UNILORA"""

sizes, errors = {"hidden": int(sys.argv[1]), "inner": int(sys.argv[2]), "layers": 1}, []
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    small = {name: tensor / 15 for name, tensor in llama_tensors(0, 8, **sizes).items() if tensor.ndim == 2}
    write_llama("base", extra=small, **sizes)
    before = outputs(load_model("base"))
    for name in sys.argv[3:] or TYPES.split():
        options = {"target_modules": ["up_proj", "down_proj"]} | OPTIONS.get(name, {})
        model = peft.get_peft_model(load_model("base"), peft.PEFT_TYPE_TO_CONFIG_MAPPING[name](**options)).eval()
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            parameter.data += (1 if name in ("C3A", "FOURIERFT", "UNILORA") else 0.02) * torch.randn_like(parameter)
        model.save_pretrained(name)
        command = ["time", "-f", "%M %U", *PROGRAM, "merge-adapter", name, "-o", "out", "--overwrite", "--no-sync"]
        peak, seconds = subprocess.run(command, check=True, capture_output=True, text=True).stderr.split()[-2:]
        errors.append(relative_error(outputs(load_model("out")), outputs(model), before))
        print(f"{name:12} error {errors[-1]:.0e}  {int(peak) / 1000:5.0f} MB  {seconds} s", flush=True)
sys.exit(not max(errors) < TOLERANCE)
