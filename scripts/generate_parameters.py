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
import posixpath
import re
import sys
import warnings
from collections import Counter, defaultdict
from fractions import Fraction
from functools import cache
from importlib.metadata import version
from pathlib import Path

from weightsmith.naming import expected
from weightsmith.naming.expected import TABLE, Expectation, classify, select_layers

ROOT = Path(__file__).parent.parent
find_stack, to_template = cache(expected.find_stack), cache(expected.to_template)  # most names recur
# Two switches together change the shapes of these heads, which changing one key at a time does not show.
LEFT_OUT = ("PatchTSTFor", "PatchTSMixerFor")
ALL, SOME, NONE = "all", "some", "none"  # of a stack's layers


class Summary:
    """One model's names by template."""

    def __init__(self, seen):
        self.places, self.shapes = defaultdict(set), defaultdict(set)
        self.layers = defaultdict(dict, {"": {(): set()}})
        for name, shape in seen["shapes"].items():
            template, indices = to_template(name)
            self.places[template].add(indices)
            self.shapes[template].add(shape)
            self.layers[find_stack(template)].setdefault(indices, set()).add(template)
        ties = {(to_template(name)[0], to_template(source)[0]) for name, source in seen["ties"].items()}
        self.tied = {template for template, source in ties if template != source}
        self.shared = {template for template, source in ties if template == source}  # between layers
        self.ignored = {to_template(name)[0] for name in seen["ignored"]}

    def find_extent(self, template):
        places = self.places.get(template)
        return NONE if not places else ALL if places == self.layers[find_stack(template)].keys() else SOME

    def find_size(self, template, axis, axes):
        """Return the size that all layers have, or else "mixed"; or None if there is no such tensor."""
        sizes = {shape[axis] if len(shape) == axes else "mixed" for shape in self.shapes.get(template, ())}
        return "mixed" if len(sizes) > 1 else next(iter(sizes), None)

    def count_layers(self, stack):
        layers = self.layers.get(stack, {})
        return len(layers) if layers.keys() == {(index,) for index in range(len(layers))} else "mixed"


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

    def fit_place(self, template):
        """Find a way to tell which layers have a name, with the fewest conditions. See `select_layers`."""
        stack, places = find_stack(template), self.base.places[template]
        layers = self.base.layers[stack]
        limits = [{}, *({"at": [axis, at]} for axis in range(stack.count("*")) for at in ("first", "later", "last"))]
        for key, value in self.values.items():
            if isinstance(value, list) and all(isinstance(word, str) for word in value):
                limits += [{"listed": [key, word]} for word in dict.fromkeys(value)]
        neighbours = sorted(set.intersection(*(layers[indices] for indices in places)) - {template})
        rules = [rule | limit for limit in limits for rule in (*({"beside": [name]} for name in neighbours), {})]
        rules += [{"numbers": sorted({indices[-1] for indices in places})}] if stack else []
        rules = [rule for rule in rules if set(select_layers(rule, layers, self.values.get)) == places]
        fitted = [(rule, found) for rule in rules if (found := self.fit_rule(template, rule)) is not None]
        if not fitted:
            return {}
        rule, conditions = min(fitted, key=lambda pair: len(pair[1]))
        if "beside" in rule:  # a switch may put another name in the neighbour's place
            module = posixpath.commonpath([name.replace(".", "/") for name in (template, *rule["beside"])]).replace(
                "/", "."
            )
            names = {name for one in self.summaries for name in one.places if name not in self.base.places}
            for name in sorted(name for name in names if name.startswith(module) and find_stack(name) == stack):
                if self.fit_rule(template, rule | {"beside": [*rule["beside"], name]}) == conditions:
                    rule["beside"].append(name)
        return rule | {"if": conditions}

    def fit_rule(self, template, rule):
        """Return the conditions under which each layer that the rule selects has the name, or None."""
        conditions = {}
        for key, changes in self.changes.items():
            wrong = []
            for value, summary in changes:
                layers = summary.layers.get(find_stack(template), {})
                selected = select_layers(rule, layers, (self.values | {key: value}).get)
                wrong += [] if set(selected) <= summary.places.get(template, set()) else [summary]
            if wrong:
                is_list, is_usual = isinstance(self.values[key], list), key in self.observed["unshrunk"]
                conditions[key] = None if is_list else self.admit(key, lambda one, wrong=wrong: one not in wrong)
                if not conditions[key] and is_usual:  # an exact value helps only if real models have it
                    conditions[key] = [json.dumps(self.values[key])]
                if not conditions[key]:
                    return None
        return conditions

    def fit_replacement(self, template):
        """Return the facts of a matrix that one switch adds together with another, as a gated T5 has, or None."""
        found = [(key, value, summary, read) for key, value, summary, read in self.others if template in summary.places]
        key, value, summary, read = found[-1]
        module = template.rsplit(".", 2)[0]
        twins = [name for name in summary.places if name != template and name.rsplit(".", 2)[0] == module]
        twins = [name for name in twins if name not in self.base.places and name.endswith(".weight")]
        twins = [
            name for name in twins if all(one.places.get(name) == one.places.get(template) for one in self.summaries)
        ]
        if twins and template.endswith(".weight") and "*" in module and not read and isinstance(value, bool):
            return {"beside": twins, "if": {key: classify(value)}}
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
        if any(template in summary.shared for summary in self.summaries):
            facts["shared"] = True
        if conditions is None:
            stack = find_stack(template)
            # One change says too little of the names that it adds, and a number after `_` counts something unknown.
            if template not in self.base.places:
                return self.fit_replacement(template) or {"optional": True}
            if not stack and re.search(r"_\d+\.", template):
                conditions = self.fit_rule(template, {})
                return {"if": conditions} if conditions else {"optional": True}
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

    def fit_names(self, templates, counted):
        names = {template: self.fit_name(template) for template in templates}
        sizes = Counter(facts.get("group") for facts in names.values())
        for template, facts in names.items():
            if "group" in facts and sizes[facts["group"]] == 1 and (place := self.fit_place(template)):
                del facts["group"]  # a group of one tells nothing
                facts |= {field: value for field, value in place.items() if value != {}}
        # A name that is alone in a list of modules takes its place in the list with it.
        stacks = Counter(find_stack(template) for template in self.base.places)
        for template in (name for name in self.base.places if stacks[find_stack(name)] == 1 and "*" in name):
            if not names[template].keys() - {"if", "shape", "shared"} and find_stack(template) not in counted:
                numbers = sorted({indices[-1] for indices in self.base.places[template]})
                if len(numbers) > 1 and (conditions := self.fit_rule(template, {"numbers": numbers})) is not None:
                    names[template] |= {"numbers": numbers, "if": names[template].get("if", {}) | conditions}
        return names

    def fit(self):
        observed = self.observed
        templates = dict.fromkeys(template for summary in self.summaries for template in summary.places)
        stacks = [stack for stack in self.base.layers if stack.count("*") == 1]
        counts = {stack: self.fit_size(lambda summary, stack=stack: summary.count_layers(stack)) for stack in stacks}
        counts = {stack: count for stack, count in counts.items() if count and count[1]}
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
            "stacks": counts,
            "names": self.fit_names(templates, counts),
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
            is_tied = parameter in seen["ties"] and not facts.get("shared")
            if real is None or is_tied or parameter in seen["ignored"]:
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
    used = json.dumps([entry[field] for field in ("if", "shapes if", "stacks", "names")]).replace("==", '""')
    entry["defaults"] = {key: value for key, value in entry["defaults"].items() if json.dumps(key) in used}
    entry["aliases"] = {alias: key for alias, key in entry["aliases"].items() if json.dumps(key) in used}
    return entry


