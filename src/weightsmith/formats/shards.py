"""Which files of a folder are the weights, and reading them as one."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath, PureWindowsPath

from weightsmith import limits
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.formats.containers.contents import Contents
from weightsmith.formats.file_roles import is_training_state
from weightsmith.history import Note
from weightsmith.storage.locate import GGUF_SUFFIX, WEIGHTS_SUFFIXES
from weightsmith.storage.source import Folder, Source
from weightsmith.tensors.tensor import Tensor

INDEX = ".index.json"
SHARD = re.compile(r"(?P<stem>[^/]+)-(?P<number>\d{1,6})-of-(?P<total>\d{1,6})(?P<suffix>\.\w+)")


@dataclass
class WeightFiles:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    sources: dict[str, Source] = field(default_factory=dict)  # by file name, the index included
    metadata: dict[str, str] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)  # entries of the files, each with its rule
    card: str = ""  # what the files themselves state of a model card's metadata

    def leave_out(self, names: Collection[str], rule: str, where: str, warning: bool = False) -> None:
        self.left_out |= dict.fromkeys(names, rule)
        if names:
            self.notes.append(Note(f"ignored in {where} ({rule})", tuple(names), warning))

    def leave_out_the_rest(self, contents: Contents, where: str) -> None:
        """Account for the entries that are not the model's tensors."""
        self.leave_out(contents.ignored, "not weights", where)
        self.leave_out(contents.unread, "these are not plain tensors of the model, but may hold weights", where, True)


def strip_shard_number(name: str) -> str:
    """Return what a shard's or an index's weights would be called as one file."""
    return shard["stem"] + shard["suffix"] if (shard := SHARD.fullmatch(name)) else name.removesuffix(INDEX)


def find_entry(folder: Folder, usual_names: Sequence[str]) -> str:
    """Find the index, the single file or the first shard that the weights start from."""
    names = set(folder.names)
    unindexed = {strip_shard_number(name): name for name in reversed(folder.names) if SHARD.fullmatch(name)}
    for name in usual_names:
        # An index whose shards are all gone is left over from before the model was saved as one file.
        if name + INDEX in names and (name not in names or name in unindexed):
            return name + INDEX
        if name in names or name in unindexed:
            return name if name in names else unindexed[name]
    top = [name for name in folder.names if "/" not in name and not name.startswith(".")]
    indexes = [name for name in top if name.removesuffix(INDEX).endswith(WEIGHTS_SUFFIXES) and name.endswith(INDEX)]
    whole = [n for n in top if n.endswith(WEIGHTS_SUFFIXES) and not SHARD.fullmatch(n) and not is_training_state(n)]
    candidates = indexes or [*whole, *unindexed.values()]
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise WeightsmithError(f"{folder.label} holds several sets of weights: {abridge(candidates)}. Name one file.")
    raise WeightsmithError(f"{folder.label} holds no weights. {_advise(folder)}".strip())


def point_to_subfolders(folder: Folder, suffixes: tuple[str, ...] = WEIGHTS_SUFFIXES) -> str:
    """Advise naming a subfolder that has such files, such as a checkpoint, if there is one."""
    inner = {name.rpartition("/")[0] for name in folder.names if name.endswith(suffixes)} - {""}
    inner = {re.sub(r"/pytorch_model_fsdp_0$", "", name) for name in inner}  # the step's folder is enough
    inner = {name for name in inner if not name.rpartition("/")[2].startswith("optimizer")}
    latest_first = sorted(inner, key=lambda name: (len(name), name), reverse=True)
    return f"There are weights in folders inside it, so name one of those: {abridge(latest_first)}." if inner else ""


def _advise(folder: Folder) -> str:
    if advice := point_to_subfolders(folder, (*WEIGHTS_SUFFIXES, GGUF_SUFFIX, ".distcp")):
        return advice
    if foreign := [name for name in folder.names if name.endswith((".onnx", ".h5", ".msgpack"))]:
        return f"weightsmith does not read {abridge(foreign)}; use the model's safetensors release."
    return "It needs a model.safetensors or a pytorch_model.bin, whole or in shards."


