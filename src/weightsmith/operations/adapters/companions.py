"""Trained weights that trainers save beside an adapter, and that PEFT does not load."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.extra_weights import read_extra_weights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.huggingface import MODEL_FILES, is_value_head
from weightsmith.history import Note
from weightsmith.naming.key_mapping import list_key_mappings
from weightsmith.naming.peft import ROOT, strip_wrappers
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import USUAL_HEAD
from weightsmith.sidefiles import MODULE_FILE
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, narrow
from weightsmith.tokenizer.vocabulary import read_vocabulary

_ADDED_ROWS = ("input_embeddings", "output_embeddings")  # as fms-hf-tuning saves them for vLLM
_FACTOR = re.compile(r"(?<![^.])(lora|vera)_")
_QUANTISATION_STATE = re.compile(r"\.weight\.|\.(SCB|weight_format)$")  # bitsandbytes'


class Companions:
    """Sorts the weights files beside one adapter. `adapter` has gained the tensors that replace the base's."""

    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self.adapter, self._base = adapter, Structure(base)
        self.new_tensors: dict[str, Tensor] = {}  # part of the trained model, but not of the base
        self.files = dict(adapter.files.modules)  # these go beside the result
        self.notes: list[Note] = []
        self._replacing: dict[str, Tensor] = {}
        self._applied: list[str] = []
        for name in filter(is_extra_weights, adapter.files):
            if adapter.format == "huggingface" and not MODULE_FILE.fullmatch(name):
                self._sort(name, read_extra_weights(adapter.files[name], whole=False) or {})
        self._add_note(f"trained weights beside {adapter.name}, applied before it", self._applied, warning=False)
        self._add_note(f"modules and weights files from {adapter.name}", self.files, warning=False)
        text = f"saved beside {adapter.name}, but {base.name} has no such tensors; kept, though its class ignores them"
        self._add_note(text, self.new_tensors)
        if self._replacing:
            saved = set(map(strip_wrappers, adapter.tensors))  # PEFT loads these last
            added = {ROOT + name: tensor for name, tensor in self._replacing.items() if name not in saved}
            label = f"{adapter.label} (with {abridge(self._applied)})"
            self.adapter = replace(adapter, label=label, tensors={**adapter.tensors, **added})

    def _add_note(self, text: str, names: Collection[str], warning: bool = True) -> None:
        if names:
            self.notes.append(Note(text, tuple(names), warning))

    def _sort(self, file: str, stored: Mapping[str, Tensor]) -> None:
        adapter, base = self.adapter.name, self._base.checkpoint
        tensors = {strip_wrappers(name): tensor for name, tensor in stored.items()}
        if tensors and tensors.keys() <= set(_ADDED_ROWS):
            tensors = self._append_rows(file, tensors)
        known, has_value_head = select_known(tensors, self._base), any(map(is_value_head, tensors))
        is_from_training = any(name.startswith(ROOT) and not is_value_head(name) for name in stored)
        covers_base = len(known) > len(base.tensors) / 2
        if has_value_head:
            text = f"{adapter} has a value head, which is no part of the language model, so the result is no reward "
            self._add_note(text + "model by itself; load the head on top of it from", [file])
        if any(map(_FACTOR.search, stored)):
            self._add_note(f"left out of {adapter}, since they hold another adapter", [file])
        elif covers_base and not is_from_training:
            self._add_note(
                f"left out of {adapter}, since they hold a whole model; give that as --base to use it", [file]
            )
        elif known or is_from_training:
            self._apply(file, tensors, known)
            self._add_note(f"most weights of {base.name} are replaced by those in", [file] if covers_base else [])
        elif file not in MODEL_FILES:  # under that name it would pass for the model
            self.files[file] = self.adapter.files[file]
            if not has_value_head and file not in base.files:
                self._add_note(f"nothing in these files of {adapter} fits {base.name}, so copied", [file])

    def _apply(self, file: str, tensors: Mapping[str, Tensor], known: Collection[str]) -> None:
        self._applied.append(file)
        frozen = {
            name
            for name, tensor in tensors.items()
            if _QUANTISATION_STATE.search(name) or (name.endswith(".weight") and tensor.dtype.itemsize == 1)
        }
        self._add_note(f"quantised, and so not trained; left out of {file}", sorted(frozen), warning=False)
        for name in (name for name in tensors if name not in frozen):
            place = self._replacing if name in known else self.new_tensors
            put_once(place, name, tensors[name], f"files of {self.adapter.label}")

    def _append_rows(self, file: str, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Put the rows of added tokens after that of the base's last token."""
        roles, tensors, vocabulary = self._base.roles, self._base.loaded_tensors, read_vocabulary(self._base.files)
        start, grown = min(vocabulary.size, roles.rows) if vocabulary else roles.rows, {}
        for key, added in rows.items():
            name = roles.embedding if key == _ADDED_ROWS[0] else roles.head or USUAL_HEAD
            if name is None or name not in tensors or added.shape[1:] != tensors[name].shape[1:]:
                raise WeightsmithError(
                    f"{self.adapter.files[file].label} has {key} of shape {list(added.shape)}, which do not fit "
                    f"{self._base.checkpoint.label}. Give the base that it was trained on, or remove the file."
                )
            old, end = tensors[name], start + added.shape[0]
            padding = [narrow(old, 0, end, old.shape[0])] if end < old.shape[0] else []
            grown[name] = concatenate([narrow(old, 0, 0, start), cast(added, old.dtype), *padding])
        return grown


def select_known(names: Collection[str], model: Structure) -> set[str]:
    """Select the names of the model's tensors. Under another prefix they count only if all of them fit."""
    whole = {name for mapping in list_key_mappings(model.loaded_tensors, model.architecture, None) for name in mapping}
    endings = {ending for name in whole for ending in _list_endings(name)}
    if all(name in endings or not whole.isdisjoint(_list_endings(name)) for name in names):
        return set(names)
    return whole.intersection(names)


def _list_endings(name: str) -> list[str]:
    """List the name, and what remains of it without one or two prefixes."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(max(1, min(3, len(parts) - 1)))]


def put_once(tensors: dict[str, Tensor], name: str, tensor: Tensor, holders: str) -> None:
    """Add a tensor, unless an equal one is there already. A different one is refused."""
    if (first := tensors.setdefault(name, tensor)) is not tensor and not are_equal(first, tensor):
        raise WeightsmithError(f"Several {holders} hold different values for {name}. Move all but one away.")
