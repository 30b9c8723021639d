"""From a PEFT adapter to edits, in the order in which PEFT loads: saved tensors, then token rows, then layers."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.formats.quantised.four_bit import is_four_bit
from weightsmith.history import Note
from weightsmith.naming.layers import is_numbered
from weightsmith.naming.module_order import sort_as_registered
from weightsmith.operations.adapters.dialects import GROUPED_BY_EXPERT, AdapterOptions
from weightsmith.operations.adapters.edits import Patch, make_zero_alpha_warning
from weightsmith.operations.adapters.peft import tuners
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, Shared
from weightsmith.operations.adapters.peft.config import MERGE_WITH_PEFT, SAVE_WITH_PEFT, PeftConfig
from weightsmith.operations.adapters.peft.heads import USUAL_HEADS
from weightsmith.operations.adapters.peft.keys import Keys
from weightsmith.operations.adapters.peft.scaled_embeddings import find_omitted_scale, scales_embedding
from weightsmith.operations.adapters.peft.target import Target
from weightsmith.operations.adapters.peft.target_parameters import edit_parameters, list_target_parameters
from weightsmith.operations.adapters.peft.targeted_modules import list_targeted_modules
from weightsmith.operations.adapters.peft.tinker import TinkerAdapter
from weightsmith.operations.adapters.peft.unsloth import choose_expert_layout
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.products import multiply_factors, swap_last_axes
from weightsmith.tensors.spectra import compute_leading_qr
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor


def lower(adapter: Checkpoint, base: Checkpoint, options: AdapterOptions) -> Patch:
    if base.format == "paddle":
        raise WeightsmithError(
            f"{adapter.label} is a PEFT adapter, and {base.label} is a PaddleNLP model, whose layers lie the other "
            "way round. Convert it first with `weightsmith convert --to hf`."
        )
    tinker = TinkerAdapter(adapter, base)
    return tinker.add_to(_Lowering(tinker.rest, base, options).patch())


class _Lowering:
    def __init__(self, adapter: Checkpoint, base: Checkpoint, options: AdapterOptions) -> None:
        self.config = PeftConfig(adapter)
        self.method = tuners.choose_tuner(self.config)
        self.keys = Keys(adapter, self.method.parts.split(), [*self.config.names("modules_to_save"), *USUAL_HEADS])
        if "unilora_theta_d" in self.keys.shared and not self.config.flag("save_indices"):
            self.keys.layers.update({module: {0: {}} for module in list_targeted_modules(self.config, base)})
        self.target = Target(adapter, base, self.config, self.keys, options.rename)
        self.shared = Shared(self.keys.shared, cache(self.measure_layers), cache(self.order_layers), {}, set())
        self.expert_layout = options.expert_layout
        self.unused: set[Tensor] = set()
        self.warnings: dict[str, list[str]] = {}  # the layers that each is about
        self.notes: list[Note] = []

    def patch(self) -> Patch:
        keys, target = self.keys, self.target
        steps = (
            (self.overwrite, keys.overwritten),
            (self.take_residual, keys.layers if self.config.start in ("pissa", "olora") else ()),
            (self.copy, keys.copies),
            (self.set_token_rows, keys.token_rows),
            (self.adapt, keys.layers),
        )
        problems = []
        for step, names in steps:
            for name in names:
                try:
                    step(name)
                except MisfitError as error:
                    problems.append(f"{name}: {error}")
            if problems:
                raise target.make_misfit_error(f"does not fit in {pluralise(len(problems), 'place')}", problems, "\n  ")
        if self.config.values.get("trainable_token_indices") and not keys.token_rows:
            raise WeightsmithError(f"{self.config.label} lists trainable tokens, and the adapter has no rows for them.")
        if idle := sorted(keys.shared.keys() - self.shared.taken):
            raise WeightsmithError(f"{keys.label} has {abridge(idle)}, but no layer that uses it. {SAVE_WITH_PEFT}")
        patch = target.patch()
        return replace(patch, notes=(*patch.notes, *self.notes, *self.note_layers(), *self.check_updates()))

    def note_layers(self) -> Iterator[Note]:
        adapter = self.target.adapter
        yield from (Note(f"{adapter.name} {text}", tuple(names), True) for text, names in self.warnings.items())
        if unused := tuple(key for key, tensor in adapter.tensors.items() if tensor in self.unused):
            yield Note(f"placeholders, sizes or repeats in {adapter.name}, which add nothing", unused)

    def check_updates(self) -> Iterator[Note]:
        """Warn of updates that are zero, and refuse an adapter that was never trained."""
        keys, name, alpha = self.keys, self.target.adapter.name, self.method.alpha
        if alpha and (idle := [m for m in keys.layers if not self.config.number(alpha, 8, "alpha_pattern", m)]):
            yield make_zero_alpha_warning(name, alpha, idle)
        if not keys.is_untrained:
            return
        if not (keys.copies or keys.token_rows):
            raise WeightsmithError(
                f"Nothing would change: the tensors of {keys.label} that start at zero, as LoRA's lora_B does, are all "
                "still zero. It was saved before training, or its layers got no gradients."
            )
        yield Note(f"the updates of {name} are all zero, so only its saved modules were trained", warning=True)

    def overwrite(self, name: str) -> None:
        self.target.replace(name, self.keys.overwritten[name], with_ties=True)

    def copy(self, name: str) -> None:
        self.target.replace(name, self.keys.copies[name], with_ties=self.config.flag("ensure_weight_tying"))

    def take_residual(self, module: str) -> None:
        """Subtract from the weight the start that PiSSA or OLoRA took out of it for the factors."""
        name, parts = f"{module}.weight", self.keys.layers[module].get(0, {})
        if name in self.keys.overwritten or "lora_A" not in parts:  # saved after the change; an embedding has none
            return
        edit = self.target.get(name)
        if not edit or len(edit.start.shape) != 2 or is_four_bit(edit.start):
            raise MisfitError(f"{self.config.start} is merged only into matrices that are not quantised")
        rank = int(self.config.rank(module))
        if self.config.start == "pissa":
            edit = edit.without_top(rank)
        else:
            turned = swap_last_axes if self.is_transposed(module) else lambda tensor: tensor
            start = turned(multiply_factors(*compute_leading_qr(turned(edit.result), rank)))
            edit = edit.add(-tuners.compute_lora_scale(self.config, module, rank), start)
        self.target.set(name, edit, with_ties=True)

    def set_token_rows(self, module: str) -> None:
        name, rows = f"{module}.weight", self.keys.token_rows[module]
        option = "token_indices" if self.config.is_set("token_indices") else "trainable_token_indices"
        indices = self.config.get(option, (list, dict), [])
        if isinstance(indices, dict):
            indices = next((listed for ending, listed in indices.items() if module.endswith(ending)), [])
        edit = self.target[name]
        count, *width = edit.start.shape
        if not isinstance(indices, list) or rows.shape != (len(indices), *width):
            raise MisfitError(f"its trained rows are {list(rows.shape)}, which {option} does not match")
        if outside := [str(index) for index in indices if type(index) is not int or not 0 <= index < count]:
            raise MisfitError(
                f"it trains rows {abridge(outside)} of {count:,}; add the tokens to the base first with "
                "`weightsmith resize-vocab`"
            )
        if self.find_omitted_scale(module) != 1:
            self.warn_of_scale(module, "dropped an embedding's scale to train tokens, and the result keeps it")
        trained_apart = [f"{other}.weight" for other in self.keys.token_rows]
        is_input = self.target.is_embedding(name)
        others = (other for source, other in self.keys.token_rows.items() if source != module)
        if not is_input and any(are_equal(rows, other) for other in others):  # as PEFT saves them for a tied head
            self.unused.add(rows)
        self.target.set(name, edit.with_rows(indices, rows), with_ties=is_input, except_for=trained_apart)

    def adapt(self, module: str) -> None:
        target, wrappers = self.target, self.keys.layers[module]
        if edits := {name: edit for name in list_target_parameters(self.config, module) if (edit := target.get(name))}:
            transposes = target.architecture.transposes_experts
            grouped = [name for name, edit in edits.items() if self.is_grouped_by_expert(name, edit.start)]
            for name, edit in edit_parameters(self.config, list(wrappers.values()), edits, transposes, grouped).items():
                target.set(name, edit)
            return
        if len(wrappers) > 1:
            raise MisfitError("it has several sets of factors, and the config targets none of its parameters")
        layer = self.build_layer(module, dict(*wrappers.values()))
        if "lora_embedding_A" in layer.parts and (scale := self.find_omitted_scale(module)) != 1:
            layer.embed_scale = scale
            self.warn_of_scale(module, f"did not scale an embedding's update, so it is divided by {scale:.3g} to match")
        if self.method.skips_embed_scale and self.is_scaled_embedding(module):
            raise WeightsmithError(
                f"{self.keys.label} updates {module}, which scales its own output but not this type's update. "
                "PEFT's merge ignores that too, so keep the adapter unmerged."
            )
        weight, bias = layer.weight, layer.bias
        self.method.edit(layer)
        if layer.parts:
            raise MisfitError(f"it has {abridge(layer.parts)}, which the config does not explain")
        self.unused.update(layer.unused)
        for warning in layer.warnings:
            self.warnings.setdefault(warning, []).append(module)
        if layer.weight is not weight:
            target.set(f"{module}.weight", layer.weight)
        if layer.bias and layer.bias is not bias:
            target.set(f"{module}.bias", layer.bias)

    def is_grouped_by_expert(self, name: str, parameter: Tensor) -> bool:
        if len(parameter.shape) != 3 or 1 in (parameter.shape[0], self.config.rank(name)):  # the layouts agree
            return False
        leaf = name.rpartition(".")[2]
        layout, note = choose_expert_layout(self.target.adapter, self.config, leaf, self.expert_layout)
        if note and note not in self.notes:
            self.notes.append(note)
        return layout == GROUPED_BY_EXPERT

    def find_omitted_scale(self, module: str) -> float:
        width = self.target[f"{module}.weight"].start.shape[-1]
        return find_omitted_scale(self.config, self.target.base.files.config, module, width)

    def is_scaled_embedding(self, module: str) -> bool:
        is_embedding = module.rpartition(".")[2].startswith(("embed_tokens", "shared"))
        return is_embedding and scales_embedding(self.target.base.files.config)

    def warn_of_scale(self, module: str, fault: str) -> None:
        advice = 'if it was trained with the scale, set "peft_version": "0.18.0" in its config'
        text = f"{self.target.adapter.name} seems to be from PEFT before 0.18, which {fault}; {advice}"
        self.notes.append(Note(text, (module,), warning=True))

    def build_layer(self, module: str, parts: dict[str, Tensor]) -> PeftLayer:
        weight, bias = self.target[f"{module}.weight"], self.target.get(f"{module}.bias")
        if len(weight.start.shape) < 2 or not weight.start.is_float:
            raise MisfitError(f"the base's weight is {weight.start.dtype} {list(weight.start.shape)}, not a matrix")
        is_embedding = any("_embedding_" in part for part in parts)
        transposed = len(weight.start.shape) == 2 and (is_embedding or self.is_transposed(module))
        return PeftLayer(module, self.config, parts, weight, bias, transposed, self.shared)

    def is_transposed(self, module: str) -> bool:
        """Tell a Conv1D layer by the table if possible, since the config has only the last layer's fan_in_fan_out."""
        architecture = self.target.architecture
        if module.rpartition(".")[2] in architecture.transposed_layers:
            return True
        return not architecture.is_known and is_numbered(module) and self.config.flag("fan_in_fan_out")

    def measure_layers(self) -> dict[str, Shape]:
        return {module: self.build_layer(module, {}).shape for module in self.keys.layers}

    def order_layers(self) -> list[str]:
        """List the adapted layers in the order in which the model registers them, which no file records."""
        target, mapping = self.target, self.target.mappings[0]
        in_memory: dict[object, str] = {view: name for name, view in mapping.items()}
        modules = {in_memory.get(target.views.get(f"{m}.weight"), f"{m}.weight"): m for m in self.keys.layers}
        if (order := sort_as_registered(modules, target.model_class, target.base.files.config)) is None:
            raise WeightsmithError(
                f"The updates of {self.keys.label} depend on the order of its layers in the model, which the files do "
                f"not record, and which weightsmith does not know for {target.base.label}. {MERGE_WITH_PEFT}"
            )
        return [modules[name] for name in order]
