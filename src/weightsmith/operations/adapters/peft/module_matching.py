"""Finding where an adapter's modules lie in the base: by name, by transformers' rules, or by one change of prefix."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.key_mapping import KeyMapping
from weightsmith.naming.parameter_views import ParameterView

_LAYERS = re.compile(r"(?<![^.])[^.]+\.\d+(?![^.])")  # such as layers.7


class AdapterModule(NamedTuple):
    """A module, and the parameters that the adapter may mean in it. It is met when one of them exists."""

    module: str
    leaves: frozenset[str]
    optional: bool = False


class ModuleMatch(NamedTuple):
    slots: dict[str, ParameterView]  # by the adapter's names
    unmet: list[AdapterModule]
    rewrite: tuple[str, str] = ("", "")


def is_in_a_layer(name: str) -> bool:
    return bool(_LAYERS.search(name))


def match_modules(
    needs: Sequence[AdapterModule], spellings: Sequence[KeyMapping], renames: Mapping[str, str], label: str
) -> ModuleMatch:
    """One spelling has to explain the whole adapter. If none does, the result is the nearest miss."""

    def attempt(spelling: KeyMapping, rewrite: tuple[str, str]) -> ModuleMatch:
        homes = ModuleMatch({}, [], rewrite)
        for need in needs:
            found = _look_up(need, spelling, spellings[-1], renames, rewrite)
            homes.slots.update(found)
            if not found and not need.optional:
                homes.unmet.append(need)
        return homes

    attempts = [attempt(spelling, ("", "")) for spelling in spellings]
    if all(homes.unmet for homes in attempts):
        for spelling, homes in list(zip(spellings, attempts, strict=True)):
            rewritten = (attempt(spelling, rewrite) for rewrite in _propose_prefixes(homes.unmet, spelling, renames))
            attempts += [one for one in rewritten if len(set(one.slots.values())) == len(one.slots)]
    complete = [homes for homes in attempts if not homes.unmet]
    if not complete:
        return min(attempts, key=lambda homes: len(homes.unmet))
    slots: dict[str, ParameterView] = {}
    for name, slot in (item for homes in complete for item in homes.slots.items()):
        if (first := slots.setdefault(name, slot)) != slot and not first.unsupported:
            raise WeightsmithError(
                f"{label} is ambiguous: its {name} could be {abridge(first.names, 1)} or {abridge(slot.names, 1)} in "
                "the base. Say which with `rename={OLD: NEW}`, which replaces OLD in the adapter's names."
            )
    return ModuleMatch(slots, [], complete[0].rewrite)


def _look_up(
    need: AdapterModule, spelling: KeyMapping, on_disk: KeyMapping, renames: Mapping[str, str], rewrite: tuple[str, str]
) -> dict[str, ParameterView]:
    stem, is_renamed = _rename(need, renames)
    old, new = rewrite
    tries = [(on_disk, stem)] if is_renamed else []
    if stem.startswith(old):
        tries.append((spelling, new + stem.removeprefix(old)))
    if not stem.startswith(old) or not is_in_a_layer(stem):  # such as a head, which stays at the top
        tries.append((spelling, stem))
    for names, start in tries:
        if found := {
            join_name(need.module, leaf): names[start + leaf] for leaf in need.leaves if start + leaf in names
        }:
            return found
    return {}


def _rename(need: AdapterModule, renames: Mapping[str, str]) -> tuple[str, bool]:
    stem, is_renamed = join_name(need.module, ""), False
    for old, new in renames.items():
        is_renamed |= old in stem
        stem = stem.replace(old, new, 1)
    return stem, is_renamed


def join_name(module: str, leaf: str) -> str:
    return f"{module}.{leaf}" if module else leaf


def _propose_prefixes(
    unmet: Collection[AdapterModule], spelling: KeyMapping, renames: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    """The prefixes that would give one homeless module a home, by only adding, removing or reordering wrappers."""
    need = max(unmet, key=lambda need: is_in_a_layer(need.module))
    stem, _ = _rename(need, renames)
    cut = layers.start() if (layers := _LAYERS.search(stem)) else stem.rfind(".", 0, -1) + 1
    tails = [f".{stem[cut:]}{leaf}" for leaf in need.leaves]
    heads = {
        f".{name}"[1 : 2 - len(tail) + len(name)] for tail in tails for name in spelling if f".{name}".endswith(tail)
    }
    for head in sorted(heads):
        old, new = stem[:cut].split(".")[:-1], head.split(".")[:-1]
        if is_in_a_layer(head) or not (set(old) <= set(new) or set(new) <= set(old)):
            continue
        while old and new and old[-1] == new[-1]:
            old, new = old[:-1], new[:-1]
        yield "".join(f"{part}." for part in old), "".join(f"{part}." for part in new)
