"""The names of DeepSpeed's files, and finding the save that a folder stands for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers.detect import load_torch_file
from weightsmith.formats.folders import Request
from weightsmith.formats.shards import WeightFiles
from weightsmith.formats.trainers import assemble_save, has_gathered_weights, make_missing_error
from weightsmith.limits import RANKS
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.source import Source
from weightsmith.tensors.tensor import Tensor

LATEST = "latest"

LAYER = re.compile(r"layer_(?P<layer>\d{2,5})(-model_(?P<rank>\d{2,3}))?-model_states\.pt")
MODEL_STATES = re.compile(r"(zero_pp_rank_(?P<data>\d{1,5})_)?mp_rank_(?P<rank>\d{2,5})_model_states\.pt")
OPTIMIZER_STATES = re.compile(r"(?P<prefix>bf16_)?zero_pp_rank_(?P<data>\d{1,5})_mp_rank_\d{2,5}_optim_states\.pt")
SEQUENTIAL_KEY = re.compile(r"(module\.)?sequential\.(?P<layer>\d{1,5})\.(?P<key>.+)")
_NEOX_EMBEDDING = "word_embeddings.weight"
_ANY = re.compile(r"((?P<tag>[^/]+)/)?(layer_\d|(bf16_)?zero_pp_rank_|mp_rank_|expp_rank_)[^/]*_states\.pt")


def name_layer_file(layer: int, rank: int | None) -> str:
    return f"layer_{layer:02}{'' if rank is None else f'-model_{rank:02}'}-model_states.pt"


def name_rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


def recognises(request: Request) -> bool:
    """Recognise a save, unless gathered weights lie beside it, since those are what loaders take."""
    names = request.folder.names
    return not request.entry and any(map(_ANY.fullmatch, names)) and not has_gathered_weights(request.folder)


@dataclass
class Save:
    """The files of one tag."""

    request: Request
    tag: str  # empty if the user named the tag's own folder
    names: list[str]
    _used: dict[str, Source] = field(default_factory=dict)
    _loaded: dict[str, dict[Any, Any]] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.request.folder.label}/{self.tag}" if self.tag else self.request.folder.label

    @property
    def is_pipeline(self) -> bool:
        return bool(self.match(LAYER)) or self.is_sequential

    @cached_property
    def is_sequential(self) -> bool:
        """Whether each rank's one file holds a pipeline's layers, as GPT-NeoX saves them without that parallelism."""
        names = [match[0] for match in self.match(MODEL_STATES) if not match["data"]]
        module = self.load(names[0]).get("module") if names and not self.match(LAYER) else None
        keys = [SEQUENTIAL_KEY.fullmatch(str(key)) for key in module] if isinstance(module, dict) else []
        return all(keys) and any(key and (self.request.layout or key["key"] == _NEOX_EMBEDDING) for key in keys)

    def match(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for name in self.names if (match := pattern.fullmatch(name))]

    def source(self, name: str) -> Source:
        path = f"{self.tag}/{name}" if self.tag else name
        return self._used.setdefault(path, self.request.folder.file(path))

    def require(self, names: list[str]) -> None:
        if missing := sorted(set(names).difference(self.names)):
            raise make_missing_error(self.label, missing)

    def load(self, name: str) -> dict[Any, Any]:
        if name not in self._loaded:
            self._loaded[name] = load_torch_file(self.source(name))
        return self._loaded[name]

    def to_checkpoint(self, tensors: Mapping[str, Tensor]) -> Checkpoint:
        folder = self.request.folder
        if self.tag and LATEST in folder.names:
            self._used[LATEST] = folder.file(LATEST)
        is_tag = not self.tag and CONFIG not in folder.names and folder.path and (folder.path.parent / LATEST).is_file()
        return assemble_save(self.request, WeightFiles(dict(tensors), self._used), (), bool(is_tag))


def find_save(request: Request) -> Save:
    folder = request.folder
    tags: dict[str, list[str]] = {}
    for match in filter(None, map(_ANY.fullmatch, folder.names)):
        tags.setdefault(match["tag"] or "", []).append(match[0].rpartition("/")[2])
    if "" in tags:
        tag = ""
    elif LATEST in folder.names:
        tag = folder.file(LATEST).head(1024).decode("utf-8-sig", "replace").strip()
    elif len(tags) == 1:
        tag = next(iter(tags))
    else:
        raise WeightsmithError(f"{folder.label} has no `{LATEST}` and several saves: {abridge(tags)}. Name one folder.")
    if tag not in tags:
        raise WeightsmithError(
            f"{folder.label}/{LATEST} names the save '{tag}', which is not there. Name a folder: {abridge(tags)}."
        )
    save = Save(request, tag, tags[tag])
    known = {match[0] for pattern in (LAYER, MODEL_STATES, OPTIMIZER_STATES) for match in save.match(pattern)}
    if unknown := [name for name in save.names if name not in known]:
        raise WeightsmithError(
            f"{save.label} has files of a kind of parallelism that weightsmith does not read, "
            f"such as DeepSpeed's experts: {abridge(unknown)}."
        )
    return save


def read_count(states: Mapping[Any, Any], key: str, label: str) -> int:
    """Read a number of ranks that a file states, or 1."""
    count = states.get(key)
    count = count if isinstance(count, int) and count > 0 else 1
    RANKS.check(count, label)
    return count


def read_tp(states: Mapping[Any, Any], label: str) -> int:
    """Read the tensor-parallel degree, which only recent releases of DeepSpeed state."""
    dimensions = states.get("checkpoint_parallel_dimensions")
    return read_count(dimensions, "tp_degree", label) if isinstance(dimensions, dict) else 1
