"""What transformers knows about a model and its files do not say, from scripts/generate_architectures.py."""

import json
import re
from collections.abc import Iterator, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

BARE_MODEL = "FEATURE_EXTRACTION"  # classes are listed by PEFT's task types

_ONE_TENSOR = re.compile(r"[\w.]+(weight|bias)")


@cache
def load_table() -> dict[str, Any]:
    contents: dict[str, Any] = json.loads((files("weightsmith.naming") / "architectures.json").read_bytes())
    return contents


class Architecture:
    """The table's entries for one config.json. An unknown model has none."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        listed = config.get("architectures")
        self.model_class: str | None = str(listed[0]) if isinstance(listed, list) and listed else None
        self.model_type = str(config.get("model_type"))
        self.parts = dict(_list_nested_types(config))
        self.is_known = self.model_type in load_table()["types"] and not config.get("auto_map")
        self.prefix: str = _look_up(self.model_type).get("prefix", "model")  # of the bare model, in one with a head
        self.classes: Mapping[str, str] = _look_up(self.model_type).get("classes", {})
        entries = [_look_up(name) for name in (self.model_type, *self.parts)]
        self.transposed_layers = {layer for entry in entries for layer in entry.get("transposed_layers", ())}
        self.transposes_experts = any(entry.get("transposed_experts") for entry in entries)

    def ties(self, model_class: str | None) -> dict[str, str]:
        """Map each tied name in memory to its source."""
        bare = self.classes.get(BARE_MODEL)
        inner = {} if bare == model_class else load_table()["ties"].get(bare, {})
        prefixed = {f"{self.prefix}.{name}": f"{self.prefix}.{source}" for name, source in inner.items()}
        return {**prefixed, **load_table()["ties"].get(model_class, {})}

    def is_shared(self, name: str) -> bool:
        """Tell whether the tensor lies in a module that a tied model stores once and runs in several places."""
        sources = (source for kind in (self.classes.get(BARE_MODEL), self.model_class) for source in _sources(kind))
        names = (name, name.removeprefix(f"{self.prefix}."))
        return any(re.match(source, one) for source in sources if not _ONE_TENSOR.fullmatch(source) for one in names)

    def rule_sets(self, task: str | None) -> list[tuple[str, str]]:
        """List the keys of the rules that transformers may apply on loading, in order, each after its scope."""
        roots = [name for name in (self.classes.get(task or ""), self.model_class) if name]
        scoped = [
            *(("root", (name, self.model_type)) for name in roots or [self.model_type]),
            ("bare", (self.classes.get(BARE_MODEL), self.model_type)),
            *((scope, (_look_up(part).get("classes", {}).get(BARE_MODEL), part)) for part, scope in self.parts.items()),
        ]
        found: dict[str, str] = {}
        for scope, names in scoped:
            if key := next((name for name in names if name in load_table()["rules"]), None):
                found.setdefault(key, scope)
        return [(scope, key) for key, scope in found.items()]


def _look_up(model_type: str) -> Mapping[str, Any]:
    entry: Mapping[str, Any] = load_table()["types"].get(model_type, {})
    return entry


def _sources(model_class: str | None) -> Iterator[str]:
    yield from load_table()["ties"].get(model_class, {}).values()


def _list_nested_types(config: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for key, section in config.items():
        if isinstance(section, dict):
            if isinstance(section.get("model_type"), str):
                yield section["model_type"], key if key in ("text_config", "encoder") else "part"
            yield from _list_nested_types(section)
