"""Write a tiny sample of each stored format, for tests/release/test_samples.py.

usage: python scripts/make_release_samples.py

Run it at a release. The samples go to a folder named for the version. They stand for the files that people have
kept, so they are never replaced.
"""

import os
import shlex
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests"))
os.environ["HF_HUB_OFFLINE"] = "1"

import weightsmith as ws
from support.awkward import CHAT, CHAT_TOKENS, write_adapter, write_model
from support.cli import succeeds
from support.pins import RELEASE

RECIPE = """\
merge_method: dare_ties
base_model: base
models:
  - model: chat
    parameters: {weight: [{filter: mlp, value: [0.2, 0.8]}, {value: 0.5}], density: 0.6}
  - model: base+lora
    parameters: {weight: 0.4}
tokenizer: {source: union}
chat_template: auto
dtype: bfloat16
"""
LINES = """
delta make base chat -o exact
delta make base chat --max-shard-size 3kB -o exact-sharded
delta make base chat --format additive -o additive
calc 'chat - base' chat=chat base=base -o calculated
calc 'chat - base' chat=chat base=base -o calculated.safetensors
delta apply base additive -o restored
merge-adapter lora --base restored -o nested
convert base --to deepspeed --pp 2 --tp 2 -o pipeline
convert base --to deepspeed --tp 2 --layout layout.yaml -o custom-pipeline
merge recipe.yml -o merged
"""

layout = (RELEASE.parents[2] / "docs/layouts.md").read_text("utf-8").split("```yaml\n")[1].split("```")[0]
(folder := RELEASE / ws.__version__).mkdir()
os.chdir(folder)
write_model("base")
write_model("chat", "chat", added=CHAT_TOKENS, **CHAT)
write_adapter("lora")
Path("layout.yaml").write_text(layout, encoding="utf-8")
Path("recipe.yml").write_text(RECIPE, encoding="utf-8")
for line in LINES.strip().splitlines():
    succeeds(*shlex.split(line))
shutil.rmtree("restored")
