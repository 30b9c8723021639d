"""An expression or a recipe with blanks, which values turn into a lazy candidate."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import yaml

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.naming.structure import Structure
from weightsmith.operations.arithmetic.calc import assign_layers, calc_by_layers
from weightsmith.operations.arithmetic.expression import expand_lists, parse_expression, replace_names
from weightsmith.operations.methods.table import METHODS, PARAMETERS
from weightsmith.operations.recipes.chain import Chain, RecipeOpener
from weightsmith.operations.recipes.document import list_models
from weightsmith.operations.recipes.parsing import parse_recipes
from weightsmith.operations.recipes.reading import RECIPE_VALUES
from weightsmith.operations.recipes.saving import as_data, with_recipe
from weightsmith.operations.recipes.schema import ModelReference, OutputSlice, Recipe, find_all
from weightsmith.searching.space import Space, Values, format_values


class Template(Protocol):
    @property
    def file_name(self) -> str:
        """For the text that `write` returns."""

    def write(self, values: Values) -> str:
        """Return the expression or the recipe that makes a candidate."""

    def build(self, values: Values) -> Checkpoint: ...

    def list_inputs(self, values: Values) -> Mapping[str, Checkpoint]:
        """List the models that a candidate is made from, which it should beat."""


@dataclass
class ExpressionTemplate:
    text: str
    models: Mapping[str, Checkpoint]
    exclude: Sequence[str]
    file_name = "best.txt"

    def write(self, values: Values) -> str:
        return replace_names(self.text, format_values(values))

    def build(self, values: Values) -> Checkpoint:
        groups = list(map(parse_expression, expand_lists(self.write(values))))
        return calc_by_layers(groups, self.models, exclude=self.exclude)

    def list_inputs(self, values: Values) -> Mapping[str, Checkpoint]:
        return {name: model for name, model in self.models.items() if model.kind is Kind.WEIGHTS}


@dataclass
class RecipeTemplate:
    """`fill` returns the recipe's documents for the values. `warnings` are those from reading its file."""

    fill: Callable[[Values], Sequence[object]]
    label: str
    inputs: RecipeOpener
    seed: int
    exclude: Sequence[str]
    warnings: Sequence[str] = ()
    file_name = "best.yml"

    def write(self, values: Values) -> str:
        documents = [as_data(recipe, _spell) for recipe in self._parse(values, [])]
        return yaml.safe_dump_all(documents, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)

    def build(self, values: Values) -> Checkpoint:
        warnings = list(self.warnings)
        chain = Chain(self._parse(values, warnings), self.inputs, self.seed, self.exclude)
        result = chain.result()
        for warning in dict.fromkeys(warnings):
            result = result.with_warning(warning)
        return with_recipe(result, chain.ran, chain.public_name)

    def list_inputs(self, values: Values) -> Mapping[str, Checkpoint]:
        chain = Chain(recipes := self._parse(values, []), self.inputs, self.seed, self.exclude)
        references = (reference for recipe in recipes for reference in list_models(recipe))
        return {_spell(r): chain.open_model(r, ()) for r in references if r.location not in chain.named}

    def list_locations(self, values: Values) -> set[str | None]:
        references = find_all(ModelReference, tuple(self._parse(values, [])))
        return {location for reference in references for location in (reference.location, reference.adapter)}

    def _parse(self, values: Values, warnings: list[str]) -> list[Recipe]:
        return parse_recipes(self.fill(values), self.label, warnings)


def make_recipe_template(documents: Sequence[object], space: Space, like: RecipeTemplate) -> RecipeTemplate:
    """Make `like` fill the documents' blanks. A value for each group of layers becomes a gradient over all layers."""
    blanks = set(_list_blanks(documents, like.label))
    known = {*PARAMETERS, *(name for method in METHODS.values() for name in method.defaults)}  # also the user's own
    refuse(
        f"{like.label} has no parameter {v.name}, and none whose value is {v.name}. Write it as in `weight: {v.name}`."
        for v in space.variables
        if v.name not in blanks and v.name not in known
    )
    plain = replace(like, fill=partial(_fill_documents, documents, blanks, {}))
    if all(variable.groups == 1 for variable in space.variables):
        return plain
    values = {variable.name: variable.typical for variable in space.variables}
    if any(len(list(find_all(OutputSlice, recipe))) > 1 for recipe in plain._parse(values, [])):
        raise WeightsmithError("`layer_groups` cannot go with several slices. Vary a name of its own in each slice.")
    structure = Structure(plain.build(values))
    layers = {variable.name: assign_layers(structure, variable.groups) for variable in space.variables}
    return replace(like, fill=partial(_fill_documents, documents, blanks, layers))


def _spell(reference: ModelReference) -> str:
    return "+".join(filter(None, (reference.location, reference.adapter)))


def _list_blanks(documents: Sequence[object], label: str) -> Iterator[str]:
    """List the words that stand where a parameter's number should."""
    waiting: list[tuple[Any, bool]] = [(documents, False)]
    for count, (value, is_number) in enumerate(waiting):
        RECIPE_VALUES.check(count, label)
        if isinstance(value, Mapping):
            waiting += [(inner, _holds_numbers(key, is_number)) for key, inner in value.items()]
        elif isinstance(value, list | tuple):
            waiting += [(inner, is_number) for inner in value]
        elif is_number and isinstance(value, str):
            yield value.removeprefix("$")


def _holds_numbers(key: object, is_in_parameters: bool) -> bool:
    return key == "parameters" or (is_in_parameters and key != "filter")


def _fill_documents(
    documents: Sequence[object], blanks: set[str], layers: Mapping[str, Sequence[int]], values: Values
) -> list[object]:
    """Put each value in place of its name. One that is only a parameter's name replaces that parameter everywhere."""
    numbers = {
        name: [value[group] for group in layers[name]] if isinstance(value, Sequence) else value
        for name, value in values.items()
    }
    overrides = {name: number for name, number in numbers.items() if name not in blanks}
    found: set[str] = set()

    def fill(value: Any, is_number: bool) -> Any:
        if isinstance(value, Mapping):
            own = {key: overrides[key] for key in value if is_number and key in overrides}
            found.update(own)
            return {key: fill(inner, _holds_numbers(key, is_number)) for key, inner in value.items()} | own
        if isinstance(value, list | tuple):
            return [fill(inner, is_number) for inner in value]
        return numbers.get(value.removeprefix("$"), value) if is_number and isinstance(value, str) else value

    filled = [fill(document, False) for document in documents]
    if unset := {name: number for name, number in overrides.items() if name not in found}:
        for document in (one for one in filled if isinstance(one, dict)):
            if isinstance(parameters := document.get("parameters") or {}, dict):
                document["parameters"] = parameters | unset
    return filled
