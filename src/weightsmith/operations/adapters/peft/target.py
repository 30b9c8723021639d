"""The base as an adapter sees it: edited under the adapter's names, and handed back under those on disk."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.alignment.line_up import Column
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.history import Note
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.key_mapping import list_key_mappings
from weightsmith.naming.layers import split_indices
from weightsmith.naming.parameter_views import ParameterView, view_directly
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import may_tie
from weightsmith.operations.adapters.edits import Edit, Patch
from weightsmith.operations.adapters.peft import heads
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.keys import Keys
from weightsmith.operations.adapters.peft.module_matching import AdapterModule, match_modules
from weightsmith.operations.adapters.peft.target_parameters import list_target_parameters
from weightsmith.tensors.sums import Change
from weightsmith.tensors.tensor import Tensor

# In a state dict, these two types put the adapter's name where it cannot be told from a module's.
_ADAPTER_NAME = re.compile(r"\.(?:ln_tuning_layers|tinylora_v)\.(?!default\.)([^.]+)\.")


class Target:
    def __init__(
        self, adapter: Checkpoint, base: Checkpoint, config: PeftConfig, keys: Keys, renames: Mapping[str, str]
    ) -> None:
        self.adapter, self.base, self.config, self.keys = adapter, base, config, keys
        self.architecture = architecture = Architecture(base.files.config)
        saved = keys.overwritten | keys.copies
        self.task = heads.find_task(config, base, saved)
        self.head = heads.select_head(saved, self.task, architecture)
        self.model_class = self._choose_model_class()
        self.structure = Structure(base, self.model_class)
        self.ties, self.roles, self.tensors = self.structure.ties, self.structure.roles, self.structure.loaded_tensors
        self.mappings = list(list_key_mappings(self.tensors, architecture, self.task))
        buffers = {name for name, tensor in saved.items() if is_stale_buffer(name, tensor)}
        match = match_modules(list(self._list_modules(saved, buffers)), self.mappings, renames, adapter.label)
        self.views = {name: view_directly(name) for name in self.head} | match.views
        self.prefix_change, self.ignored = match.prefix_change, sorted(buffers - self.views.keys())
        if names := list(dict.fromkeys(module.name or min(module.parameters) for module in match.unmatched)):
            if named := next(filter(None, map(_ADAPTER_NAME.search, adapter.tensors)), None):
                raise WeightsmithError(
                    f'{adapter.label} is a state dict whose adapter is named "{named[1]}", and weightsmith reads this '
                    'type from one only under the name "default". Save the adapter with PEFT\'s save_pretrained, and '
                    "give the folder that has its name."
                )
            raise self.make_misfit_error(
                f"has tensors for {pluralise(len(names), 'module')} that match nothing", names, ", "
            )
        self.edits: dict[ParameterView, Edit] = {}

    def _choose_model_class(self) -> str | None:
        stated, classes = self.architecture.model_class, self.architecture.classes
        if self.task == heads.OTHER_CLS:
            return heads.find_other_classifier(self.config, self.architecture)
        is_new = any(name not in self.base.tensors for name in self.head)
        if not (is_new or (self.head and stated in classes.values())):
            return stated or classes.get(self.task or "")
        if not self.task or self.task not in classes:
            raise WeightsmithError(
                f"{self.adapter.label} adds a head ({abridge(self.head)}), and weightsmith knows no {self.task} class "
                f'for models of type "{self.architecture.model_type}". Give a base that was saved with such a head.'
            )
        return classes[self.task]

    def _list_modules(self, saved: Collection[str], buffers: Collection[str]) -> Iterator[AdapterModule]:
        for module in (*self.keys.layers, *self.keys.token_rows):
            parameters = (name.rpartition(".")[2] for name in list_target_parameters(self.config, module))
            yield AdapterModule(module, frozenset({"weight", "bias", *parameters}), f"{module}.weight" in self.head)
        for name in saved:
            module, _, leaf = name.rpartition(".")
            yield AdapterModule(module, frozenset({leaf}), name in self.head or name in buffers)

    def get(self, name: str) -> Edit | None:
        if (view := self.views.get(name)) is None:
            return None
        if view in self.edits:
            return self.edits[view]
        if view.unsupported:
            raise MisfitError(
                f"transformers builds it from {abridge(view.names, 1)} by {view.unsupported}, which weightsmith "
                "cannot undo; merge this adapter with PEFT"
            )
        if view.names[0] not in self.tensors:
            return None
        if not view.fits(self.tensors):
            raise MisfitError(f"the base's {abridge(view.names, 2)} differ in shape or number")
        return Edit(view.gather(self.tensors))

    def __getitem__(self, name: str) -> Edit:
        if (edit := self.get(name)) is None:
            raise MisfitError(f"the base has no {name}")
        return edit

    def is_embedding(self, name: str) -> bool:
        return self.views[name].names[0] != self.roles.head and not name.endswith("head.weight")

    def set(self, name: str, edit: Edit, *, with_ties: bool = False, except_for: Collection[str] = ()) -> None:
        self.edits[self.views[name]] = edit
        apart = {self.views.get(other) for other in except_for}
        for partner in map(view_directly, self.ties.find_partners(self.views[name].names[0]) if with_ties else ()):
            if partner not in apart:
                self.edits[partner] = edit

    def replace(self, name: str, tensor: Tensor, *, with_ties: bool) -> None:
        if name in self.ignored:
            return
        old, stored = self.get(name), self.views[name].names[0]
        if old and old.start.shape != tensor.shape and name not in self.head:
            axis = self.roles.resized_axes.get(self.ties.implied.get(stored, stored))
            if not Column(name, [old.start, tensor], axis).shapes_agree or self.views[name] != view_directly(stored):
                raise MisfitError(f"it is {list(tensor.shape)}, and the base's is {list(old.start.shape)}")
        same_kind = self.keys.copies if self.keys.copies.get(name) is tensor else self.keys.overwritten
        self.set(name, Edit(tensor), with_ties=with_ties, except_for=same_kind)

    def patch(self) -> Patch:
        edits = self._map_to_stored()
        if self.ties.has_unknown_head and self.roles.embedding in edits:
            raise WeightsmithError(
                f"{self.adapter.label} changes the embedding of {self.base.label}, and weightsmith does not know the "
                "name of the head that is tied to it. Use a base that stores its head, or keep it unmerged."
            )
        in_memory = (name for name, view in self.mappings[0].items() if not edits.keys().isdisjoint(view.names))
        if may_tie(self.base) and (shared := list(filter(self.architecture.is_shared, in_memory))):
            raise WeightsmithError(
                f"{self.adapter.label} changes {abridge(shared, 2)}, which {self.base.label} also uses in other "
                "layers that would change with it. Keep this adapter unmerged."
            )
        touches_ties = any(name in edits for group in self.ties.groups for name in group)
        settings: dict[str, Any] = heads.choose_labels(self.head, self.adapter, self.base) if self.head else {}
        dropped = []
        if self.head and self.model_class != self.architecture.model_class:
            settings["architectures"] = [self.model_class]
            dropped = heads.list_old_head(self.base, self.mappings[0], self.architecture.prefix, edits)
        notes = [note for note in self._list_notes(settings) if note.names]
        return Patch(edits, self.ties.implied if touches_ties else {}, dropped, settings, notes)

    def _map_to_stored(self) -> dict[str, Edit]:
        edits: dict[str, Edit] = {}
        for view, edit in self.edits.items():
            if view == view_directly(view.names[0]):
                edits[view.names[0]] = edit
                continue
            if edit.start != (original := view.gather(self.tensors)):
                edit = Edit(original, (Change(1.0, edit.start, original), *edit.changes))
            for name, share in view.scatter(self.tensors):
                so_far = edits.get(name, Edit(self.tensors[name]))
                edits[name] = replace(so_far, changes=so_far.changes + edit.view(share).changes)
        return edits

    def _list_notes(self, settings: Mapping[str, Any]) -> Iterator[Note]:
        adapter, (old, new) = self.adapter.name, self.prefix_change
        moved = (name for name, view in self.views.items() if view in self.edits and view.names != [name])
        how = f'with "{old}" read as "{new}"' if old or new else "as transformers or --rename converts them"
        yield Note(f"names in {adapter} matched to the base {how}", tuple(moved))
        yield Note(f"{STALE_BUFFERS} in {adapter}, left out", tuple(self.ignored))
        yield Note(f"left out of {adapter}, since a saved copy runs in their place", tuple(self.keys.unused))
        yield Note("the model's class is now", tuple(settings.get("architectures", ())))
        unnamed = [label for label in settings.get("label2id", ()) if label.startswith("LABEL_")]
        yield Note(f"{adapter} does not name its labels; set id2label and label2id in config.json", tuple(unnamed))
        if (
            self.task in heads.CLASSIFYING
            and not self.head
            and self.model_class != self.architecture.classes.get(self.task)
        ):
            yield Note(f"{adapter} saved no head, so the result keeps the base's. Its task is", (self.task,), True)
        text = f"{adapter} has nothing for some layers that its config targets; was it trained on a smaller model"
        yield Note(text, tuple(self._find_skipped_layers()), warning=True)

    def _find_skipped_layers(self) -> Iterator[str]:
        """Find the layers that lack a module which the config targets by its last name alone."""
        values = self.config.values
        if values.get("layers_to_transform") is not None or values.get("exclude_modules"):
            return
        targets = values["target_modules"] if isinstance(values.get("target_modules"), list) else []
        modules = (module for module in self.keys.layers if module.rpartition(".")[2] in targets)
        adapted = {name for module in modules if (view := self.views.get(f"{module}.weight")) for name in view.names}
        kinds = {split_indices(name)[0] for name in adapted}
        yield from (n for n in self.base.tensors if n not in adapted and split_indices(n)[0] in kinds)

    def make_misfit_error(self, what: str, places: Sequence[str], separator: str) -> WeightsmithError:
        shown = separator.join(places[:4]) + (f"{separator}and {len(places) - 4:,} more" if len(places) > 4 else "")
        stacks = abridge(f"{stack} 0-{max(layers)}" for stack, layers in self.structure.stacks.items())
        named = self.config.values.get("base_model_name_or_path")
        has_unplaced_head = (
            not self.head and heads.find_last_layer(self.keys.copies) and not self.config.is_set("task_type")
        )
        return WeightsmithError(
            f"With {self.base.label} as its base, {self.adapter.label} {what}:\n  {shown}\n"
            + (f"The base has {stacks}. " if stacks else "")
            + "Was the adapter trained on another model?"
            + (f' It names "{named}".' if named else "")
            + " If only the names differ, give `rename={OLD: NEW}`."
            + (f"\n{heads.HOW_TO_NAME_A_TASK}" if has_unplaced_head else "")
        )
