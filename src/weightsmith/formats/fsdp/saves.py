"""The names of the ranks' files, and finding the save that a folder stands for."""

import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import is_extra_weights, is_training_state
from weightsmith.formats.folders import Request
from weightsmith.formats.shards import WeightFiles
from weightsmith.formats.trainers import assemble_save, has_gathered_weights, with_rows_stated
from weightsmith.naming.peft import holds_adapter
from weightsmith.storage.lifted import LiftedFolder
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import Source

METADATA = re.compile(r"(__(?P<rank>\d{1,6}))?\.metadata")
RANK_FILE = re.compile(
    r"(?P<stem>model_world_size_(?P<ranks>\d{1,6})_rank_|pytorch_model_fsdp(_\d+)?_rank)(?P<rank>\d{1,6})\.(pt|bin)"
)
SAFETENSORS_SHARD = re.compile(r"shard-(?P<rank>\d{5})-model-(?P<number>\d{5})-of-(?P<total>\d{5})\.safetensors")
CHUNK_FILE = re.compile(r"[^/]*\.distcp")

_KINDS = {"chunks": CHUNK_FILE, "ranks": RANK_FILE, "shards": SAFETENSORS_SHARD}
_TRAINERS_SUBFOLDER = re.compile(r"pytorch_model_fsdp_\d+|sharded")
_VERLS_SUBFOLDERS = ("huggingface/", "lora_adapter/")
_VERLS_STATE = re.compile(r"extra_state_\w+\.pt|data\.pt|fsdp_config\.json")


def _list_saves(request: Request) -> dict[str, str]:
    """Map the folder, and each one directly inside it, to the kind of the model's files there."""
    saves = {}
    for name in [request.entry] if request.entry else request.folder.names:
        home, _, file = name.rpartition("/")
        if "/" not in home and not home.startswith("optim"):
            if kind := next((kind for kind, pattern in _KINDS.items() if pattern.fullmatch(file)), None):
                saves[home] = kind
            elif METADATA.fullmatch(file) and request.folder.open_in_place(name).head(1) == b"\x80":
                saves[home] = "chunks"
    return saves


def recognises(request: Request) -> bool:
    """Recognise a save, or any file of one. Gathered weights beside it win, since those are what loaders take."""
    if not (saves := _list_saves(request)) or request.entry:
        return bool(saves)
    top = [name for name in request.folder.names if "/" not in name and not _VERLS_STATE.fullmatch(name)]
    has_other_model = any(is_extra_weights(name) and not is_training_state(name) for name in top)
    return not has_gathered_weights(request.folder) and ("" in saves or not has_other_model)


@dataclass
class Save:
    """The files of one model's ranks, as if they and its side files lay in one folder."""

    request: Request
    label: str
    kind: str
    weights: WeightFiles = field(default_factory=WeightFiles)

    def match(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return list(filter(None, map(pattern.fullmatch, self.request.folder.names)))

    def source(self, name: str) -> Source:
        if name not in self.weights.sources:
            self.weights.sources[name] = self.request.folder.file(name)
        return self.weights.sources[name]

    def to_checkpoint(self) -> Checkpoint:
        folder = self.request.folder
        state = [n for n in folder.names if _VERLS_STATE.fullmatch(n) or CHUNK_FILE.fullmatch(n)]
        is_inside = folder.path and _TRAINERS_SUBFOLDER.fullmatch(folder.path.name)
        model = assemble_save(self.request, self.weights, state, bool(is_inside))
        return model if holds_adapter(model.tensors) or model.kind is Kind.ADAPTER else with_rows_stated(model)


def find_save(request: Request) -> Save:
    folder, saves = request.folder, _list_saves(request)
    if request.entry and folder.path:  # one file stands for its folder, which was listed without its subfolders
        folder = LocalFolder(Path(folder.label))
    if "" not in saves and len(saves) > 1:
        raise WeightsmithError(f"{folder.label} holds several saves: {abridge(saves)}. Name one of those folders.")
    home = "" if "" in saves else next(iter(saves))
    prefix = home and f"{home}/"
    lifted = LiftedFolder(folder, [prefix, *(prefix + inner for inner in _VERLS_SUBFOLDERS)])
    return Save(replace(request, folder=lifted), f"{folder.label}/{home}".rstrip("/"), saves[home])
