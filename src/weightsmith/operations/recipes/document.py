"""One document of a recipe, from opened models to a lazy checkpoint."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties, resolve_weight_tying
from weightsmith.operations.arithmetic.columns import columns_of, matching
from weightsmith.operations.arithmetic.settings import warn_of_other_settings
from weightsmith.operations.methods.table import METHODS, Base
from weightsmith.operations.recipes.anatomy import TEXT, Anatomy
from weightsmith.operations.recipes.blending import Blender
from weightsmith.operations.recipes.embeddings import Embeddings
from weightsmith.operations.recipes.experts import apart, fused
from weightsmith.operations.recipes.parameters import find_unused_filters, find_unused_parameters
from weightsmith.operations.recipes.placement import Placement, Placer
from weightsmith.operations.recipes.restacking import update_layer_settings
from weightsmith.operations.recipes.schema import InputModel, ModelReference, OutputSlice, Recipe, TokenSource, find_all
from weightsmith.operations.recipes.templates import with_template
from weightsmith.operations.recipes.tokenizers import chosen_tokenizer, own_tokenizer
from weightsmith.tensors.tensor import Tensor


def list_models(recipe: Recipe) -> list[ModelReference]:
    """The models whose weights a document needs. The first gives the config."""
    bases = (piece.base_model for piece in find_all(OutputSlice, recipe))
    sources = (source.model for source in find_all(InputModel, (recipe.modules.get(TEXT), recipe)))
    lenders = (source.model for source in find_all(TokenSource, recipe))
    return list(dict.fromkeys(filter(None, (recipe.base_model, *sources, *bases, *lenders))))


def merge_document(
    recipe: Recipe,
    opened: Mapping[ModelReference, Checkpoint],
    donor: Checkpoint | None,
    seed: int,
    exclude: Sequence[str],
) -> Checkpoint:
    """`opened` has the models that `list_models` lists, and `donor` the tokenizer that the recipe names, if it does."""
    stored = next(iter(opened.values()))
    anatomies = _lined_up(list(dict.fromkeys(opened.values())))
    lead = anatomies[stored]

    def model(reference: ModelReference) -> Anatomy:
        return anatomies[opened[reference]]

    placer = Placer(recipe, lead, model)
    placements = list(placer.placements())
    excluded = matching([placement.name for placement in placements], exclude)
    inputs = list(dict.fromkeys([lead, *(own.model for placement in placements for own in placement.group.inputs)]))
    tensors = {anatomy: dict(anatomy.checkpoint.tensors) for anatomy in inputs}
    result = _with_one_vocabulary(recipe, tensors, placements, excluded, donor, model)
    result = with_template(result, recipe.chat_template, [anatomy.checkpoint for anatomy in inputs])
    result = Blender(recipe, lead, tensors, seed).blended(result, placements, excluded)
    for module, likes in placer.stacks.items():
        result = update_layer_settings(result, lead, module, likes)
    result = replace(result, tensors=apart(result.tensors, stored.tensors), metadata={}, baseline=None)
    result = resolve_weight_tying(_with_warnings(result, recipe, placements, inputs))
    # Copying is the purpose of some recipes, but not of one that merges models in place.
    is_merge = any(len(placement.group.inputs) > 1 for placement in placements)
    return replace(result, baseline=stored) if is_merge and result.tensors.keys() == stored.tensors.keys() else result


def _lined_up(models: Sequence[Checkpoint]) -> dict[Checkpoint, Anatomy]:
    """All in the first one's spelling, with experts fused, and with a tied tensor wherever another model stores one."""
    renamed = [match_names(model.expect(Kind.WEIGHTS), models[0]) for model in models]
    renamed = [replace(model, tensors=fused(model.tensors)) for model in renamed]
    columns = columns_of([Ties(model) for model in renamed])
    held = ({n: t for n, column in columns.items() if (t := column[index])} for index in range(len(models)))
    return {model: Anatomy(replace(new, tensors=own)) for model, new, own in zip(models, renamed, held, strict=True)}


def _with_one_vocabulary(
    recipe: Recipe,
    tensors: Mapping[Anatomy, dict[str, Tensor]],
    placements: Sequence[Placement],
    excluded: set[str],
    donor: Checkpoint | None,
    model: Callable[[ModelReference], Anatomy],
) -> Checkpoint:
    """The first model with the result's tokenizer. The embeddings among `tensors` are aligned to it in place."""
    lead = next(iter(tensors))
    axes = {name: axis for anatomy in reversed(list(tensors)) for name, axis in anatomy.roles.token_axes.items()}
    rowed = [placement for placement in placements if axes.keys() & placement.names]
    models = list(dict.fromkeys([lead, *(own.model for placement in rowed for own in placement.group.inputs)]))
    result = (
        lead.checkpoint.with_note(f"config from {lead.checkpoint.name}") if lead.checkpoint.files else lead.checkpoint
    )
    chosen, rows = (
        chosen_tokenizer(models, recipe.tokenizer, donor or lead.checkpoint)
        if recipe.tokenizer
        else own_tokenizer(models, recipe.chat_template, combined=bool(axes.keys() - excluded))
    )
    result = replace(chosen, notes=(*result.notes, *chosen.notes))
    if rows is None:
        return result
    embeddings = Embeddings(result, models, rows, recipe.tokenizer, lead if recipe.base_model else None, model)
    for name, axis in axes.items():
        for anatomy, tensor in embeddings.aligned(name, axis).items():
            tensors[anatomy][name] = tensor
    return embeddings.described(result)


def _with_warnings(
    result: Checkpoint, recipe: Recipe, placements: Sequence[Placement], inputs: Sequence[Anatomy]
) -> Checkpoint:
    method, idle = METHODS[recipe.merge_method], list(find_unused_parameters(recipe))
    if method.base is not Base.ORDINARY:
        on_base = (own.parameters for p in placements for own in p.group.inputs if own.model is p.group.base)
        idle += [
            f"{name} on the base_model" for parameters in on_base for name in parameters if name in method.per_model
        ]
    names = {name for placement in placements for name in (placement.name, *placement.names)}
    lead = inputs[0].checkpoint
    for other in (anatomy.checkpoint for anatomy in inputs[1:]):
        result = warn_of_other_settings(replace(result, notes=(*result.notes, *other.notes)), lead, other)
    result = result.with_note(f"parameters with no effect on {recipe.merge_method}", dict.fromkeys(idle), warning=True)
    return result.with_note(
        "filters that match no tensor", dict.fromkeys(find_unused_filters(recipe, names)), warning=True
    )
