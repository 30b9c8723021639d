"""Running a recipe. Its documents feed each other as lazy checkpoints, so no model is written in between."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.history import NO_CHECKS, SaveChecks
from weightsmith.limits import Limit
from weightsmith.operations.adapters.dialects import AdapterOptions
from weightsmith.operations.adapters.merging import merge_adapters
from weightsmith.operations.methods.table import METHODS
from weightsmith.operations.recipes.document import list_models, merge_document
from weightsmith.operations.recipes.saving import as_data
from weightsmith.operations.recipes.schema import ModelReference, OutputSlice, Recipe, find_all

CHAIN_DEPTH = Limit(16, "documents that feed each other in a row")


class RecipeOpener(Protocol):
    """Opens what a recipe names. Two ways to write one location give the same object."""

    def model(self, location: str) -> Checkpoint: ...

    def adapter(self, location: str) -> Checkpoint: ...

    def side_files(self, location: str) -> Checkpoint:
        """Open a model whose weights may not be needed."""

    def public_name(self, location: str) -> str:
        """Name something that was opened, without any local path."""


class Chain:
    def __init__(self, recipes: Sequence[Recipe], inputs: RecipeOpener, seed: int, exclude: Sequence[str]) -> None:
        self.recipes, self.inputs, self.seed, self.exclude = recipes, inputs, seed, exclude
        names = Counter(recipe.name for recipe in recipes if recipe.name)
        refuse(f"Two documents of the recipe are named {name}." for name, count in names.items() if count > 1)
        # A lone document feeds nothing, and is often named after one of its models' folders.
        self.named = {recipe.name: recipe for recipe in recipes if recipe.name and len(recipes) > 1}
        self.ran: list[Recipe] = []  # each after those that feed it
        self._results: dict[str, Checkpoint] = {}
        self._adapted: dict[tuple[Checkpoint, Checkpoint], Checkpoint] = {}

    def result(self) -> Checkpoint:
        """Run the document without a name, or else the one that feeds no other."""
        used = {reference.location for reference in find_all(ModelReference, tuple(self.recipes))} & self.named.keys()
        finals = [r for r in self.recipes if not r.name] or [r for r in self.recipes if r.name not in used]
        if len(finals) != 1:
            raise WeightsmithError(
                f"The recipe has {len(finals)} documents that could be the result. Name all but the final one."
            )
        result = self._run(finals[0], ())
        unused = (name for name, recipe in self.named.items() if name not in self._results and recipe is not finals[0])
        return result.with_warning("documents that the result does not use", unused)

    def public_name(self, reference: ModelReference) -> str:
        locations = filter(None, (reference.location, reference.adapter))
        return "+".join(name if name in self.named else self.inputs.public_name(name) for name in locations)

    def _run(self, recipe: Recipe, waiting: tuple[str, ...]) -> Checkpoint:
        opened = {reference: self.open_model(reference, waiting) for reference in list_models(recipe)}
        inputs, tokenizer_source = dict(opened), None
        if recipe.tokenizer and isinstance(source := recipe.tokenizer.source, ModelReference):
            is_built = source.adapter or source.location in self.named
            tokenizer_source = inputs[source] = (
                self.open_model(source, waiting) if is_built else self.inputs.side_files(source.location)
            )
        result, baseline = merge_document(recipe, opened, tokenizer_source, self.seed, self.exclude)
        self.ran.append(recipe)
        parameters = {"recipe": as_data(recipe, self.public_name), "exclude": list(self.exclude)}
        seed = {"seed": self.seed} if METHODS[recipe.merge_method].random else {}
        roles = {self.public_name(reference): model for reference, model in inputs.items()}
        checks = SaveChecks(baseline.tensors, baseline.label) if baseline else NO_CHECKS
        if any(find_all(OutputSlice, recipe)):
            checks = checks._replace(unused_tensors=dict.fromkeys(roles, "not selected by the recipe's slices"))
        return result.with_step("merge", parameters | seed, roles, checks)

    def open_model(self, reference: ModelReference, waiting: tuple[str, ...]) -> Checkpoint:
        name = reference.location
        if name in waiting:
            raise WeightsmithError(f"The recipe's documents feed each other in a circle: {abridge(waiting, 16)}.")
        if name in self.named and name not in self._results:
            CHAIN_DEPTH.check(len(waiting) + 2, "The recipe")
            self._results[name] = replace(self._run(self.named[name], (*waiting, name)), label=name)
        model = self._results[name] if name in self.named else self.inputs.model(name)
        if not reference.adapter:
            return model
        adapter = self.inputs.adapter(reference.adapter)
        if (model, adapter) not in self._adapted:
            adapted = merge_adapters(model, [adapter], [1.0], AdapterOptions())
            self._adapted[model, adapter] = replace(adapted, label=f"{model.label}+{adapter.label}")
        return self._adapted[model, adapter]
