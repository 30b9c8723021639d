"""`PATH#NAME`: one of the models, or one of the adapters, that were saved together."""

from collections import Counter
from dataclasses import replace

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.shards import WeightFiles
from weightsmith.history import Note
from weightsmith.naming.peft import find_adapter_name, list_adapter_names


def pick(weights: WeightFiles, part: str, label: str, name: str) -> WeightFiles:
    """Keep the tensors under the prefix `part`, without it; or else leave out all adapters but the one of that name."""
    prefix, adapters = f"{part}.", list_adapter_names(weights.tensors)
    kept = {stored: stored.removeprefix(prefix) for stored in weights.tensors if stored.startswith(prefix)}
    if not kept and part in adapters:
        kept = {stored: stored for stored in weights.tensors if find_adapter_name(stored) in (None, part)}
    if not kept:
        prefixes = [first for first, _ in Counter(stored.partition(".")[0] for stored in weights.tensors).most_common()]
        also = f", and its adapters are {abridge(adapters)}" if adapters else ""
        raise WeightsmithError(f"{label} has nothing called {part}. Its names start with {abridge(prefixes, 8)}{also}.")
    picked = replace(weights, tensors={new: weights.tensors[old] for old, new in kept.items()})
    picked.notes.append(Note(f"{part} was picked from {name}"))
    picked.leave_out([stored for stored in weights.tensors if stored not in kept], f"not part of {part}", name)
    return picked
