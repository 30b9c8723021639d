"""One document of a recipe, from opened models to a lazy checkpoint."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain

from weightsmith.alignment.line_up import LineUp
from weightsmith.alignment.settings import with_classifier_pad_id
from weightsmith.alignment.side_files import warn_of_other_settings
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.formats.extra_weights import SharedWeights
from weightsmith.naming.experts import split_experts
from weightsmith.naming.layers import TEXT, find_part
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.operations.methods.table import METHODS, Base
from weightsmith.operations.recipes.blending import Blender
from weightsmith.operations.recipes.classifiers import is_classifier, is_in_head
from weightsmith.operations.recipes.embeddings import Embeddings
from weightsmith.operations.recipes.parameters import (
    find_unused_filters,
    find_unused_parameters,
    has_weights_as_gradient,
    list_bounded_values,
)
from weightsmith.operations.recipes.placement import Placement, Placer
from weightsmith.operations.recipes.restacking import update_layer_settings
from weightsmith.operations.recipes.schema import InputModel, ModelReference, OutputSlice, Recipe, TokenSource, find_all
from weightsmith.operations.recipes.templates import with_template
from weightsmith.operations.recipes.tokenizers import build_tokenizer, keep_tokenizer
from weightsmith.operations.slips import warn_of_large_values


def list_models(recipe: Recipe) -> list[ModelReference]:
    """List the models whose weights a document needs, the base first."""
    bases = (piece.base_model for piece in find_all(OutputSlice, recipe))
    sources = (source.model for source in find_all(InputModel, (recipe.modules.get(TEXT), recipe)))
    token_sources = (source.model for source in find_all(TokenSource, recipe))
    return list(dict.fromkeys(filter(None, (recipe.base_model, *sources, *bases, *token_sources))))


def merge_document(
    recipe: Recipe,
    opened: Mapping[ModelReference, Checkpoint],
    tokenizer_source: Checkpoint | None,
    seed: int,
    exclude: Sequence[str],
) -> tuple[Checkpoint, Checkpoint | None]:
    """Merge the models that `list_models` lists. Return the result, and a model that it must not come out equal to."""
    shared = SharedWeights(list(opened.values()))
    unpacked = {model: shared.unpack(model) for model in opened.values()}
    opened = {reference: unpacked[model] for reference, model in opened.items()}
    stored = _choose_primary(recipe, opened, exclude)
    models = list(dict.fromkeys([stored, *(model.expect(Kind.WEIGHTS) for model in opened.values())]))
    line_up = LineUp(models, fuse=True)  # as in mergekit, a layer's statistics span all its experts
    structures = {model: line_up.fill_in(index) for index, model in enumerate(models)}
    by_reference, primary = {reference: structures[model] for reference, model in opened.items()}, structures[stored]
    placer = Placer(recipe, primary, by_reference)
    placements = list(placer.place())
    excluded = line_up.select(exclude, [placement.name for placement in placements])
    inputs = list(dict.fromkeys([primary, *(model for placement in placements for model in placement.group.models)]))

    with_rows = (placement.group.models for placement in placements if line_up.token_axes.keys() & placement.names)
    embedded = list(dict.fromkeys([primary, *chain.from_iterable(with_rows)]))
    if recipe.tokenizer:
        result, maps = build_tokenizer(embedded, recipe.tokenizer, tokenizer_source or primary.checkpoint)
    else:
        result, maps = keep_tokenizer(embedded, recipe.chat_template, bool(line_up.token_axes.keys() - excluded))
    tensors = {model: dict(model.tensors) for model in inputs}
    if maps:
        embeddings = Embeddings(result, dict(zip(embedded, maps, strict=True)), recipe, by_reference)
        for name, axis in line_up.token_axes.items():
            for model, tensor in embeddings.align(name, axis).items():
                tensors[model][name] = tensor
        result = embeddings.describe(result)

    result = with_template(result, recipe.chat_template, [model.checkpoint for model in inputs])
    result = Blender(recipe, tensors, seed).blend(result, placements, excluded)
    for part, sources in placer.stacks.items():
        result = update_layer_settings(result, primary, part, sources)
    result = replace(result, tensors=split_experts(result.tensors, stored.tensors), delta=None, pipeline=None)
    for other in inputs[1:]:
        result = warn_of_other_settings(result, stored, other.checkpoint)
    result = warn_of_large_values(_warn_of_unused(result, recipe, placements), list_bounded_values(recipe))
    result = with_classifier_pad_id(resolve_weight_tying(shared.pack(result)))
    # Copying is the purpose of some recipes, but not of one that merges models in place.
    is_merge = any(len(placement.group.inputs) > 1 for placement in placements)
    return result, stored if is_merge and result.tensors.keys() == stored.tensors.keys() else None


def _choose_primary(recipe: Recipe, opened: Mapping[ModelReference, Checkpoint], exclude: Sequence[str]) -> Checkpoint:
    """Choose the model that gives the config: the first, unless another has a part or a classifier that it lacks."""

    def is_kept(name: str) -> bool:
        return not any(fnmatchcase(name, glob) for glob in exclude)

    first = next(iter(opened.values()))
    structure = Structure(first)
    for model in (opened[source.model] for source in recipe.models):
        if any(is_kept(name) for name in model.tensors if find_part(name) not in structure.parts):
            return model
    for other in (Structure(opened[source.model]) for source in find_all(InputModel, recipe)):
        is_new_class = is_classifier(other) and not is_classifier(structure)
        if is_new_class and any(is_kept(name) for name in other.tensors if is_in_head(name, other)):
            return other.checkpoint
    return first


def _warn_of_unused(result: Checkpoint, recipe: Recipe, placements: Sequence[Placement]) -> Checkpoint:
    method, unused = METHODS[recipe.merge_method], list(find_unused_parameters(recipe))
    if method.base is not Base.ORDINARY:
        on_base = (given.parameters for p in placements for given in p.group.inputs if given.model is p.group.base)
        unused += [f"{name} on the base_model" for names in on_base for name in names if name in method.per_model]
    names = {name for placement in placements for name in (placement.name, *placement.names)}
    result = result.with_warning(f"parameters with no effect on {recipe.merge_method}", dict.fromkeys(unused))
    if "weight" in method.per_model and has_weights_as_gradient(recipe):
        result = result.with_warning(
            "a list for weight is a gradient over the layers, which all models share; to weigh the models against "
            "each other, give each its own weight, as in --weight 0.9 --weight 0.1"
        )
    return result.with_warning("filters that match no tensor", dict.fromkeys(find_unused_filters(recipe, names)))
