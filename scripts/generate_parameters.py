"""Write src/weightsmith/naming/parameters.jsonl.gz from what scripts/observe_models.py sees of each class.

naming/expected.py describes the table. Observations are kept in CACHE, so a run can be stopped and taken up again.
Run this after raising the version of transformers, with an empty CACHE, and then scripts/sweep_completeness.py.
"""

import argparse
import gzip
import json
import math
import os
import pickle
import re
import sys
import warnings
from collections import defaultdict
from fractions import Fraction
from functools import cache
from importlib.metadata import version
from pathlib import Path

from weightsmith.naming import expected
from weightsmith.naming.expected import TABLE, Expectation, classify

ROOT = Path(__file__).parent.parent
find_stack, to_template = cache(expected.find_stack), cache(expected.to_template)  # most names recur
# Two switches together change the shapes of these heads, which changing one key at a time does not show.
LEFT_OUT = ("PatchTSTFor", "PatchTSMixerFor")
ALL, SOME, NONE = "all", "some", "none"  # of a stack's layers


class Summary:
    """One model's names by template."""

    def __init__(self, seen):
        self.places, self.shapes, self.layers = defaultdict(set), defaultdict(set), defaultdict(set, {"": {()}})
        for name, shape in seen["shapes"].items():
            template, indices = to_template(name)
            self.places[template].add(indices)
            self.shapes[template].add(shape)
            self.layers[find_stack(template)].add(indices)
        self.tied = {to_template(name)[0] for name in seen["ties"]}
        self.ignored = {to_template(name)[0] for name in seen["ignored"]}

    def find_extent(self, template):
        places = self.places.get(template)
        return NONE if not places else ALL if places == self.layers[find_stack(template)] else SOME

    def find_size(self, template, axis, axes):
        """Return the size that all layers have, or else "mixed"; or None if there is no such tensor."""
        sizes = {shape[axis] if len(shape) == axes else "mixed" for shape in self.shapes.get(template, ())}
        return "mixed" if len(sizes) > 1 else next(iter(sizes), None)

    def count_layers(self, stack):
        layers = self.layers.get(stack, set())
        return len(layers) if layers == {(index,) for index in range(len(layers))} else "mixed"


def is_number(value):
    return type(value) in (int, float) and value > 0


def spell(value):
    """Spell a value so that a condition admits only it."""
    return [json.dumps(value)] if is_number(value) else classify(value)