def read_weights(folder: Folder, entry: str, read_file: Callable[[Source], Contents]) -> WeightFiles:
    weights = WeightFiles()
    weight_map: dict[str, str] = {}
    if SHARD.fullmatch(entry) and (index := strip_shard_number(entry) + INDEX) in folder.names:
        entry = index
    if entry.endswith(INDEX):
        weights.sources[entry] = folder.file(entry)
        weight_map = _read_weight_map(weights.sources[entry], folder)
        if (single := entry.removesuffix(INDEX)) in folder.names and single not in weight_map.values():
            text = f"{folder.name} has both {single} and an index. The index was followed, unlike in transformers"
            weights.notes.append(Note(text, warning=True))
    for name in sorted(set(weight_map.values())) or _with_sibling_shards(folder, entry):
        source = weights.sources[name] = folder.file(name)
        contents = read_file(source)
        if twice := sorted(key for key in contents.tensors if key in weights.tensors and key not in weight_map):
            raise WeightsmithError(f"{source.label} repeats tensors of another shard: {abridge(twice)}.")
        stale = tuple(key for key in contents.tensors if weight_map.get(key, name) != name)
        weights.tensors |= {key: contents.tensors[key] for key in contents.tensors if weight_map.get(key, name) == name}
        weights.metadata |= contents.metadata
        limits.TENSORS.check(len(weights.tensors), folder.label)
        weights.leave_out(stale, "copies that the index places elsewhere", f"{folder.name}/{name}")
        weights.leave_out_the_rest(contents, f"{folder.name}/{name}")
    if lost := [f"{key} in {name}" for key, name in weight_map.items() if key not in weights.tensors]:
        raise WeightsmithError(
            f"{weights.sources[entry].label} lists tensors that its shards lack: {abridge(lost)}. "
            "The files are from different versions of the model; download it again."
        )
    return weights


def _read_weight_map(index: Source, folder: Folder) -> dict[str, str]:
    contents = index.json()
    weight_map = contents.get("weight_map")
    if (
        not weight_map
        or not isinstance(weight_map, dict)
        or not all(isinstance(name, str) for name in weight_map.values())
    ):
        raise WeightsmithError(f"{index.label} has no weight_map from tensor names to file names.")
    files = {name: PurePosixPath(name).as_posix() for name in set(weight_map.values())}
    refuse(
        f"{index.label} names {name}, which is outside its folder. Nothing was read from there."
        for name in files
        if ".." in PureWindowsPath(name).parts or PureWindowsPath(name).anchor
    )
    if missing := sorted(set(files.values()) - set(folder.names)):
        total = metadata.get("total_size") if isinstance(metadata := contents.get("metadata"), dict) else None
        sizes = ""
        if isinstance(total, int) and folder.commit is None:
            present = sum(folder.file(name).size for name in set(files.values()) - set(missing))
            sizes = f" The weights should have {total:,} bytes, and the shards present have {present:,}."
        raise WeightsmithError(
            f"{index.label} names shards that are missing: {abridge(missing)}.{sizes} Finish the download."
        )
    return {key: files[name] for key, name in weight_map.items()}


def _with_sibling_shards(folder: Folder, entry: str) -> list[str]:
    if not (shard := SHARD.fullmatch(entry)):
        return [entry]
    same = ("stem", "suffix")
    family = [m for name in folder.names if (m := SHARD.fullmatch(name)) and m.group(*same) == shard.group(*same)]
    if len({member["total"] for member in family}) > 1:
        raise WeightsmithError(
            f"{folder.label} has no index and shards from several saves: {abridge(m[0] for m in family)}. "
            "Remove the stale ones."
        )
    if len(family) != int(shard["total"]):
        raise WeightsmithError(
            f"{folder.label} has {len(family)} of {int(shard['total'])} shards: {abridge(m[0] for m in family)}. "
            "Finish the download."
        )
    return [member[0] for member in family]
