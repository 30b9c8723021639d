"""The parameters that a class of transformers has under a config, from scripts/generate_parameters.py.

The table lists each name with `*` for its numbers, under these fields, any of which may be absent:

- `if`: the values that keys of the config must have, as `classify` gives them, for the name to be certain.
- `group`: only some layers have it, and one that has any name of the group has them all.
- `beside`, `listed`, `at`: only some layers have it, and no other name tells which. See `select_layers`.
- `numbers`: the values of its last `*`, in a list of modules that no key counts.
- `shared`: the layers that have it are tied, so one copy is enough.
- `optional`: transformers does not miss it, or nothing certain is known.
- `shape`: each axis as a factor, keys to multiply by, keys to divide by, and an `if`; or null if it is unknown.
"""

import gzip
import json
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from importlib.resources import files
from typing import Any, NamedTuple

from weightsmith.naming.architectures import BARE_MODEL, Architecture
from weightsmith.naming.layers import split_indices

TABLE = "parameters.jsonl.gz"
MOST_LAYERS = 10_000

PartialShape = tuple[int | None, ...]  # None is an axis of unknown size
Indices = tuple[int, ...]
Layers = Mapping[Indices, Collection[str]]  # the templates that each layer of a stack holds

_UNKNOWN = "?"  # the value of a key that is left out and has no fixed default


class Submodel(NamedTuple):
    path: str  # empty for the whole model
    model_class: str
    model_type: str
    section: str | None  # of the config


@cache
def _read_table() -> bytes:
    return gzip.decompress((files("weightsmith.naming") / TABLE).read_bytes())


@lru_cache(maxsize=16)
def read_entry(name: str) -> Mapping[str, Any] | None:
    """Parse only the line of one class."""
    table = _read_table()
    if (start := table.find(f"\n[{json.dumps(name)},".encode())) < 0:
        return None
    entry: Mapping[str, Any] = json.loads(table[start : table.index(b"\n", start + 1)])[1]
    return entry


