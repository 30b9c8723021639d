"""mergekit-evolve's YAML: a genome that stands for a family of recipes, and the tasks that judge them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import refuse
from weightsmith.naming.structure import Structure
from weightsmith.operations.recipes.reading import YamlValue
from weightsmith.reports.evaluation.tasks import Tasks, name_metric
from weightsmith.searching.objective import Objective
from weightsmith.searching.space import Range, Space, Values, Variable, parse_variable

TRIALS = 100  # mergekit-evolve's default

_METHODS = ("linear", "task_arithmetic", "ties", "dare_ties", "slerp")
_FROM_BASE = ("task_arithmetic", "ties", "dare_ties")
_KEYS = "genome tasks limit num_fewshot shuffle random_init apply_chat_template fewshot_as_multiturn"
_GENOME_KEYS = (
    "models merge_method base_model tokenizer_source layer_granularity filters smooth allow_negative_weights normalize"
)


@dataclass(frozen=True)
class Genome:
    """A gene is named as in `weight_2` or `density_2_1`: the parameter, the model's number, and the filter's."""

    models: Sequence[str]
    method: str
    base: str | None
    tokenizer_source: str | None
    filters: Sequence[str]
    is_smooth: bool
    allows_negative: bool
    normalize: bool
    granularity: YamlValue
    depth: int = 0
    groups: int = 1

    @property
    def parameters(self) -> tuple[str, ...]:
        return ("weight", "density") if "ties" in self.method else ("weight",)

    def fit_to(self, model: Checkpoint) -> "Genome":
        structure = Structure(model)
        depth = structure.depths.get(structure.find_main_stack() or "", 0)
        size = (self.granularity.integer(0, 10_000) if self.granularity else 0) or depth
        if not depth or depth % size:
            raise self.granularity.error(f"it must divide the {depth} layers of {model.label}")
        return replace(self, depth=depth, groups=depth // size)

    def describe_space(self, vary: Mapping[str, Range], has_start: bool) -> Space:
        """`vary` may give other ranges for `weight` and `density`. The start is the plain mean of the models."""
        known = " and ".join(self.parameters)
        refuse(
            f"In this genome, `vary` can set the range of {known}, not {n}." for n in vary if n not in self.parameters
        )
        ranges: dict[str, Range] = {
            "weight": "-0.5:1.5" if self.allows_negative else "0:1",
            "density": "0.01:1",
            **vary,
        }
        variables: list[Variable] = []
        start: dict[str, float] = {}
        for parameter in self.parameters:
            like, first = parse_variable(parameter, ranges[parameter]), 1 / len(self.models)
            first = like.round(first if parameter == "weight" else 1)
            first = min(like.choices or [first], key=lambda choice: abs(choice - first))
            for name in (name for model in self._merged for name in self._name_genes(parameter, model)):
                variables.append(replace(like, name=name, groups=self.groups))
                start |= dict.fromkeys(variables[-1].axes, first)
        return Space(tuple(variables), start if has_start else None)

    def fill(self, values: Values) -> list[object]:
        recipe: dict[str, Any] = {"merge_method": self.method}
        if self.method in _FROM_BASE:
            recipe["base_model"] = self.base
        if self.method == "slerp":
            recipe["slices"] = [self._describe_slerp(values, group) for group in range(self.groups)]
        elif self.is_smooth or self.groups == 1:
            recipe["models"] = [self._describe_model(model, values, None) for model in self._merged]
        else:
            recipe["slices"] = [self._describe_slice(values, group) for group in range(self.groups)]
        if self.method != "slerp":
            recipe["parameters"] = {"normalize": self.normalize}
        if self.tokenizer_source == "base" and self.method not in _FROM_BASE:
            return [recipe | {"tokenizer_source": self.base or self.models[0]}]
        return [recipe | {"tokenizer_source": self.tokenizer_source}]

    @property
    def _merged(self) -> list[str]:
        """A base that is listed among the models gets no genes, since its task vector is zero."""
        return [model for model in self.models if model != self.base or self.method not in _FROM_BASE]

    def _name_genes(self, parameter: str, model: str) -> dict[str, str | None]:
        name = f"{parameter}_{self.models.index(model) + 1}"
        return {**{f"{name}_{number}": text for number, text in enumerate(self.filters, 1)}, name: None}

    def _describe_model(self, model: str, values: Values, group: int | None) -> dict[str, Any]:
        def list_rules(parameter: str) -> list[dict[str, Any]]:
            genes = self._name_genes(parameter, model).items()
            return [{"filter": text, "value": _pick(values[gene], group)} for gene, text in genes]

        return {"model": model, "parameters": {parameter: list_rules(parameter) for parameter in self.parameters}}

    def _describe_slice(self, values: Values, group: int) -> dict[str, Any]:
        sources = [self._describe_model(model, values, group) for model in self._merged]
        sources += [{"model": self.base}] if self.method in _FROM_BASE else []
        return {"sources": [source | self._locate(group) for source in sources]}

    def _describe_slerp(self, values: Values, group: int) -> dict[str, Any]:
        """Interpolate from the model with the largest gene to the next, by that one's share of their softmax."""
        genes = {model: _pick(values[f"weight_{number}"], group) for number, model in enumerate(self.models, 1)}
        first, second = sorted(genes, key=genes.__getitem__, reverse=True)[:2]
        t = round((1 + math.tanh((genes[second] - genes[first]) / 2)) / 2, 6)
        sources = [{"model": model} | self._locate(group) for model in (first, second)]
        return {"sources": sources, "base_model": first, "parameters": {"t": t}}

    def _locate(self, group: int) -> dict[str, Any]:
        size = self.depth // self.groups
        return {"layer_range": [group * size, (group + 1) * size]}