def observe_all(folder, swept_only):
    os.environ["HF_HUB_OFFLINE"] = "1"  # a few classes would fetch kernels or configs
    sys.path.insert(0, str(ROOT / "tests"))
    import observe_models

    from support.meta_models import list_model_classes, list_swept_classes, skip_initialisation

    warnings.simplefilter("ignore")
    skip_initialisation()
    observe_models.watch_configs()
    for name in [*list_swept_classes(), *([] if swept_only else list_model_classes())]:
        if not (path := folder / f"{name}.pickle").exists():
            path.write_bytes(pickle.dumps(None))  # so that a run beside this one passes over it
            path.write_bytes(pickle.dumps(observe_models.observe(name)))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--fit-only", action="store_true", help="use the observations that are there")
    parser.add_argument("--swept", action="store_true", help="renew only the classes of the architecture sweep")
    options = parser.parse_args()
    options.cache.mkdir(exist_ok=True)
    if not options.fit_only:
        observe_all(options.cache, options.swept)
    table = ROOT / "src/weightsmith/naming" / TABLE
    rows = dict(map(json.loads, gzip.decompress(table.read_bytes()).splitlines()))
    if rows.pop("transformers") != version("transformers") or not options.swept:
        rows = {}
    for path in sorted(options.cache.glob("*.pickle")):
        if not path.stem.startswith(LEFT_OUT) and (observed := pickle.loads(path.read_bytes())):
            rows[path.stem] = make_entry(path.stem, observed)
    text = "".join(
        json.dumps(row, separators=(",", ":")) + "\n"
        for row in [("transformers", version("transformers")), *sorted(rows.items())]
    )
    table.write_bytes(gzip.compress(text.encode(), mtime=0))


if __name__ == "__main__":
    main()
