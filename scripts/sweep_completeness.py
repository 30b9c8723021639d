"""Compare the check of a result with transformers' own loading report, for each class in the table, on the meta device.

Each model is loaded intact, with one tensor removed, and with one tensor of another shape. Verdicts are appended to
RESULTS as they come, so a run can be stopped and taken up again. Exits with status 1 if there was a false alarm.
"""

import argparse
import gc
import json
import os
import sys
import warnings
from collections import Counter
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # a few classes would fetch kernels or configs

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support.completeness import list_verdicts
from support.meta_models import list_model_classes, list_swept_classes, skip_initialisation
from weightsmith.naming.expected import read_entry

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("results", type=Path)
parser.add_argument("--only", nargs="+", metavar="CLASS", help="run only these, even if they have verdicts")
parser.add_argument("--variants", type=int, default=1, help="random configs per class, besides the usual one")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--swept", action="store_true", help="run only the classes of the architecture sweep")
options = parser.parse_args()
warnings.simplefilter("ignore")
transformers.logging.set_verbosity(transformers.logging.CRITICAL)
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)
skip_initialisation()
transformers.PreTrainedConfig.__repr__ = object.__repr__  # slow, and every check of a union type calls it
gc.set_threshold(200_000)

lines = options.results.read_text().splitlines() if options.results.exists() else []
results = dict(map(json.loads, lines))
classes = list_swept_classes() if options.swept else list_model_classes()
known = [name for name in classes if read_entry(name)]
print(len(known), "of", len(classes), "classes are in the table")
if options.swept:
    print("Not in the table:", *(name for name in classes if name not in known))
for name in options.only or [name for name in known if name not in results]:
    try:
        if not issubclass(getattr(transformers, name), transformers.PreTrainedModel):
            continue
        results[name] = list(list_verdicts(name, options.variants, options.seed))
    except Exception:
        results[name] = []
    with options.results.open("a") as file:
        print(json.dumps([name, results[name]]), file=file)

print(len(results), "classes;", sum(not verdicts for verdicts in results.values()), "not built")
totals = Counter(tuple(verdict[:3]) for verdicts in results.values() for verdict in verdicts)
for (config, change, verdict), count in sorted(totals.items()):
    print(f"{config} config, {change}: {count} {verdict}")
for name, verdicts in results.items():
    for config, change, verdict, remark in verdicts:
        if verdict == "FALSE ALARM" or (change, verdict) == ("removed", "missed"):
            print(name, config, change, verdict, remark)
sys.exit(any(verdict == "FALSE ALARM" for _, _, verdict in totals))
