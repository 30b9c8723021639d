"""Building a mixture of experts."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache

import yaml

from weightsmith.api.adapters import merge_adapter
from weightsmith.api.arguments import to_integer
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.api.recipes import Document, RecipeInputs, read_yaml
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.extras import check_extra
from weightsmith.formats.registry import Location
from weightsmith.history import SaveChecks
from weightsmith.operations.experts.config import HIDDEN_GATES, RANDOM_GATES, parse_config
from weightsmith.operations.experts.mixture import build_mixture
from weightsmith.operations.experts.routers import Tracer
from weightsmith.operations.recipes.saving import as_data
from weightsmith.operations.recipes.schema import ModelReference
from weightsmith.storage.source import memory_file

CONFIG_FILE = "mergekit_moe_config.yml"


def moe(config: Location | Document, *, models: Mapping[str, ModelLike] | None = None, seed: int = 0) -> Model:
    """Build a mixture of experts from mergekit-moe's YAML, as a file or a dict.

    `models` says what some of the config's names stand for. `seed` is for random gates and for noise.
    Hidden-state gates run the base on the prompts at once; the weights are computed only when they are saved.
    """
    warnings: list[str] = []
    parsed, seed = parse_config(*read_yaml(config, "config", warnings), warnings), to_integer(seed)
    if parsed.gate_mode in HIDDEN_GATES:
        check_extra(("torch", "transformers", "psutil"), "torch", f"gate_mode: {parsed.gate_mode}, unlike cheap_embed,")
    inputs, experts = RecipeInputs(models), (*parsed.experts, *parsed.shared_experts)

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
