"""`PATH#NAME`: one of the models, or one of the adapters, that were saved together."""

from collections import Counter
from dataclasses import replace

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import OTHER_WEIGHTS, SortedFiles
from weightsmith.formats.shards import WeightFiles
from weightsmith.history import Note
from weightsmith.naming.peft import ADAPTER_CONFIG, find_adapter_name, holds_adapter, list_adapter_names
from weightsmith.storage.source import Folder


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
    picked.notes.append(Note(f"{part} was picked from {name}", headline=True))
    picked.leave_out([stored for stored in weights.tensors if stored not in kept], f"not part of {part}", name)
    return picked


def with_config_of_adapter(files: SortedFiles, folder: Folder, saved: WeightFiles, kept: WeightFiles) -> SortedFiles:
    """PEFT writes the config of the adapter called "default" at the top, and each other one's in a subfolder."""
    names = list_adapter_names(kept.tensors) if holds_adapter(kept.tensors) else []
    if len(names) != 1 or names == ["default"]:
        return files
    side_files, left_out, own = dict(files.side_files), dict(files.left_out), f"{names[0]}/{ADAPTER_CONFIG}"
    if ADAPTER_CONFIG in side_files and (own in left_out or "default" in list_adapter_names(saved.tensors)):
        del side_files[ADAPTER_CONFIG]
        left_out[ADAPTER_CONFIG] = OTHER_WEIGHTS
    if left_out.pop(own, None):
        side_files[ADAPTER_CONFIG] = folder.file(own)
    return replace(files, side_files=side_files, left_out=left_out)
