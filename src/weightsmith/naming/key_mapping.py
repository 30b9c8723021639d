"""The names that a checkpoint's tensors have in memory, which differ between releases of transformers."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.naming.architectures import Architecture, load_table
from weightsmith.naming.layers import split_indices
from weightsmith.naming.parameter_views import ParameterView

KeyMapping = dict[str, ParameterView]  # by the names of the parameters

# The config does not say where a part lies in the model. Its rules start at any dot, but not in names with these.
_ELSEWHERE = {
    "text_config": ("vision", "visual", "audio_tower"),
    "encoder": ("decoder.",),
    "part": ("language_model.",),
}
IN_STEP = "GroupWeightRename"  # each pattern to its own target, provided that the first one occurs
_FIT = "Fit"  # a transpose where the shapes demand it, which names cannot tell


class ConversionRule:
    """One of transformers' renames or converters, matched as it matches them."""

    def __init__(self, entry: Mapping[str, Any], scope: str, prefix: str) -> None:
        self.targets: list[str] = entry["to"]
        self.steps: list[list[Any]] = entry.get("steps", [])
        self.special: str | None = entry.get("special")  # a rename that transformers does in code
        self.skipped = f"{prefix}." if scope == "bare" else ""
        self.elsewhere = _ELSEWHERE.get(scope, ())
        self.patterns = [_compile(pattern, anywhere=scope in _ELSEWHERE) for pattern in entry["from"]]

    def apply(self, name: str) -> tuple[int, list[str]] | None:
        """Return the number of the pattern that matched, and the new name for each target."""
        rest = name.removeprefix(self.skipped)
        for index, pattern in enumerate(self.patterns):
            if (match := pattern.search(rest)) and not any(word in name for word in self.elsewhere):
                before, after = name[: len(name) - len(rest) + match.start()], rest[match.end() :]
                group = (match[1] or "") if pattern.groups else ""
                return index, [before + target.replace("\\1", group) + after for target in self.targets]
        return None

    def make_view(self, groups: Mapping[int, list[str]], target: int) -> ParameterView:
        view = ParameterView(tuple(tuple(sorted(groups[index], key=split_indices)) for index in sorted(groups)))
        for operation, *axes in self.steps:
            if operation == "MergeModulelist" and axes == [0]:
                view = replace(view, stacked=True)
            elif operation == "Concatenate":
                view = replace(view, axis=axes[0])
            elif operation == "Chunk":
                view = replace(view, axis=axes[0], chunk=(target, len(self.targets)))
            elif operation == "Transpose":
                view = replace(view, exchanged=(axes[0], axes[1]))
            elif operation != _FIT:
                return replace(view, unsupported=operation)
        is_whole = len(groups) == len(self.patterns) and (view.stacked or len(view.names) == len(groups))
        return view if is_whole else replace(view, unsupported=self.steps[0][0])


def list_key_mappings(names: Collection[str], architecture: Architecture, task: str | None) -> Iterator[KeyMapping]:
    """List the mappings that releases of transformers may have used, from today's to the names as stored."""
    sets = architecture.rule_sets(task)
    subsets = [sets, *(sets[:i] + sets[i + 1 :] for i in range(len(sets))), *(sets[:i] for i in range(len(sets)))]
    for subset in sorted(dict.fromkeys(map(tuple, subsets)), key=len, reverse=True):
        yield map_keys(names, load_rules(architecture, subset))


def load_rules(architecture: Architecture, sets: Sequence[tuple[str, str]]) -> list[ConversionRule]:
    listed = (*sets, ("root", "legacy"))
    entries = ((entry, scope) for scope, key in listed for entry in load_table()["rules"][key])
    return [ConversionRule(entry, scope, architecture.prefix) for entry, scope in entries]


def may_store_transposed(architecture: Architecture) -> bool:
    """Tell whether transformers loads the model's fused experts from either orientation."""
    return any([_FIT] in rule.steps for rule in load_rules(architecture, architecture.rule_sets(None)))


def map_keys(names: Collection[str], rules: Sequence[ConversionRule]) -> KeyMapping:
    """Apply all renames in turn, and then the first converter that matches."""
    current = {name: name for name in names}
    special: dict[str, str | None] = {}
    for rule in (rule for rule in rules if not rule.steps):
        matches = {stored: match for stored, name in current.items() if (match := rule.apply(name))}
        if rule.special != IN_STEP:
            current |= {stored: targets[0] for stored, (_, targets) in matches.items()}
            special |= dict.fromkeys(matches if rule.special else (), rule.special)
        elif any(index == 0 for index, _ in matches.values()):
            current |= {stored: targets[index] for stored, (index, targets) in matches.items()}
    converters = [rule for rule in rules if rule.steps]
    mapping: KeyMapping = {}
    converted: dict[tuple[ConversionRule, tuple[str, ...]], dict[int, list[str]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for stored, name in current.items():
        for rule in converters:
            if match := rule.apply(name):
                converted[rule, tuple(match[1])][match[0]].append(stored)
                break
        else:
            problem = "a rename of two tensors to one" if name in mapping else special.get(stored)
            mapping[name] = ParameterView(((stored,),), unsupported=problem)
    for (rule, targets), groups in converted.items():
        mapping |= {name: rule.make_view(groups, index) for index, name in enumerate(targets)}
    return mapping


def _compile(pattern: str, anywhere: bool) -> re.Pattern[str]:
    pattern = pattern.replace("*.", r".*\.") + (r"(?!\w)" if pattern[-1:].isalnum() else "")
    return re.compile(r"(?<![^.])" + pattern[1:] if anywhere and pattern.startswith("^") else pattern)
