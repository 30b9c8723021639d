"""Building a mixture of experts."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path

import yaml

from weightsmith.api.adapters import merge_adapter
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.api.recipes import Document, RecipeInputs
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.extras import import_extra
from weightsmith.formats.registry import Location
from weightsmith.history import SaveChecks
from weightsmith.operations.experts.config import HIDDEN_GATES, RANDOM_GATES, parse_config
from weightsmith.operations.experts.mixture import build_mixture
from weightsmith.operations.experts.routers import Tracer
from weightsmith.operations.recipes.reading import read_documents
from weightsmith.operations.recipes.saving import as_data
from weightsmith.operations.recipes.schema import ModelReference
from weightsmith.storage.local import open_local_file
from weightsmith.storage.source import memory_file

CONFIG_FILE = "mergekit_moe_config.yml"


def moe(config: Location | Document, *, models: Mapping[str, ModelLike] | None = None, seed: int = 0) -> Model:
    """Build a mixture of experts from mergekit-moe's YAML, as a file or a dict.

    `models` says what some of the config's names stand for. `seed` is for random gates and for noise.
    Hidden-state gates run the base on the prompts at once; the weights are computed only when they are saved.
    """
    warnings: list[str] = []
    if isinstance(config, str | os.PathLike):
        if not os.path.isfile(path := Path(config).expanduser()):
            raise WeightsmithError(f"{os.fspath(config)} is not a file. Give the path of a config in YAML.")
        file = open_local_file(path)
        parsed = parse_config(read_documents(file, warnings), file.label, warnings)
    else:
        parsed = parse_config([config], "The config", warnings)
    if parsed.gate_mode in HIDDEN_GATES:
        for library in ("torch", "transformers", "psutil"):
            import_extra(library, "torch", f"gate_mode: {parsed.gate_mode}, unlike cheap_embed,")
    inputs, experts = RecipeInputs(models or {}), (*parsed.experts, *parsed.shared_experts)

    @cache
    def adapt(model: Checkpoint, adapter: Checkpoint) -> Checkpoint:
        merged = to_checkpoint(merge_adapter(to_model(model), to_model(adapter)))
        return replace(merged, label=f"{model.label}+{adapter.label}")

    def open_model(reference: ModelReference) -> Checkpoint:
        model = inputs.model(reference.location).expect(Kind.WEIGHTS)
        return adapt(model, inputs.adapter(reference.adapter)) if reference.adapter else model

    def name(reference: ModelReference) -> str:
        return "+".join(map(inputs.public_name, filter(None, (reference.location, reference.adapter))))

    opened = {reference: open_model(reference) for reference in (parsed.base_model, *(e.source_model for e in experts))}
    result = build_mixture(parsed, opened, seed, _load_tracer)
    for warning in dict.fromkeys(warnings):
        result = result.with_warning(warning)
    data, roles = as_data(parsed, name), {name(reference): model for reference, model in opened.items()}
    text = yaml.safe_dump(data, sort_keys=False, allow_unicode=True)
    result = replace(result, files=result.files.with_files({CONFIG_FILE: memory_file(CONFIG_FILE, text.encode())}))
    is_random = parsed.gate_mode in RANDOM_GATES or any(expert.noise_scale for expert in experts)
    checks = SaveChecks(unused_tensors=dict.fromkeys(roles, "the experts give their MLPs, and the base gives the rest"))
    return to_model(result.with_step("moe", {"config": data} | ({"seed": seed} if is_random else {}), roles, checks))


def _load_tracer(base: Checkpoint) -> Tracer:
    from weightsmith.reports.hidden_states import load_tracer  # which imports torch

    return load_tracer(base)
