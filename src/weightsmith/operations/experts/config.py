"""The config as values, and its grammar. The fields are named as the keys of the YAML are."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from weightsmith.errors import WeightsmithError
from weightsmith.operations.recipes.parsing import RecipeParser, parse_dtype
from weightsmith.operations.recipes.reading import YamlValue
from weightsmith.operations.recipes.schema import ModelReference

RANDOM_GATES = ("random", "uniform_random")
HIDDEN_GATES = ("hidden", "hidden_avg", "hidden_last")
MOST_EXPERTS = 1024


@dataclass(frozen=True)
class Expert:
    source_model: ModelReference
    positive_prompts: tuple[str, ...]
    negative_prompts: tuple[str, ...]
    noise_scale: float | None
    residual_scale: float | None


@dataclass(frozen=True)
class MoeConfig:
    base_model: ModelReference
    architecture: str | None
    gate_mode: str
    dtype: str | None
    experts_per_token: int
    experts: tuple[Expert, ...]
    shared_experts: tuple[Expert, ...]


def parse_config(documents: Sequence[object], label: str, warnings: list[str]) -> MoeConfig:
    if len(documents) != 1:
        raise WeightsmithError(f"{label} has {len(documents)} YAML documents, and a mixture of experts takes one.")
    entry = YamlValue(documents[0], label)
    if "merge_method" in entry.mapping() and "experts" not in entry.mapping():
        raise entry.error("this is a recipe for a merge. Run it with `weightsmith merge`")
    keys = _read_fields(entry, [*MoeConfig.__annotations__, "num_experts_per_tok"], warnings)
    modes = (*HIDDEN_GATES, "cheap_embed", *RANDOM_GATES)
    mode = keys["gate_mode"].choice("gate mode", modes) if keys["gate_mode"] else modes[0]
    if not 1 <= len(listed := keys["experts"].items()) <= MOST_EXPERTS:
        raise keys["experts"].error(f"list from 1 to {MOST_EXPERTS:,} experts, each with a source_model")
    experts = tuple(_read_expert(item, mode, warnings) for item in listed)
    if (chosen := keys["experts_per_token"].integer(1, MOST_EXPERTS) if keys["experts_per_token"] else 2) > len(listed):
        raise keys["experts_per_token"].error(f"each token cannot go to {chosen} of {len(listed)} experts. Lower it")
    # Published configs often have config.json's name for it, which mergekit ignores.
    if (stated := keys["num_experts_per_tok"]) and stated.integer(1, MOST_EXPERTS) != chosen:
        raise stated.error(f"the key that counts is experts_per_token, which is {chosen}. Set that one instead")
    return MoeConfig(
        base_model=RecipeParser(warnings).read_reference(keys["base_model"]),
        architecture=keys["architecture"].text() if keys["architecture"] else None,
        gate_mode=mode,
        dtype=parse_dtype(keys["dtype"]),
        experts_per_token=chosen,
        experts=experts,
        shared_experts=tuple(
            _read_expert(item, mode, warnings, is_shared=True) for item in keys["shared_experts"].items()
        ),
    )


def _read_expert(entry: YamlValue, gate_mode: str, warnings: list[str], is_shared: bool = False) -> Expert:
    keys = _read_fields(entry, list(Expert.__annotations__), warnings)
    positive, negative = (_read_prompts(keys[f"{side}_prompts"]) for side in ("positive", "negative"))
    if gate_mode not in RANDOM_GATES and not positive and (negative or not is_shared):
        raise entry.error("give positive_prompts, texts that this expert should get; only random gates need none")
    return Expert(
        RecipeParser(warnings).read_reference(keys["source_model"]),
        positive,
        negative,
        keys["noise_scale"].number(0) if keys["noise_scale"] else None,
        keys["residual_scale"].number() if keys["residual_scale"] else None,
    )


def _read_prompts(entry: YamlValue) -> tuple[str, ...]:
    items = [entry] if isinstance(entry.value, str) else entry.items()
    if colon := next((item for item in items if item.is_mapping), None):
        raise colon.error("put this prompt in quotes, since YAML reads text with a colon as a key and a value")
    return tuple("" if item.value == "" else item.text() for item in items)


def _read_fields(entry: YamlValue, known: list[str], warnings: list[str]) -> dict[str, YamlValue]:
    """Refuse a key that looks misspelt. Published configs have others that mergekit ignores, which get a warning."""
    given = entry.mapping()
    ignored = [key for key in given if key not in known and not difflib.get_close_matches(key[:80], known, 1, 0.8)]
    where = f"in {entry.path}" if entry.path else "at the top level"
    warnings += [f"{key[:80]} {where} has no effect, here or in mergekit: there is no such key" for key in ignored]
    return replace(entry, value={key: item.value for key, item in given.items() if key not in ignored}).fields(*known)
