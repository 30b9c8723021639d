"""Which changes become factors and which are saved whole, and the names that PEFT gives each."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from weightsmith.alignment.side_files import warn_of_other_settings
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.extra_weights import read_extra_weights
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.history import SaveChecks, list_origins
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.peft import ADAPTER_CONFIG, ROOT
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.companions import select_known
from weightsmith.operations.extraction.factors import Captured, Energies, factorise, join_experts
from weightsmith.operations.extraction.pairs import Pair, pair_parameters
from weightsmith.sidefiles import GENERATION_CONFIG, SideFiles
from weightsmith.storage.source import have_equal_bytes
from weightsmith.tensors.mixtures import subtract
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow, reshape, transpose

# Matrices whose modules are not linear layers: tables to look up in, and the routers of experts.
_NOT_LINEAR = re.compile(r"\w*emb(ed(ding)?s?)?(_(?!out)\w+)?|wpe|wte|shared|\w*_bias|gate|router|\w*norm\w*")
_BYPASSED_IN_MAMBA = ("x_proj", "dt_proj", "out_proj")  # its mixer can use their weights without calling them
_EXPERTS = ("gate_up_proj", "down_proj")  # in the order in which PEFT wraps them
_TASKS = ("CAUSAL_LM", "SEQ_2_SEQ_LM")  # for the others PEFT expects a head in the adapter
_PEFT_VERSION = "0.19.0"  # the first to lay out the factors of experts as they are here


def extract_adapter(tuned: Checkpoint, base: Checkpoint, rank: int, exclude: Sequence[str] = ()) -> Checkpoint:
    if rank < 1:
        raise WeightsmithError(f"The rank must be at least 1, not {rank}.")
    pairs, excluded = pair_parameters(tuned, base, exclude)
    if not any(pair.changed for pair in pairs.values()):
        raise WeightsmithError(f"There is nothing to extract: {tuned.label} has the same weights as {base.label}.")
    rank = min(rank, max((min(pair.base.shape[-2:]) for pair in pairs.values() if len(pair.base.shape) > 1), default=1))
    architecture = Architecture(base.files.config)
    lora = _Lora(pairs, rank, architecture)
    config = {
        "peft_type": "LORA",
        "peft_version": _PEFT_VERSION,
        "task_type": next((t for t in _TASKS if architecture.classes.get(t, "") == architecture.model_class), None),
        "base_model_name_or_path": base.name,
        "revision": list_origins(base.history)[0].commit,
        **lora.build_settings(),
    }
    carried = {name: file for name, file in tuned.files.items() if name == GENERATION_CONFIG}
    carried.update(tuned.files.modules)
    for name in filter(is_extra_weights, tuned.files):
        is_changed = name not in base.files or not have_equal_bytes(tuned.files[name], base.files[name])
        # Beside an adapter, a copy of some of the model's tensors would replace those that the factors start from.
        if is_changed and not select_known(read_extra_weights(tuned.files[name], whole=False) or {}, Structure(base)):
            carried[name] = tuned.files[name]
    files = SideFiles({**tuned.files.tokenizer, **tuned.files.templates, **carried})
    tensors = {ROOT + name: tensor for name, tensor in lora.tensors.items()}
    findings = (Captured(rank, tuple(lora.energies)),) if lora.energies else ()
    resized = [name for name, pair in pairs.items() if pair.base.shape != pair.tuned.shape]
    unchanged = (name for name, pair in pairs.items() if not pair.changed and name not in excluded)
    result = (
        Checkpoint(tuned.label, tensors, files.with_json(ADAPTER_CONFIG, config), tuned.history, Kind.ADAPTER)
        .with_note("saved whole", lora.whole)
        .with_note("unchanged, so left out", unchanged)
        .with_note("excluded, so left out", sorted(excluded))
        .with_headline(
            "these have other rows than the base's, so resize its embeddings before PEFT loads the adapter", resized
        )
    )
    parameters, inputs = {"rank": rank, "exclude": list(exclude)}, {"tuned": tuned, "base": base}
    result = warn_of_other_settings(result, base, tuned)
    unused = dict.fromkeys(inputs, "an adapter holds only what changed and was not excluded")
    checks = SaveChecks(findings=findings, unused_tensors=unused, unused_files=unused)
    return result.with_step("extract-adapter", parameters, inputs, checks)


class _Lora:
    def __init__(self, pairs: Mapping[str, Pair], rank: int, architecture: Architecture) -> None:
        self.rank, self.architecture = rank, architecture
        self.embedding = find_roles({name: pair.tuned for name, pair in pairs.items()}).embedding
        self.tensors: dict[str, Tensor] = {}
        self.energies: list[tuple[str, Energies]] = []
        self.whole: list[str] = []
        self.targets: list[str] = []
        self.parameters: list[str] = []
        self.copies: list[str] = []
        self.modules: dict[str, dict[str, Pair]] = defaultdict(dict)
        for name, pair in pairs.items():
            module, _, leaf = name.rpartition(".")
            self.modules[module][leaf] = pair
        self.parents = {module[: dot.start()] for module in self.modules for dot in re.finditer(r"\.", module)} | {""}
        for module, leaves in self.modules.items():
            if any(pair.changed for pair in leaves.values()):
                self._add(module, leaves)
        # PEFT copies every module whose name ends in one that is listed, and then wants its values.
        for module in [m for m in self.modules if m.endswith(tuple(self.copies)) and m not in self.copies]:
            self._save(module, module, self.modules[module])
        if not self.targets and not self.parameters:
            raise WeightsmithError("No linear layer differs between the models, so there is no LoRA to extract.")

    def build_settings(self) -> dict[str, Any]:
        transposed = (module.rpartition(".")[2] in self.architecture.transposed_layers for module in self.targets)
        biases = (name.rpartition(".")[0] not in self.copies for name in self.whole if name.endswith(".bias"))
        return {
            "r": self.rank,
            "lora_alpha": self.rank,
            "target_modules": self.targets,
            **({"target_parameters": self.parameters} if self.parameters else {}),
            "modules_to_save": self.copies or None,
            "bias": "all" if any(biases) else "none",
            "fan_in_fan_out": any(transposed),
            "inference_mode": True,
        }

    def _add(self, module: str, leaves: Mapping[str, Pair]) -> None:
        name, (parent, _, last), weight = f"{module}.weight", module.rpartition("."), leaves.get("weight")
        changed = {leaf: pair for leaf, pair in leaves.items() if pair.changed}
        is_matrix = weight and len(weight.base.shape) == 2 and weight.base.shape == weight.tuned.shape
        # A LoRA on tied weights is right while it stays apart, but PEFT would merge it into them twice.
        is_linear = not (weight and weight.tied) and (name == self.embedding or not _NOT_LINEAR.fullmatch(last))
        is_linear &= not (last in _BYPASSED_IN_MAMBA and "A_log" in self.modules.get(parent, ()))
        if last == "experts" and leaves.keys() == set(_EXPERTS) and not self.architecture.transposes_experts:
            self._add_experts(module, changed)
        elif module in self.parents:  # a copy would hide the layers inside, so these load into the base itself
            self._save(module, module, changed)
        elif not (weight and is_matrix and is_linear and weight.base.is_float):
            self.copies.append(module)
            self._save(module, module, leaves)
        elif changed.pop("weight", None):
            self._add_layer(module, weight)
            self._save(module, f"{module}.base_layer", changed)
        else:
            self._save(module, module, changed)

    def _save(self, module: str, key: str, leaves: Mapping[str, Pair]) -> None:
        for leaf, pair in leaves.items():
            self.tensors[f"{key}.{leaf}".removeprefix(".")] = pair.tuned
            self.whole.append(f"{module}.{leaf}".removeprefix("."))

    def _factorise(self, name: str, change: Tensor) -> tuple[Tensor, Tensor]:
        up, down, energies = factorise(change, self.rank)
        self.energies.append((name, energies))
        return up, down

    def _add_layer(self, module: str, weight: Pair) -> None:
        up, down = self._factorise(module, subtract(weight.tuned, weight.base))
        is_embedding = f"{module}.weight" == self.embedding
        if is_embedding or module.rpartition(".")[2] in self.architecture.transposed_layers:
            up, down = transpose(down), transpose(up)
        key = "lora_embedding_{}" if is_embedding else "lora_{}.weight"
        self.tensors |= {f"{module}.{key.format('A')}": down, f"{module}.{key.format('B')}": up}
        self.targets.append(module)

    def _add_experts(self, module: str, changed: Mapping[str, Pair]) -> None:
        """Add a pair of factors for each parameter. PEFT puts one more wrapper around the module for each."""
        for depth, leaf in enumerate(leaf for leaf in reversed(_EXPERTS) if leaf in changed):
            change = subtract(changed[leaf].tuned, changed[leaf].base)
            count, outputs, inputs = change.shape
            stack = (reshape(narrow(change, 0, e, e + 1), (outputs, inputs)) for e in range(count))
            up, down = join_experts([self._factorise(f"{module}.{e}.{leaf}", m) for e, m in enumerate(stack)])
            key = module + ".base_layer" * depth
            self.tensors |= {f"{key}.lora_A.weight": down, f"{key}.lora_B.weight": up}
            self.parameters.append(f"{module}.{leaf}")
