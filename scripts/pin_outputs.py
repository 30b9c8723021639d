"""Pin what the jobs of tests/support/pins.py write, for tests/release/test_outputs.py.

usage: python scripts/pin_outputs.py [--keep FOLDER] [JOB ...]

It pins the jobs that have no pin yet, and again those that match a JOB, which may be a glob. It runs the weightsmith
that Python finds, so PYTHONPATH can name a release's src. With --keep it pins nothing, and leaves the inputs and each
job's output in FOLDER, for `weightsmith diff` to show what a failing hash does not.
"""

import argparse
import os
import shutil
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

from support.models import read_json
from support.pins import JOBS, OUTPUTS, VALUES, run_job, write_inputs, write_pins

parser = argparse.ArgumentParser(usage=__doc__)
parser.add_argument("globs", nargs="*")
parser.add_argument("--keep", type=Path)
arguments = parser.parse_args()

pins = read_json(OUTPUTS) if OUTPUTS.exists() else {}
values = dict(np.load(VALUES)) if VALUES.exists() else {}
with tempfile.TemporaryDirectory() as scratch:
    start = Path.cwd()
    os.chdir(scratch)
    write_inputs()
    for job in JOBS:
        if job not in pins or any(fnmatch(job, glob) for glob in arguments.globs):
            print(job)
            pins[job], values[job] = run_job(job)
            shutil.move("out", Path("outputs", job))
    os.chdir(start)
    if arguments.keep:
        shutil.copytree(scratch, arguments.keep)
    else:
        write_pins(OUTPUTS, {job: pins[job] for job in JOBS})
        np.savez_compressed(VALUES, **{job: values[job] for job in JOBS if values.get(job) is not None})