@dataclass(frozen=True)
class Evolution:
    genome: Genome
    tasks: Tasks
    objective: Objective
    limit: int | None
    shuffle: bool
    random_init: bool


def is_evolution(documents: Sequence[object]) -> bool:
    return len(documents) == 1 and isinstance(documents[0], Mapping) and "genome" in documents[0]


def read_evolution(document: object, label: str) -> Evolution:
    keys = YamlValue(document, label).fields(*_KEYS.split())
    names, weights = [], dict[str, float]()
    for task in keys["tasks"].items():
        given = (task if task.is_mapping else replace(task, value={"name": task.value})).fields(
            "name", "weight", "metric"
        )
        names.append(given["name"].text())
        metric = name_metric(names[-1], given["metric"].text() if given["metric"] else "acc")
        weights[metric] = weights.get(metric, 0) + (given["weight"].number() if given["weight"] else 1)
    tasks = Tasks(
        tuple(dict.fromkeys(names)),
        num_fewshot=keys["num_fewshot"].integer(0, 10_000) if keys["num_fewshot"] else None,
        apply_chat_template=_read_switch(keys["apply_chat_template"], True),
        fewshot_as_multiturn=_read_switch(keys["fewshot_as_multiturn"], True),
    )
    return Evolution(
        _read_genome(keys["genome"]),
        tasks if names else Tasks(),
        Objective(weights, is_maximised_as_given=True),
        keys["limit"].integer(1, 10**9) if keys["limit"] else None,
        _read_switch(keys["shuffle"], False),
        _read_switch(keys["random_init"], False),
    )


def _read_genome(entry: YamlValue) -> Genome:
    keys = entry.fields(*_GENOME_KEYS.split())
    method = keys["merge_method"].choice("method", _METHODS)
    genome = Genome(
        models=[model.text() for model in keys["models"].items()],
        method=method,
        base=keys["base_model"].text() if keys["base_model"] else None,
        tokenizer_source=keys["tokenizer_source"].text() if keys["tokenizer_source"] else None,
        filters=[text.text() for text in keys["filters"].items()],
        is_smooth=_read_switch(keys["smooth"], False),
        allows_negative=_read_switch(keys["allow_negative_weights"], False),
        normalize=_read_switch(keys["normalize"], method != "task_arithmetic"),
        granularity=keys["layer_granularity"],
    )
    if method in _FROM_BASE and not genome.base:
        raise entry.error(f"{method} needs a base_model")
    if len(set(genome.models)) < len(genome.models) or len(genome._merged) < (1 if method in _FROM_BASE else 2):
        raise keys["models"].error("list the models to merge, each once")
    if method == "slerp" and (genome.filters or genome.is_smooth):
        raise entry.error("slerp picks two models for each group of layers, so it takes neither filters nor smooth")
    return genome


def _read_switch(entry: YamlValue, default: bool) -> bool:
    return entry.switch() if entry else default


def _pick(value: float | Sequence[float], group: int | None) -> Any:
    return value[group] if isinstance(value, Sequence) and group is not None else value
