"""Finding where an adapter's modules lie in the base: by name, by transformers' rules, or by one change of prefix."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.key_mapping import KeyMapping
from weightsmith.naming.layers import is_numbered, split_indices
from weightsmith.naming.matching import PrefixChange, find_prefix_change


class AdapterModule(NamedTuple):
    """A module that an adapter has tensors for. It matches if the base has one of these parameters in it."""

    name: str
    parameters: frozenset[str]
    optional: bool = False


class ModuleMatch(NamedTuple):
    views: KeyMapping  # by the adapter's names
    unmatched: list[AdapterModule]
    prefix_change: PrefixChange = ("", "")


def match_modules(
    modules: Sequence[AdapterModule], mappings: Sequence[KeyMapping], renames: Mapping[str, str], label: str
) -> ModuleMatch:
    """Match each of the adapter's modules to parameters of the base.

    Tries the names of each release of transformers, and then one change of prefix. If no attempt matches every
    module, returns the one with the fewest unmatched. Refuses if two match everything but disagree.
    """

    def attempt(mapping: KeyMapping, change: PrefixChange) -> ModuleMatch:
        match = ModuleMatch({}, [], change)
        for module in modules:
            match.views.update(found := _look_up(module, mapping, mappings[-1], renames, change))
            if not found and not module.optional:
                match.unmatched.append(module)
        return match

    attempts = [attempt(mapping, ("", "")) for mapping in mappings]
    if all(match.unmatched for match in attempts):
        for mapping, match in list(zip(mappings, attempts, strict=True)):
            changed = (attempt(mapping, change) for change in _propose_prefixes(match.unmatched, mapping, renames))
            attempts += [one for one in changed if len(set(one.views.values())) == len(one.views)]
    if not (complete := [match for match in attempts if not match.unmatched]):
        return min(attempts, key=lambda match: len(match.unmatched))
    views: KeyMapping = {}
    for name, view in (item for match in complete for item in match.views.items()):
        if (first := views.setdefault(name, view)) != view and not first.unsupported:
            raise WeightsmithError(
                f"{label} is ambiguous: its {name} could be {abridge(first.names, 1)} or {abridge(view.names, 1)} in "
                "the base. Say which with `rename={OLD: NEW}`, which replaces OLD in the adapter's names."
            )
    return ModuleMatch(views, [], complete[0].prefix_change)


def _look_up(
    module: AdapterModule, mapping: KeyMapping, stored: KeyMapping, renames: Mapping[str, str], change: PrefixChange
) -> KeyMapping:
    (stem, is_renamed), (old, new) = _rename(module, renames), change
    tries = [(stored, stem)] if is_renamed else []
    if stem.startswith(old):
        tries.append((mapping, new + stem.removeprefix(old)))
    if not stem.startswith(old) or not is_numbered(stem):  # such as a head, which stays at the top
        tries.append((mapping, stem))
    for views, start in tries:
        if found := {_join(module.name, p): views[start + p] for p in module.parameters if start + p in views}:
            return found
    return {}


def _rename(module: AdapterModule, renames: Mapping[str, str]) -> tuple[str, bool]:
    stem, is_renamed = _join(module.name, ""), False
    for old, new in renames.items():
        is_renamed |= old in stem
        stem = stem.replace(old, new, 1)
    return stem, is_renamed


def _join(module: str, parameter: str) -> str:
    return f"{module}.{parameter}" if module else parameter


def _propose_prefixes(
    unmatched: Collection[AdapterModule], mapping: KeyMapping, renames: Mapping[str, str]
) -> Iterator[PrefixChange]:
    """List the changes of prefix that would match one of the modules, preferably one in a layer."""
    module = max(unmatched, key=lambda module: is_numbered(module.name))
    stem, _ = _rename(module, renames)
    cut = split_indices(stem)[0][0].rfind(".", 0, -1) + 1  # before `layers.7`, or else before the last part
    tails = [f".{stem[cut:]}{parameter}" for parameter in module.parameters]
    prefixes = {f".{name}".removesuffix(tail)[1:] for tail in tails for name in mapping if f".{name}".endswith(tail)}
    changes = (find_prefix_change(stem[:cut].removesuffix("."), p) for p in sorted(prefixes) if not is_numbered(p))
    return filter(None, changes)
