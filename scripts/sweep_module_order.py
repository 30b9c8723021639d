"""Check the order that weightsmith assumes for a model's matrices against every architecture of transformers.

    python scripts/sweep_module_order.py

TinyLoRA and UniLoRA depend on that order. Every pair of matrices for which weightsmith claims to know it is compared.
"""

import itertools
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.meta_models import build_small, list_swept_classes, skip_initialisation
from weightsmith.naming.expected import to_template
from weightsmith.naming.module_order import sort_as_registered

skip_initialisation()
outcomes = Counter()
for model_class in list_swept_classes():
    try:
        config, model = build_small(model_class)
    except Exception:
        outcomes["not built"] += 1
        continue
    parameters = model.named_parameters(remove_duplicate=False)
    templates = {name: to_template(name)[0] for name, p in parameters if p.ndim == 2 and name.endswith(".weight")}
    verdict = "right"
    for pair in itertools.combinations(dict.fromkeys(templates.values()), 2):
        names = [name for name, template in templates.items() if template in pair]
        if sort_as_registered(sorted(names), model_class, config) not in (None, names):
            print(model_class, *pair)
            verdict = "wrong"
            break
    outcomes[verdict] += 1
print(dict(outcomes))
sys.exit(bool(outcomes["wrong"]))
