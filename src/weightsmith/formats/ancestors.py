"""A record's history as JSON that names each ancestor once. docs/formats.md specifies it.

Earlier records came with their models, so they may have any shape.
"""

import json
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import xxhash

from weightsmith.tensors.graph import walk

ANCESTORS, REFERENCE = "ancestors", "ancestor"
DEEPEST = 32  # entries inside each other; JSON parsers recurse


def list_entries(history: Any, ancestors: Mapping[str, Any]) -> list[Any]:
    """List each entry of a history once, after those that it was made from."""
    return walk(
        history, lambda entry: [ancestors[key]] if (key := _find_key(entry, ancestors)) else _list_parents(entry)
    )


def _find_key(entry: Any, ancestors: Mapping[str, Any]) -> str | None:
    """Return the key under which an entry is stored, if it is a reference."""
    key = entry.get(REFERENCE) if isinstance(entry, dict) else None
    return key if isinstance(key, str) and key in ancestors else None


def get_ancestors(record: Mapping[str, Any]) -> dict[str, Any]:
    return dict(found) if isinstance(found := record.get(ANCESTORS), dict) else {}


def fold_history(history: dict[str, Any], ancestors: Mapping[str, Any]) -> dict[str, Any]:
    """Return the record's `history`, and `ancestors` if an entry with parents is used twice or lies very deep."""
    table: dict[str, Any] = {}  # every entry with parents, by a hash, with references to them
    folded: dict[int, Any] = {}
    for entry in list_entries(history, ancestors):
        if key := _find_key(entry, ancestors):
            folded[id(entry)] = folded.get(id(ancestors[key]))  # None where a damaged record has a cycle
        elif _list_parents(entry):
            shallow = _map_parents(entry, lambda parent: folded.get(id(parent)))
            table[key := xxhash.xxh3_128_hexdigest(json.dumps(shallow).encode())] = shallow
            folded[id(entry)] = {name: entry[name] for name in ("name", "operation") if name in entry} | {
                REFERENCE: key
            }
        else:
            folded[id(entry)] = entry
    uses = Counter(_find_key(parent, table) for entry in table.values() for parent in _list_parents(entry))
    apart: list[str] = []

    def expand(entry: Any, depth: int) -> Any:
        if not (key := _find_key(entry, table)):
            return entry
        if uses[key] > 1 or depth >= DEEPEST:
            apart.append(key)
            return entry
        return _map_parents(table[key], lambda parent: expand(parent, depth + 1))

    history, kept = expand(folded[id(history)], 0), {}
    for key in apart:  # the list grows meanwhile
        if key not in kept:
            kept[key] = _map_parents(table[key], lambda parent: expand(parent, 1))
    return {"history": history, ANCESTORS: kept} if kept else {"history": history}


def _list_parents(entry: Any) -> list[Any]:
    parents: list[Any] = []
    if isinstance(entry, dict):
        _map_parents(entry, parents.append)
    return parents


def _map_parents(entry: dict[str, Any], function: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply a function to an operation's inputs, or to a model's history."""
    if isinstance(inputs := entry.get("inputs"), dict):
        return entry | {"inputs": {role: function(parent) for role, parent in inputs.items()}}
    return entry | {"history": function(entry["history"])} if "history" in entry else entry
