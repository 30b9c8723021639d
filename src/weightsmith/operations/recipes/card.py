"""The recipe and the model card that are saved with a merge. They get uploaded, so they hold no local path."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import yaml

from weightsmith.checkpoint import Checkpoint
from weightsmith.history import list_origins
from weightsmith.operations.recipes.schema import Gradient, ModelReference, Recipe, TokenSource
from weightsmith.storage.source import memory_file

RECIPE_FILE, CARD_FILE = "mergekit_config.yml", "README.md"

Naming = Callable[[ModelReference], str]


def as_data(value: Any, name: Naming) -> Any:
    """Return a recipe as YAML would hold it, in its shortest form."""
    if isinstance(value, ModelReference):
        return name(value)
    if isinstance(value, TokenSource) and value.model and value.token is None and value.token_id is None:
        return name(value.model)
    if isinstance(value, Gradient):
        gradient = list(value.value) if len(value.value) > 1 else value.value[0]
        return ({"filter": value.filter} if value.filter else {}) | {"value": gradient}
    if is_dataclass(value):
        given = ((field.name, getattr(value, field.name)) for field in fields(value))
        return {key: as_data(inner, name) for key, inner in given if inner not in (None, (), {})}
    if isinstance(value, Mapping):
        return {key: as_data(inner, name) for key, inner in value.items()}
    if isinstance(value, tuple):
        items = [as_data(item, name) for item in value]
        return (
            items[0]["value"] if isinstance(value[0], Gradient) and len(items) == 1 and not value[0].filter else items
        )
    return value


def with_recipe_and_card(result: Checkpoint, recipes: Sequence[Recipe], name: Naming) -> Checkpoint:
    documents = [as_data(recipe, name) for recipe in recipes]
    recipe = yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
    names = (origin.name for origin in list_origins(result.history) if origin.commit and origin.weights)
    on_hub = list(dict.fromkeys("/".join(name.split("/")[:2]) for name in names))  # a card can name no subfolder
    parents = {"base_model": on_hub, "base_model_relation": "merge"} if on_hub else {}
    metadata = yaml.safe_dump(parents | {"library_name": "transformers", "tags": ["merge", "weightsmith"]})
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", recipe))])
    links = "".join(f"- [{id}](https://huggingface.co/{id})\n" for id in on_hub)
    card = (
        f"---\n{metadata}---\n\n# A {recipes[-1].merge_method} merge\n\n"
        + (f"It draws on these models:\n\n{links}\n" if links else "")
        + f"weightsmith made it from this recipe:\n\n{fence}yaml\n{recipe}{fence}\n"
    )
    texts = {RECIPE_FILE: recipe, CARD_FILE: card}
    files = {name: memory_file(name, text.encode()) for name, text in texts.items()}
    return replace(result, files=result.files.with_files(files))
