"""Merging models, by one method or by a recipe in mergekit's language."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from weightsmith.api.arguments import as_dict, as_list, to_integer, to_location
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_side_files
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import Location
from weightsmith.history import Origin, list_origins
from weightsmith.operations.recipes.chain import Chain
from weightsmith.operations.recipes.parsing import parse_recipes
from weightsmith.operations.recipes.reading import read_documents
from weightsmith.operations.recipes.saving import with_recipe
from weightsmith.operations.recipes.tokenizers import without_tokenizer
from weightsmith.storage.local import open_local_file

Document = Mapping[str, Any]


def merge(
    method: str,
    models: Sequence[ModelLike | tuple[ModelLike, Mapping[str, Any]]],
    *,
    base: ModelLike | None = None,
    parameters: Mapping[str, Any] | None = None,
    seed: int = 0,
    exclude: Sequence[str] = (),
) -> Model:
    """Merge by one method, such as "ties". A model comes alone, or in a pair with parameters of its own.

    Parameters are written as in a recipe, so a list is a gradient over the layers.
    """
    if isinstance(models, str | os.PathLike | Model):
        raise WeightsmithError("merge takes a list of models.")
    given: dict[str, ModelLike] = {} if base is None else {"base": base}
    entries = []
    for number, entry in enumerate(models, 1):
        given[f"model{number}"], overrides = entry if isinstance(entry, tuple) else (entry, None)
        entries.append({"model": f"model{number}", "parameters": overrides})
    recipe: dict[str, Any] = {"merge_method": method, "models": entries, "parameters": parameters}
    recipe |= {} if base is None else {"base_model": "base"}
    return merge_recipe(recipe, models=given, seed=seed, exclude=exclude)


def merge_recipe(
    recipe: Location | Document | Sequence[Document],
    *,
    models: Mapping[str, ModelLike] | None = None,
    seed: int = 0,
    exclude: Sequence[str] = (),
    copy_tokenizer: bool = True,
    model_card: bool = True,
) -> Model:
    """Run a YAML file, or its documents as dicts. `models` says what some of the recipe's names stand for.

    Tensors that match a glob in `exclude` are not merged, and keep the base's values.
    """
    warnings: list[str] = []
    recipes = parse_recipes(*read_yaml(recipe, "recipe", warnings), warnings)
    chain = Chain(recipes, RecipeInputs(models), to_integer(seed), as_list(exclude))
    result = chain.result()
    for warning in dict.fromkeys(warnings):
        result = result.with_warning(warning)
    if not copy_tokenizer and not chain.ran[-1].tokenizer:
        result = replace(result, files=without_tokenizer(result.files)).with_note("no tokenizer is saved, as asked")
    return to_model(with_recipe(result, chain.ran, chain.public_name) if model_card else result)


def read_yaml(
    given: Location | Document | Sequence[Document], kind: str, warnings: list[str]
) -> tuple[Sequence[object], str]:
    """Return the documents of a file, or those that were given as dicts, and a label for messages."""
    if not isinstance(given, str | os.PathLike):
        return [given] if isinstance(given, Mapping) else as_list(given), f"The {kind}"
    if not os.path.isfile(path := Path(given).expanduser()):
        raise WeightsmithError(f"{os.fspath(given)} is not a file. Give the path of a {kind} in YAML.")
    file = open_local_file(path)
    return read_documents(file, warnings), file.label


class RecipeInputs:
    def __init__(self, given: Mapping[str, ModelLike] | None) -> None:
        self._given = as_dict(given)
        self._opened: dict[tuple[object, str], Checkpoint] = {}
        self._names: dict[object, str] = {}

    def model(self, location: str) -> Checkpoint:
        return self._open(location, "model", to_checkpoint)

    def adapter(self, location: str) -> Checkpoint:
        return self._open(location, "adapter", lambda adapter: to_checkpoint(adapter, adapter=True))

    def side_files(self, location: str) -> Checkpoint:
        opened = self._opened.get((self._identify(location), "model"))
        return opened or self._open(location, "files", to_side_files)

    def public_name(self, location: str) -> str:
        return self._names[self._identify(location)]

    def _identify(self, location: str) -> object:
        if isinstance(target := self._given.get(location, location), Model):
            return to_checkpoint(target)
        path = os.path.expanduser(to_location(target))
        return os.path.realpath(path) if os.path.exists(path) else os.fspath(target).removesuffix("@main")

    def _open(self, location: str, role: str, opener: Callable[[ModelLike], Checkpoint]) -> Checkpoint:
        identity = self._identify(location)
        if (identity, role) not in self._opened:
            opened = self._opened[identity, role] = opener(self._given.get(location, location))
            self._names.setdefault(identity, self._choose_name(location, opened))
        return self._opened[identity, role]

    def _choose_name(self, location: str, opened: Checkpoint) -> str:
        name = opened.name
        if location in self._given and not isinstance(opened.history, Origin):
            name = Path(location).name  # it was computed, so it is not the model that it started from
        elif list_origins(opened.history)[0].commit and opened.label.startswith(f"{name}@"):
            name = opened.label
        candidates = (name, *(f"{name}-{number}" for number in range(2, len(self._names) + 2)))
        return next(candidate for candidate in candidates if candidate not in self._names.values())
