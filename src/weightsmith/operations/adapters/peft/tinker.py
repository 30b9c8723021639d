"""Tinker's adapters. They have PEFT's files and scale, but name some modules as Tinker's own models have them."""

import re
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.history import Note
from weightsmith.naming.peft import ROOT
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.edits import Patch
from weightsmith.operations.adapters.partial_updates import PartialUpdates
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.tuners import compute_lora_scale
from weightsmith.tensors.tensor import Tensor

_KEY = re.compile(rf"{re.escape(ROOT)}(?P<module>(?P<parent>.+)\.(?P<leaf>\w+))\.lora_A\.weight")
_HEADS = ("model.unembed_tokens", "model.lm_head")
_EXPERTS = {"w1": "gate", "w3": "up", "w2": "down"}
_UNGATED_EXPERTS = {"w1": "up", "w2": "down"}  # Nemotron's, whose w3 is empty
# By the start of the model's type: a fused layer, and the modules that Tinker has for its first rows.
_SPLIT_LAYERS = {
    "qwen3_5": ("in_proj_qkv", ("in_proj_q", "in_proj_k", "in_proj_v")),
    "nemotron_h": ("in_proj", ("gate_proj", "x_proj")),
}


class TinkerAdapter:
    """Splits off what PEFT has no names for. `rest` is an ordinary adapter, and is the given one if that is."""

    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self._config, self._tensors = PeftConfig(adapter), dict(adapter.tensors)
        self._updates, self._model_type = PartialUpdates(adapter, base), str(base.files.config.get("model_type"))
        self._notes: list[Note] = []
        self._moved: list[str] = []
        self._empty: list[str] = []
        self._adapter = adapter
        for match in filter(None, map(_KEY.fullmatch, adapter.tensors)):
            if _name_key(match["module"], "B") in adapter.tensors:
                self._sort(*match.group("module", "parent", "leaf"))
        self.rest = replace(adapter, tensors=self._tensors) if self._moved else adapter
        if self._moved and (unstated := [key for key in ("lora_alpha", "r") if key not in self._config.values]):
            raise WeightsmithError(f'{self._config.label} has no "{unstated[0]}". Add the one used in training.')

    def _sort(self, module: str, parent: str, leaf: str) -> None:
        fused, pieces = next((v for k, v in _SPLIT_LAYERS.items() if self._model_type.startswith(k)), ("", ()))
        if module in _HEADS and f"{module}.weight" not in self._updates.base.tensors:
            self._rename_head(module, self._updates.structure)
        elif self._model_type == "gpt_oss" and parent.endswith(".attn"):
            self._rename(module, f"{parent.removesuffix('attn')}self_attn.{leaf}")
        elif parent.endswith(".experts") and leaf in _EXPERTS and not self._is_matrix(module):
            self._add_to_experts(module, leaf)
        elif leaf in pieces and parent.endswith((".linear_attn", ".mixer")):
            start = sum(self._count_rows(f"{parent}.{piece}", module) for piece in pieces[: pieces.index(leaf)])
            up, down = self._take(module)
            self._updates.add_to_rows(f"{parent}.{fused}", start, self._compute_scale(module, down), up, down)

    def _is_matrix(self, module: str) -> bool:
        down = self._tensors[_name_key(module, "A")]
        return len(down.shape) == 2 and down.size > 0

    def _take(self, module: str) -> tuple[Tensor, Tensor]:
        self._moved.append(module)
        return self._tensors.pop(_name_key(module, "B")), self._tensors.pop(_name_key(module, "A"))

    def _rename(self, module: str, name: str) -> None:
        if _name_key(name, "A") in self._tensors:
            raise WeightsmithError(f"{self._adapter.label} has factors for both {module} and {name}. Remove one pair.")
        self._tensors[_name_key(name, "B")], self._tensors[_name_key(name, "A")] = self._take(module)

    def _rename_head(self, module: str, base: Structure) -> None:
        tied = base.ties.find_partners(base.roles.embedding) if base.roles.embedding else []
        self._rename(module, (base.roles.head or next(iter(tied), "lm_head.weight")).removesuffix(".weight"))
        if tied:
            text = f"{self._adapter.name} updates the head alone, where tinker-cookbook would change the embedding too"
            self._notes.append(Note(text, (module,)))

    def _add_to_experts(self, module: str, leaf: str) -> None:
        up, down = self._take(module)
        projection = (_UNGATED_EXPERTS if self._model_type == "nemotron_h" else _EXPERTS).get(leaf, "gate")
        if up.size or down.size:
            self._updates.add_to_experts(module, projection, self._compute_scale(module, down), up, down)
        else:
            self._empty += [_name_key(module, factor) for factor in "AB"]

    def _count_rows(self, piece: str, later: str) -> int:
        if (up := self._adapter.tensors.get(_name_key(piece, "B"))) is None or not up.shape:
            raise WeightsmithError(
                f"{self._adapter.label} has {later} but not {piece}, whose size tells where its rows start. "
                "Download the whole adapter again."
            )
        return up.shape[0]

    def _compute_scale(self, module: str, down: Tensor) -> float:
        try:
            return compute_lora_scale(self._config, module, down.shape[-2] if len(down.shape) > 1 else 0)
        except MisfitError as error:
            raise WeightsmithError(f"In {module} of {self._adapter.label}, {error}.") from None

    def add_to(self, patch: Patch) -> Patch:
        """Add what was split off to the patch of the rest."""
        name = self._adapter.name
        notes = (
            Note(f"modules of {name} under Tinker's names, matched to the base", tuple(self._moved)),
            Note(f"empty placeholders in {name}", tuple(self._empty)),
            *self._notes,
        )
        return self._updates.add_to(replace(patch, notes=(*patch.notes, *(note for note in notes if note.names))))


def _name_key(module: str, factor: str) -> str:
    return f"{ROOT}{module}.lora_{factor}.weight"