def classify(value: object) -> list[str]:
    """Reduce a setting to what may decide whether a parameter exists: a number to its sign, a list to its words."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return ["+" if value > 0 else "0" if value == 0 else "-"]
    if isinstance(value, list) and value and all(isinstance(item, str) for item in value):
        return sorted(set(value))
    return [value if isinstance(value, str) else json.dumps(value)]


def to_template(name: str) -> tuple[str, Indices]:
    text, indices = split_indices(name)
    return "*".join(text), indices


def find_stack(template: str) -> str:
    """Return the name up to its last number, which is empty outside numbered modules."""
    return template[: template.rfind("*") + 1]


def select_layers(facts: Mapping[str, Any], layers: Layers, read: Callable[[str], Any]) -> list[Indices]:
    """Find the layers that meet all that a name's facts ask of them.

    `beside` asks for one of some other names, `listed` for a word at the layer's place in a list of the config, and
    `at` for the `first` or the `last` layer, or a `later` one than the first.
    """
    if "numbers" in facts:
        parents = dict.fromkeys(indices[:-1] for indices in layers)
        return [(*parent, number) for parent in parents for number in facts["numbers"]]
    selected = list(layers)
    if "beside" in facts:
        selected = [indices for indices in selected if any(name in layers[indices] for name in facts["beside"])]
    if "listed" in facts:
        key, word = facts["listed"]
        words = read(key) if isinstance(read(key), list) else []
        selected = [indices for indices in selected if words[indices[0] : indices[0] + 1] == [word]]
    if "at" in facts:
        axis, place = facts["at"]
        selected = [indices for indices in selected if _is_at(place, indices[axis], len(layers))]
    return selected


def _is_at(place: str, number: int, count: int) -> bool:
    return {"first": number == 0, "later": number > 0, "last": number == count - 1}[place]


class Expectation:
    """What the table is sure of for one class and config."""

    def __init__(self, model_class: str, entry: Mapping[str, Any], config: Mapping[str, Any]) -> None:
        self.model_class, self.entry, self.config = model_class, entry, config
        self.base_model_prefix: str = entry["prefix"]
        self.keep_in_fp32, self.keep_in_fp32_strict = entry["float32"]
        # A composite model may hold another type of part than the one that the table saw.
        self._other_sections = tuple(
            path
            for path, model_type in entry["types"].items()
            if path and self._find_section(path).get("model_type", model_type) != model_type
        )
        self._values: dict[str, Any] = {}
        submodels = [Submodel(*submodel) for submodel in entry["submodels"]]
        others = [part for part in submodels if (part.section or "").startswith(self._other_sections)]
        unknown = tuple(f"{part.path}." for part in others)
        self.submodels = [part for part in submodels if not f"{part.path}.".startswith(unknown)]
        self.templates = {name: facts for name, facts in entry["names"].items() if not name.startswith(unknown)}
        self._text_models = {f"{part.path}.": model for part in others if (model := self._expect_text_model(part))}
        for prefix, model in self._text_models.items():
            self.submodels += [part._replace(path=(prefix + part.path).rstrip(".")) for part in model.submodels]
            self.templates |= {prefix + name: {"optional": True} for name in model.templates}
            self.keep_in_fp32 = [*self.keep_in_fp32, *model.keep_in_fp32]
            self.keep_in_fp32_strict = [*self.keep_in_fp32_strict, *model.keep_in_fp32_strict]

    def _expect_text_model(self, part: Submodel) -> "Expectation | None":
        """Look up a language model that is made with `AutoModel`, and so may be of any type."""
        if part.section != "text_config." or part.model_class != _find_bare_class({"model_type": part.model_type}):
            return None
        section = self._find_section(part.section)
        return expect(_find_bare_class(section), section)

    def _find_section(self, path: str) -> Mapping[str, Any]:
        section: Any = self.config
        for key in filter(None, path.split(".")):
            section = section.get(key) if isinstance(section, dict) else None
        return section if isinstance(section, dict) else {}

    def read(self, key: str) -> Any:
        if key not in self._values:
            self._values[key] = self._look_up(key)
        return self._values[key]

    def _look_up(self, key: str) -> Any:
        if "==" in key:
            first, second = map(self.read, key.split("=="))
            return first == second if type(first) is type(second) is int else _UNKNOWN
        path, _, name = key.rpartition(".")
        section = self._find_section(path)
        if name == "num_labels" and isinstance(section.get("id2label"), dict):
            return len(section["id2label"])
        spellings = (name, *(alias.rpartition(".")[2] for alias, real in self.entry["aliases"].items() if real == key))
        if values := [section[spelling] for spelling in spellings if spelling in section]:
            return values[0] if all(value == values[0] for value in values) else _UNKNOWN
        # Old configs keep a missing section's keys at the top.
        has_defaults = section and not key.startswith(self._other_sections)
        return self.entry["defaults"].get(key, _UNKNOWN) if has_defaults else _UNKNOWN

    def holds(self, conditions: Mapping[str, Sequence[str]]) -> bool:
        return all(
            json.dumps(value := self.read(key)) in allowed or set(classify(value)) <= set(allowed)
            for key, allowed in conditions.items()
        )

    def compute_size(self, formula: Sequence[Any] | None) -> int | None:
        if formula is None:
            return None
        factor, numerators, denominators, conditions = formula
        above, below = ([self.read(key) for key in keys] for keys in (numerators, denominators))
        if not self.holds(conditions) or not all(type(n) in (int, float) and 0 < n < 2**40 for n in (*above, *below)):
            return None
        size = Fraction(factor) * math.prod(map(Fraction, above)) / math.prod(map(Fraction, below))
        return int(size) if size.denominator == 1 else None

    def knows(self, name: str) -> bool:
        return to_template(name)[0] in self.templates

    def list_parameters(self, loaded: Collection[str]) -> Iterator[tuple[str, PartialShape | None]]:
        """List the parameters that the model is sure to have. Those that it loads tell which kind each layer is."""
        layers: dict[str, dict[Indices, set[str]]] = defaultdict(dict, {"": {(): set()}})
        for template, indices in map(to_template, loaded):
            layers[find_stack(template)].setdefault(indices, set()).add(template)
        counts = {stack: self.compute_size(formula) for stack, formula in self.entry["stacks"].items()}
        for stack, count in counts.items():
            if count is not None and count <= MOST_LAYERS:
                layers[stack] = {(index,): layers[stack].get((index,), set()) for index in range(count)}
        overridden = any(self._find_section(path).get("per_layer_config") for path in self.entry["types"])
        has_shapes = self.holds(self.entry["shapes if"])
        for template, facts in self.templates.items():
            if not facts.get("optional") and self.holds(facts.get("if", {})):
                stack = find_stack(template)
                is_known = has_shapes and "shape" in facts and not (overridden and stack)
                shape = tuple(map(self.compute_size, facts["shape"])) if is_known else None
                yield from ((_fill(template, indices), shape) for indices in self._place(template, layers[stack]))
        for prefix, model in self._text_models.items():
            inside = [name.removeprefix(prefix) for name in loaded if name.startswith(prefix)]
            yield from ((prefix + name, shape) for name, shape in model.list_parameters(inside))

    def _place(self, template: str, layers: Layers) -> list[Indices]:
        facts = self.templates[template]
        if "group" in facts:
            facts = {**facts, "beside": self._groups[facts["group"]]}
        selected = sorted(select_layers(facts, layers, self.read))
        if not facts.get("shared"):
            return selected
        held = [indices for indices in selected if template in layers.get(indices, ())]
        covered = {indices[1:] for indices in held}
        firsts = {indices[1:]: indices for indices in reversed(selected) if indices[1:] not in covered}
        return [*held, *firsts.values()]

    @cached_property
    def _groups(self) -> Mapping[int, list[str]]:
        groups = defaultdict(list)
        for template, facts in self.templates.items():
            groups[facts.get("group")].append(template)
        return groups

    def list_stand_ins(self, name: str) -> list[str]:
        """List the names that may be tied to this one, any of which transformers would load in its place."""
        ties: Mapping[str, str] = self.entry["ties"]
        return [target for target, source in ties.items() if source == name]


def expect(model_class: str, config: Mapping[str, Any]) -> Expectation | None:
    """Return None for a class that the table lacks, or a config unlike those that it was made from."""
    entry = read_entry(model_class)
    if not entry or config.get("model_type") != entry["types"][""]:
        return None
    model = Expectation(model_class, entry, config)
    return model if model.holds(entry["if"]) else None


def _find_bare_class(config: Mapping[str, Any]) -> str:
    return Architecture(config).classes.get(BARE_MODEL, "")


def _fill(template: str, indices: Indices) -> str:
    return template.replace("*", "{}").format(*indices)