class Fitter:
    def __init__(self, observed):
        self.observed, self.values, self.base = observed, observed["values"], Summary(observed["base"])
        self.changes = defaultdict(list)
        self.others = []
        for key, value, seen, newly_read in observed["changes"]:
            self.changes[key].append((value, summary := Summary(seen) if seen else self.base))
            self.others += [(key, value, summary, newly_read)] if seen else []
        self.summaries = [self.base, *(summary for _, _, summary, _ in self.others)]
        self.groups = {}

    def admit(self, key, is_alike):
        """List the classes of values under which each model was like the base."""
        tried = [(self.values[key], self.base), *self.changes[key]]
        words = [
            {word for value, one in tried if is_alike(one) == alike for word in classify(value)} for alike in (1, 0)
        ]
        return sorted(words[0] - words[1]) if words[0] - words[1] >= set(classify(self.values[key])) else None

    def fit_size(self, measure):
        """Find the product of keys that gives a size in every model, or None."""
        size, above, below, conditions = measure(self.base), [], [], {}
        if not is_number(size):
            return None
        for key, changes in self.changes.items():
            value, measured = self.values[key], [(other, measure(summary)) for other, summary in changes]
            if all(found in (size, None) for _, found in measured):
                continue
            scaled = [
                (Fraction(other) / Fraction(value), n) for other, n in measured if is_number(value) and is_number(other)
            ]
            powers = [p for p in (1, 2, -1) if scaled and all(n in (size * ratio**p, None) for ratio, n in scaled)]
            if powers and any(n not in (size, None) for _, n in scaled):
                (above if powers[0] > 0 else below).extend([key] * abs(powers[0]))
            else:  # a number that changes it in some other way has to be as it was
                conditions[key] = self.admit(key, lambda summary: measure(summary) in (size, None)) or spell(value)
        # A switch that brings in another key may change the size unseen, if that key happens to be as large.
        sizes = [size, *(self.values[key] for key in (*above, *below))]
        for key, _, _, newly_read in self.observed["changes"]:
            if not is_number(self.values[key]) and any(newly_read[other] in sizes for other in newly_read):
                conditions[key] = classify(self.values[key])
        factor = size * math.prod(Fraction(self.values[key]) for key in below)
        factor = Fraction(factor) / math.prod(Fraction(self.values[key]) for key in above)
        if any(
            allowed == spell(self.values[key]) and is_number(self.values[key]) for key, allowed in conditions.items()
        ):
            return None
        return [str(factor), above, below, conditions] if 1 in (factor.numerator, factor.denominator) else None

    def fit_presence(self, template):
        """Return the conditions under which every layer has it, or None if that is up to more than switches."""
        if self.base.find_extent(template) != ALL:
            return None

        def has_it(summary):  # a stack that is gone is a matter of its count
            return summary.find_extent(template) == ALL or not summary.layers.get(find_stack(template))

        conditions = {}
        for key, changes in self.changes.items():
            if not all(has_it(summary) for _, summary in changes):
                is_partial = any(summary.find_extent(template) == SOME for _, summary in changes)
                conditions[key] = self.admit(key, has_it)
                if is_partial or isinstance(self.values[key], list) or not conditions[key]:
                    return None
        return conditions

    def fit_switched_on(self, template):
        """Return the conditions of a bias that one switch adds beside a weight, or None."""
        module, _, last = template.rpartition(".")
        found = [(key, value, summary, read) for key, value, summary, read in self.others if template in summary.places]
        conditions = self.fit_presence(f"{module}.weight")
        if last == "bias" and conditions is not None and len(found) == 1:
            key, value, summary, read = found[0]
            if value is True and summary.find_extent(template) == ALL:
                return conditions | {other: classify(old) for other, old in read.items()} | {key: ["true"]}
        return None

    def fit_untied(self, template):
        """Return the conditions under which a name that may be tied is not, or None."""
        flags = [key for key in self.values if key.endswith("tie_word_embeddings")]
        untying = [key for key, _, summary, _ in self.others if template in summary.places.keys() - summary.tied]
        is_tied = template in self.base.tied
        changing = {key for key, _, s, _ in self.others if template in s.places and (template in s.tied) != is_tied}
        if not flags or (is_tied and not untying) or not changing <= set(flags):
            return None
        return {key: ["false", "null"] if self.values[key] is None else ["false"] for key in flags}

    def fit_name(self, template):
        conditions = self.fit_presence(template) if template in self.base.places else self.fit_switched_on(template)
        facts = {"if": conditions or {}}
        if any(template in summary.tied for summary in self.summaries):
            if conditions is None or (untied := self.fit_untied(template)) is None:
                return {"optional": True}
            facts["if"] |= untied
        if any(template in summary.ignored for summary in self.summaries):
            return {"optional": True}
        if conditions is None:
            stack = find_stack(template)
            # One change says too little of the names that it adds, and a number after `_` counts something unknown.
            if template not in self.base.places or (not stack and re.search(r"_\d+\.", template)):
                return {"optional": True}
            pattern = (
                find_stack(template),
                *(frozenset(summary.places.get(template, ())) for summary in self.summaries),
            )
            facts["group"] = self.groups.setdefault(pattern, len(self.groups))
        if len(ranks := {len(shape) for shape in self.base.shapes.get(template, ())}) == 1:
            [axes] = ranks
            facts["shape"] = [self.fit_size(lambda one, i=i: one.find_size(template, i, axes)) for i in range(axes)]
            if any(len(shape) != axes for summary in self.summaries for shape in summary.shapes.get(template, ())):
                del facts["shape"]
        return {field: value for field, value in facts.items() if value != {}}

    def fit(self):
        observed = self.observed
        templates = dict.fromkeys(template for summary in self.summaries for template in summary.places)
        stacks = [stack for stack in self.base.layers if stack.count("*") == 1]
        counts = {stack: self.fit_size(lambda summary, stack=stack: summary.count_layers(stack)) for stack in stacks}
        # Nothing is known of a key that the code reads, and that no change of which gave a model.
        numbers = {key for key, value in self.values.items() if is_number(value)}
        stuck = {key for key in numbers if not any(is_number(value) for value, _ in self.changes.get(key, ()))}
        fixed = {key for key in self.values if key not in numbers and not self.changes.get(key)}
        fixed -= {key for key in fixed if isinstance(self.values[key], str | list)}
        seen = (observed["base"], *(seen for _, _, seen, _ in observed["changes"] if seen))
        return {
            **{field: observed[field] for field in ("prefix", "float32", "types", "submodels", "aliases")},
            "defaults": observed["defaults"] | {"num_labels": 2},
            "if": {key: classify(self.values[key]) for key in sorted(fixed)},
            "shapes if": {key: spell(self.values[key]) for key in sorted(stuck)},
            "ties": {target: source for one in seen for target, source in one["ties"].items()},
            "stacks": {stack: count for stack, count in counts.items() if count and count[1]},
            "names": {template: self.fit_name(template) for template in templates},
        }


