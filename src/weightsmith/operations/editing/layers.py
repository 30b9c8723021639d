"""Keeping, reordering and repeating layers, as the slices of a recipe do."""

import re
from collections.abc import Sequence
from dataclasses import replace
from operator import index

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, pluralise
from weightsmith.naming.expected import MOST_LAYERS
from weightsmith.naming.layers import TEXT
from weightsmith.naming.structure import Structure
from weightsmith.operations.recipes.placement import Placer
from weightsmith.operations.recipes.restacking import update_layer_settings
from weightsmith.operations.recipes.schema import InputModel, ModelReference, OutputSlice, Recipe

_RANGE = re.compile(r"\s*(?P<first>\d{1,9})\s*(?P<dash>-\s*(?P<last>\d{1,9})?)?\s*", re.ASCII)


def restack(model: Checkpoint, layers: str | Sequence[int]) -> Checkpoint:
    structure = Structure(model)
    if not (stack := structure.find_main_stack()):
        raise WeightsmithError(f"{model.label} has no numbered layers that weightsmith knows. Use `drop` and `rename`.")
    depth = structure.depths[stack]
    ranges = _parse(layers, depth) if isinstance(layers, str) else [(index(n), index(n)) for n in layers]
    if outside := [
        number for pair in ranges for number in pair if number not in structure.stacks[stack] or number >= depth
    ]:
        raise WeightsmithError(
            f"{model.label} has no layer {outside[0]}. It has {pluralise(depth, 'layer')} in {stack}, 0-{depth - 1}."
        )
    if not 1 <= sum(last + 1 - first for first, last in ranges) <= MOST_LAYERS:
        raise WeightsmithError(f"`layers` must name from 1 to {MOST_LAYERS:,} layers.")
    reference = ModelReference(model.label)
    slices = tuple(OutputSlice((InputModel(reference, (first, last + 1)),)) for first, last in ranges)
    recipe = Recipe(None, "passthrough", None, (), slices, {}, {}, None, None, None, None)
    placer = Placer(recipe, structure, {reference: structure})
    tensors = {placement.name: model.tensors[placement.names[0]] for placement in placer.place()}
    return update_layer_settings(replace(model, tensors=tensors), structure, TEXT, placer.stacks[TEXT])


def _parse(text: str, depth: int) -> list[tuple[int, int]]:
    """Read the first and last layer of each range in a text such as 0,2-3,20-."""
    ranges = []
    for piece in filter(str.strip, text.split(",")):
        if not (match := _RANGE.fullmatch(piece)):
            raise WeightsmithError(
                f"Cannot read {piece[:40]!r} in `layers`. Give numbers from 0 and ranges with both ends included, "
                "such as 0,2-3, or 20- for the rest."
            )
        first = int(match["first"])
        last = int(match["last"]) if match["last"] else max(first, depth - 1) if match["dash"] else first
        if last < first:
            raise WeightsmithError(
                f"The range {piece.strip()} in `layers` runs backwards. List such layers one by one."
            )
        ranges.append((first, last))
    return ranges
