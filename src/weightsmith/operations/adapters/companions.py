"""What trainers save beside an adapter and PEFT does not load: more trained weights, and whole modules."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.extra_weights import are_alike, make_weights_file, read_extra_weights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.huggingface import MODEL_FILES, is_value_head
from weightsmith.naming.key_mapping import list_key_mappings
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import USUAL_HEAD
from weightsmith.operations.adapters.peft.keys import ROOT, strip_wrappers
from weightsmith.sidefiles import MODULE_FILE
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, narrow
from weightsmith.tokenizer.vocabulary import read_vocabulary

_ADDED_ROWS = ("input_embeddings", "output_embeddings")  # as fms-hf-tuning saves them for vLLM
_FACTOR = re.compile(r"(?<![^.])(lora|vera)_")


class Companions:
    """Sorts the weights files beside one adapter. `adapter` has gained the tensors that replace the base's."""

    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self.adapter, self._base = adapter, Structure(base)
        self.new_tensors: dict[str, Tensor] = {}  # part of the trained model, but not of the base
        self.files = dict(adapter.files.modules)  # these go beside the result
        self._replacing: dict[str, Tensor] = {}
        self._warnings: list[tuple[str, Collection[str]]] = []
        self._applied: list[str] = []
        for name in filter(is_extra_weights, adapter.files):
            if name in base.files or MODULE_FILE.fullmatch(name):
                self.files[name] = adapter.files[name]
            elif adapter.format == "huggingface":
                self._sort(name, read_extra_weights(adapter.files[name]) or {})
        if self._replacing:
            saved = set(map(strip_wrappers, adapter.tensors))  # PEFT loads these last
            added = {ROOT + name: tensor for name, tensor in self._replacing.items() if name not in saved}
            self.adapter = replace(adapter, tensors={**adapter.tensors, **added})

    def _sort(self, file: str, stored: Mapping[str, Tensor]) -> None:
        adapter, base = self.adapter, self._base.checkpoint
        if any(map(_FACTOR.search, stored)):
            self._warnings.append((f"left out of {adapter.name}, since they hold another adapter", [file]))
            return
        tensors = {strip_wrappers(name): tensor for name, tensor in stored.items()}
        if tensors and tensors.keys() <= set(_ADDED_ROWS):
            tensors = self._append_rows(file, tensors)
        known, has_value_head = self._select_known(tensors), any(map(is_value_head, tensors))
        if has_value_head:
            text = f"{adapter.name} has a value head, which is no part of the language model, so the result is no "
            self._warnings.append((text + "reward model by itself; load the head on top of it from", [file]))
        if known or any(name.startswith(ROOT) and not is_value_head(name) for name in stored):
            self._applied.append(file)
            for name, tensor in tensors.items():
                _put(self._replacing if name in known else self.new_tensors, name, tensor, f"files of {adapter.label}")
        elif file not in MODEL_FILES:  # under that name it would pass for the model
            self.files[file] = adapter.files[file]
            if not has_value_head:
                self._warnings.append((f"nothing in these files of {adapter.name} fits {base.name}, so copied", [file]))

    def _select_known(self, names: Collection[str]) -> set[str]:
        """Select the names of the base's tensors, with or without the prefixes of the classes around them."""
        mappings = list_key_mappings(self._base.loaded_tensors, self._base.architecture, None)
        whole = {name for mapping in mappings for name in mapping}
        endings = {ending for name in whole for ending in _list_endings(name)}
        return {name for name in names if name in endings or not whole.isdisjoint(_list_endings(name))}

    def _append_rows(self, file: str, rows: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Put the rows of added tokens after those of the base's last token."""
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

    def describe(self, result: Checkpoint) -> Checkpoint:
        adapter, base = self.adapter.name, self._base.checkpoint.name
        result = result.with_note(f"trained weights beside {adapter}, applied before it", self._applied)
        result = result.with_note(f"modules and weights files from {adapter}", self.files)
        text = f"saved beside {adapter}, but {base} has no such tensors; they are kept, though its class ignores them"
        for warning in (*self._warnings, (text, self.new_tensors)):
            result = result.with_warning(*warning)
        return result


def _list_endings(name: str) -> list[str]:
    """List the name, and what remains of it without one or two prefixes."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in range(max(1, min(3, len(parts) - 1)))]


def _put(tensors: dict[str, Tensor], name: str, tensor: Tensor, holders: str) -> None:
    if (first := tensors.setdefault(name, tensor)) is not tensor and not are_equal(first, tensor):
        raise WeightsmithError(f"Several {holders} hold different values for {name}. Move all but one away.")


def with_companions(result: Checkpoint, weighted: Sequence[tuple[Companions, float]]) -> Checkpoint:
    """Add the adapters' new tensors and files to the merged model. Their modules replace those of the base."""
    new: dict[str, Tensor] = {}
    files = result.files
    if any("modules.json" in companions.files for companions, _ in weighted):
        files = files.without(name for name in files.modules if "/" in name)
    for companions, _ in reversed(weighted):
        files = files.with_files(companions.files)
        for name, tensor in companions.new_tensors.items():
            _put(new, name, tensor, "files beside the adapters")
    merged = replace(result, tensors={**result.tensors, **new}, files=files)
    merged = merged.with_note("superseded by the adapter's modules", (n for n in result.files if n not in files))
    for name in filter(is_extra_weights, files):
        holders = [(one.adapter, to_fraction(weight)) for one, weight in weighted if name in one.files]
        if holders and [weight for _, weight in holders] != [1]:
            merged = _weigh(merged, name, [(result, 1 - sum(weight for _, weight in holders)), *holders])
    for companions, _ in weighted:
        merged = companions.describe(merged)
    return merged


def _weigh(merged: Checkpoint, name: str, terms: Sequence[tuple[Checkpoint, Fraction | int]]) -> Checkpoint:
    """Combine one file as the adapters' other weights are: `W + sum(weight * (the adapter's - W))`."""
    contents = [(Fraction(w), read_extra_weights(m.files[name]) if name in m.files else None) for m, w in terms if w]
    if not are_alike([tensors or {} for _, tensors in contents]):
        first = terms[1][0].name
        return merged.with_warning(f"cannot be weighted, since the inputs do not all have it, so as in {first}", [name])
    summed = {
        key: sum_weighted([(w, t[key]) for w, t in contents if t], like.dtype) if like.is_float else like
        for key, like in (contents[-1][1] or {}).items()
    }
    return replace(merged, files=merged.files.with_files({name: make_weights_file(name, summed)}))
