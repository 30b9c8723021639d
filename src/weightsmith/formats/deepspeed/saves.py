"""The names of DeepSpeed's files, and finding the save that a folder stands for."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.containers import torch_file
from weightsmith.formats.containers.contents import make_damage_error
from weightsmith.formats.containers.detect import describe_impostor
from weightsmith.formats.file_roles import sort_files
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.shards import WeightFiles
from weightsmith.limits import Limit
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import Folder, Source
from weightsmith.tensors.tensor import Tensor

LATEST = "latest"
RANKS = Limit(100_000, "ranks")

LAYER = re.compile(r"layer_(?P<layer>\d{2,5})(-model_(?P<rank>\d{2,3}))?-model_states\.pt")
MODEL_STATES = re.compile(r"(zero_pp_rank_(?P<data>\d{1,5})_)?mp_rank_(?P<rank>\d{2,5})_model_states\.pt")
OPTIMIZER_STATES = re.compile(r"(?P<prefix>bf16_)?zero_pp_rank_(?P<data>\d{1,5})_mp_rank_\d{2,5}_optim_states\.pt")
_ANY = re.compile(r"((?P<tag>[^/]+)/)?(layer_\d|(bf16_)?zero_pp_rank_|mp_rank_|expp_rank_)[^/]*_states\.pt")
_ORDINARY_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)")


def name_layer_file(layer: int, rank: int | None) -> str:
    return f"layer_{layer:02}{'' if rank is None else f'-model_{rank:02}'}-model_states.pt"


def name_rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


def recognises(request: Request) -> bool:
    """Recognise a save, unless gathered weights lie beside it, since those are what loaders take."""
    names = request.folder.names
    return not request.entry and any(map(_ANY.fullmatch, names)) and not any(map(_ORDINARY_WEIGHTS.fullmatch, names))


@dataclass
class Save:
    """The files of one tag."""

    request: Request
    tag: str  # empty if the user named the tag's own folder
    names: list[str]
    _used: dict[str, Source] = field(default_factory=dict)

    @property
    def label(self) -> str:
        return f"{self.request.folder.label}/{self.tag}" if self.tag else self.request.folder.label

    @property
    def is_pipeline(self) -> bool:
        return bool(self.match(LAYER))

    def match(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return [match for name in self.names if (match := pattern.fullmatch(name))]

    def source(self, name: str) -> Source:
        path = f"{self.tag}/{name}" if self.tag else name
        return self._used.setdefault(path, self.request.folder.file(path))

    def load(self, name: str) -> dict[Any, Any]:
        source = self.source(name)
        head = source.head(256)
        if not head.startswith(torch_file.ZIP_MAGIC) and torch_file.LEGACY_MAGIC not in head[:32]:
            raise WeightsmithError(f"{source.label} is {describe_impostor(head)}")
        if not isinstance(contents := torch_file.load(source), dict):
            raise make_damage_error(source, "it does not hold a dict")
        return contents

    def make_missing_error(self, names: list[str]) -> WeightsmithError:
        return WeightsmithError(
            f"{self.label} lacks {abridge(names)}. If the job ran on several machines, copy in the files of each."
        )

    def to_checkpoint(self, tensors: Mapping[str, Tensor]) -> Checkpoint:
        """Make an ordinary checkpoint, with whatever config and tokenizer lie beside the tag."""
        folder = self.request.folder
        if self.tag and LATEST in folder.names:
            self._used[LATEST] = folder.file(LATEST)
        files = sort_files(folder, self._used)
        if not self.tag and (parent := _find_config_folder(folder)):
            files.side_files |= sort_files(parent).side_files
        return assemble(self.request, WeightFiles(dict(tensors), self._used), files, Kind.WEIGHTS, "huggingface")


def _find_config_folder(folder: Folder) -> Folder | None:
    """Find the folder above a tag's own, if the config lies there."""
    if CONFIG not in folder.names and folder.path and (folder.path.parent / LATEST).is_file():
        return LocalFolder(folder.path.parent)
    return None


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


def with_rows_stated(model: Checkpoint, rows: int) -> Checkpoint:
    """Raise vocab_size to the saved rows, since the config is often from before training added tokens."""
    stated = model.files.setting("vocab_size")
    if not isinstance(stated, int) or stated >= rows:
        return model
    text = f"vocab_size is now {rows:,}, as in the save, instead of {stated:,}; check that the tokenizer fits"
    return replace(model, files=model.files.with_vocab_size(stated, rows)).with_warning(text)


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
