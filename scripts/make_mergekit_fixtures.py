"""Store what the real mergekit makes of the recipes in tests/support/mergekit_cases.py, and the models it read.

usage: python scripts/make_mergekit_fixtures.py PYTHON

PYTHON is that of an environment with mergekit==0.1.5, and the torch and transformers of our `test` extra.
mergekit is LGPL, so its chat templates are not stored, only the chats that they give.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

from support.mergekit_cases import STORED, TEMPLATES, TOKENIZERS, run_mergekit, write_inputs, write_recipes

python = os.path.abspath(sys.argv[1])
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    write_inputs()
    shutil.rmtree(STORED, ignore_errors=True)
    shutil.copytree(".", STORED, ignore=shutil.ignore_patterns("README.md"))
    write_recipes()
    run_mergekit(python)
    for output in Path("theirs").iterdir():
        if output.is_dir() and output.name not in TEMPLATES:
            unread = shutil.ignore_patterns("*.jinja", "*.yml", *["token*"] * (output.name not in TOKENIZERS))
            shutil.copytree(output, STORED / output, ignore=unread)
    shutil.copy("theirs/chats.json", STORED / "theirs")
    os.chdir(STORED)