def drop_refuted(name, entry, trials):
    """Forget whatever is wrong for a model that the facts were not drawn from."""
    for config, seen in trials:
        expectation, summary = Expectation(name, entry, config), Summary(seen)
        for stack, formula in list(entry["stacks"].items()):
            if expectation.compute_size(formula) not in (None, summary.count_layers(stack)):
                del entry["stacks"][stack]
        for parameter, shape in list(expectation.list_parameters(list(filter(expectation.knows, seen["shapes"])))):
            facts, real = entry["names"][to_template(parameter)[0]], seen["shapes"].get(parameter)
            if real is None or parameter in seen["ties"] or parameter in seen["ignored"]:
                facts.clear()
                facts["optional"] = True
            elif shape is not None and len(shape) != len(real):
                facts.pop("shape", None)
            elif shape is not None and "shape" in facts:
                facts["shape"] = [
                    f if n in (None, m) else None for f, n, m in zip(facts["shape"], shape, real, strict=True)
                ]


def make_entry(name, observed):
    entry = Fitter(observed).fit()
    drop_refuted(name, entry, observed["trials"])
    used = json.dumps([entry[field] for field in ("if", "shapes if", "stacks", "names")])
    entry["defaults"] = {key: value for key, value in entry["defaults"].items() if json.dumps(key) in used}
    entry["aliases"] = {alias: key for alias, key in entry["aliases"].items() if json.dumps(key) in used}
    return entry


def observe_all(folder):
    os.environ["HF_HUB_OFFLINE"] = "1"  # a few classes would fetch kernels or configs
    sys.path.insert(0, str(ROOT / "tests"))
    import observe_models

    from support.meta_models import list_model_classes, skip_initialisation

    warnings.simplefilter("ignore")
    skip_initialisation()
    observe_models.watch_configs()
    for name in list_model_classes():
        if not (path := folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(observe_models.observe(name)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--fit-only", action="store_true", help="use the observations that are there")
    options = parser.parse_args()
    options.cache.mkdir(exist_ok=True)
    if not options.fit_only:
        observe_all(options.cache)
    rows = [["transformers", version("transformers")]]
    for path in sorted(options.cache.glob("*.pickle")):
        if not path.stem.startswith(LEFT_OUT) and (observed := pickle.loads(path.read_bytes())):
            rows.append([path.stem, make_entry(path.stem, observed)])
    text = "".join(json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (ROOT / "src/weightsmith/naming" / TABLE).write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
