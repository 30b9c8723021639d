"""The recipe that is saved with a merge. It gets uploaded, so it holds no local path."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import yaml

from weightsmith.checkpoint import Checkpoint
from weightsmith.operations.recipes.schema import Gradient, ModelReference, Recipe, TokenSource
from weightsmith.sidefiles import RECIPE
from weightsmith.storage.source import memory_file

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


def with_recipe(result: Checkpoint, recipes: Sequence[Recipe], name: Naming) -> Checkpoint:
    documents = [as_data(recipe, name) for recipe in recipes]
    recipe = yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
    return replace(result, files=result.files.with_files({RECIPE: memory_file(RECIPE, recipe.encode())}))
