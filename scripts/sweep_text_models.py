"""Take the text model out of a tiny model of every vision-language architecture, and compare their logits on text.

Exits with status 1 if any differ.
"""

import os
import sys
import tempfile
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import torch
import transformers

import weightsmith as ws

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.adapters import outputs
from support.architectures import KINDS, RECIPES, saved
from support.models import load_model


def judge(model_type):
    for recipe in RECIPES:
        with suppress(Exception):
            expected = outputs(saved(model_type, KINDS["image-text"], recipe=recipe))
            break
    else:
        return "unbuilt", ""
    try:
        ws.edit("base", part="text").save("text", sync=False)
    except ws.WeightsmithError as error:
        return "refused", str(error)
    try:
        torch.testing.assert_close(outputs(load_model("text")), expected, rtol=0, atol=1e-5)
    except Exception as error:
        return "WRONG", repr(error)
    return "match", ""


warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
results, home = defaultdict(list), os.getcwd()
for model_type in sys.argv[1:] or getattr(transformers, KINDS["image-text"])._model_mapping._model_mapping:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        verdict, remark = judge(model_type)
        os.chdir(home)
    results[verdict].append(model_type)
    print(verdict, model_type, remark[:300], flush=True)
print({verdict: len(types) for verdict, types in results.items()})
sys.exit("WRONG" in results)
