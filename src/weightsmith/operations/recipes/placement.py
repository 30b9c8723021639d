"""Which tensors of which models make each tensor of the result."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightsmith.errors import WeightsmithError, pluralise, refuse
from weightsmith.naming.layers import TEXT, Position, find_part, find_position
from weightsmith.naming.structure import Structure
from weightsmith.operations.recipes.reading import describe_unknown
from weightsmith.operations.recipes.schema import InputModel, ModelReference, Module, OutputSlice, Parameters, Recipe

_OTHER_NAMES = {"default": TEXT, "language_model": TEXT}


class SliceInput(NamedTuple):
    model: Structure
    first_layer: int
    parameters: Parameters


@dataclass(frozen=True)
class SliceInputs:
    """The models of a slice, or of a module that is not sliced."""

    inputs: tuple[SliceInput, ...]
    base: Structure | None
    levels: tuple[Parameters, ...]  # from the slice's outwards
    length: int | None  # in layers, for a slice

    @property
    def models(self) -> list[Structure]:
        return [given.model for given in self.inputs]

    @property
    def fallback(self) -> int:
        """The number of the input whose tensor is taken where nothing is merged."""
        return self.models.index(self.base) if self.base in self.models else 0


class Placement(NamedTuple):
    name: str
    group: SliceInputs
    names: tuple[str, ...]  # in each of the group's inputs
    depth: float = 0.0  # where gradients are read
    is_restacked: bool = False


class Placer:
    """After `place`, `stacks` gives the model and the layer that each new layer of a sliced module is like."""

    def __init__(self, recipe: Recipe, primary: Structure, models: Mapping[ModelReference, Structure]) -> None:
        self.recipe, self.primary, self.models = recipe, primary, models
        self.stacks: dict[str, list[tuple[Structure, int]]] = {}

    def place(self) -> Iterator[Placement]:
        if not self.recipe.modules:
            yield from self._place_module(None, Module(self.recipe.models, self.recipe.slices, {}))
        for name, module in self._check_modules().items():
            yield from self._place_module(name, module)

    def _check_modules(self) -> Mapping[str, Module]:
        given = {_OTHER_NAMES.get(name, name): module for name, module in self.recipe.modules.items()}
        present, label = self.primary.parts, self.primary.checkpoint.label
        if len(given) < len(self.recipe.modules):
            raise WeightsmithError(f"The recipe's modules name the {TEXT} twice.")
        refuse(f"{label} has an {describe_unknown(name, 'module', present)}" for name in given if name not in present)
        refuse(f"The recipe's modules leave out the {n} of {label}." for n in present if given and n not in given)
        return given

    def _place_module(self, name: str | None, module: Module) -> Iterator[Placement]:
        """Place one module, or with a name of None the whole model, of which slices restack the language model."""
        levels = module.parameters, self.recipe.parameters
        groups = [self._collect_inputs(piece, levels) for piece in module.slices or [self._as_slice(module.models)]]
        models = dict.fromkeys([self.primary, *(model for group in groups for model in group.models)])
        names = dict.fromkeys(n for m in models for n in m.tensors if name in (None, find_part(n)))
        # mergekit saves a module that has no layers, such as a projector, as one empty slice.
        is_whole = [group.length for group in groups] == [0] and not self.primary.find_main_stack(name or TEXT)
        if module.slices and not is_whole:
            return self._place_slices(name or TEXT, groups, list(names))
        self._check_equal_depth(groups[0], name)
        return (self._keep_in_place(tensor, groups[0]) for tensor in names)

    def _as_slice(self, models: tuple[InputModel, ...]) -> OutputSlice:
        base = self.recipe.base_model
        is_listed = not base or any(self.models[source.model] is self.models[base] for source in models)
        return OutputSlice(models if is_listed or not base else (*models, InputModel(base)))

    def _collect_inputs(self, piece: OutputSlice, levels: tuple[Parameters, ...]) -> SliceInputs:
        inputs: dict[Structure, SliceInput] = {}
        for source in piece.sources:
            if (model := self.models[source.model]) in inputs:
                raise WeightsmithError(f"{model.checkpoint.label} is listed twice among the models of one merge.")
            inputs[model] = SliceInput(model, source.layer_range[0] if source.layer_range else 0, source.parameters)
        base, layers = piece.base_model or self.recipe.base_model, piece.sources[0].layer_range
        length = layers[1] - layers[0] if layers else None
        return SliceInputs(
            tuple(inputs.values()), self.models[base] if base else None, (piece.parameters, *levels), length
        )

    def _check_equal_depth(self, group: SliceInputs, module: str | None) -> None:
        if stack := self.primary.find_main_stack(module or TEXT):
            depth, label = self.primary.depths[stack], self.primary.checkpoint.label
            refuse(
                f"{model.checkpoint.label} has {pluralise(count, 'layer')} and {label} has {depth}. Use slices to "
                "merge models of different depths."
                for model, _, _ in group.inputs
                if (count := model.depths.get(stack, depth)) != depth
            )

    def _keep_in_place(self, name: str, group: SliceInputs) -> Placement:
        position = find_position(name)
        count = self.primary.depths.get(position.stack, 0) if position else 0
        depth = _compute_depth(position.layer, count) if position and position.layer < count else 0.0
        return Placement(name, group, (name,) * len(group.inputs), depth)

    def _place_slices(self, module: str, groups: Sequence[SliceInputs], names: Sequence[str]) -> Iterator[Placement]:
        if not (stack := self.primary.find_main_stack(module)):
            raise WeightsmithError(f"{self.primary.checkpoint.label} has no layers to slice in its {module}.")
        if not any(group.length for group in groups):
            raise WeightsmithError(f"The slices of the {module} hold no layer; the end of a layer_range is left out.")
        refuse(
            f"layer_range [{first}, {first + length}] runs past the end of {model.checkpoint.label}, which has "
            f"{pluralise(count, 'layer')} in {stack}."
            for group in groups
            for model, first, _ in group.inputs
            if max(1, first + (length := group.length or 0)) > (count := model.depths.get(stack, 0))
        )
        sources = self.stacks[module] = []
        for group in groups:
            for offset in range(length := group.length or 0):
                numbers = [first + offset for _, first, _ in group.inputs]
                yield from _place_layer(stack, len(sources), group, numbers, _compute_depth(offset, length))
                sources.append((group.models[group.fallback], numbers[group.fallback]))
        last = groups[-1]
        for extra in range(max(self.primary.stacks[stack]) + 1 - self.primary.depths[stack]):
            numbers = [model.depths[stack] + extra for model, _, _ in last.inputs]
            yield from _place_layer(stack, len(sources) + extra, last, numbers, 0.0)
        for name in names:
            if not (position := find_position(name)) or position.stack != stack:
                is_first = find_part(name) != module or self.primary.runs_before_layers(name)
                yield self._keep_in_place(name, groups[0] if is_first else last)


def _place_layer(
    stack: str, number: int, group: SliceInputs, numbers: Sequence[int], depth: float
) -> Iterator[Placement]:
    held = (given.model.stacks[stack].get(n, ()) for given, n in zip(group.inputs, numbers, strict=True))
    for rest in dict.fromkeys(rest for rests in held for rest in rests):
        names = tuple(str(Position(stack, n, rest)) for n in numbers)
        yield Placement(str(Position(stack, number, rest)), group, names, depth, is_restacked=True)


def _compute_depth(number: int, count: int) -> float:
    return number / (count - 1) if count > 1 else 1.0
