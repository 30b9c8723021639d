"""Which tensors of which models make each tensor of the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightsmith.errors import WeightsmithError, pluralise, refuse
from weightsmith.operations.recipes.anatomy import TEXT, Anatomy, Layer, layer_of, module_of
from weightsmith.operations.recipes.reading import describe_unknown
from weightsmith.operations.recipes.schema import InputModel, ModelReference, Module, OutputSlice, Parameters, Recipe

_OTHER_NAMES = {"default": TEXT, "language_model": TEXT}


class SliceInput(NamedTuple):
    model: Anatomy
    first_layer: int
    parameters: Parameters


@dataclass(frozen=True)
class SliceInputs:
    """The models of a slice, or of a module that is not sliced."""

    inputs: tuple[SliceInput, ...]
    base: Anatomy | None
    levels: tuple[Parameters, ...]  # from the slice's outwards
    length: int | None  # in layers, for a slice

    @property
    def keeper(self) -> int:
        """The input whose tensor is taken where nothing is merged."""
        return next((i for i, own in enumerate(self.inputs) if own.model is self.base), 0)


class Placement(NamedTuple):
    name: str
    group: SliceInputs
    names: tuple[str, ...]  # in each of the group's inputs
    depth: float = 0.0  # where gradients are read
    is_restacked: bool = False


class Placer:
    """After `placements`, `stacks` tells for each sliced module which model's layer each new layer is like."""

    def __init__(self, recipe: Recipe, lead: Anatomy, model: Callable[[ModelReference], Anatomy]) -> None:
        self.recipe, self.lead, self.model = recipe, lead, model
        self.stacks: dict[str, list[tuple[Anatomy, int]]] = {}

    def placements(self) -> Iterator[Placement]:
        if not self.recipe.modules:
            yield from self._module(None, Module(self.recipe.models, self.recipe.slices, {}))
        for name, module in self._named_modules().items():
            yield from self._module(name, module)

    def _named_modules(self) -> Mapping[str, Module]:
        given = {_OTHER_NAMES.get(name, name): module for name, module in self.recipe.modules.items()}
        present, label = dict.fromkeys(map(module_of, self.lead.checkpoint.tensors)), self.lead.checkpoint.label
        if len(given) < len(self.recipe.modules):
            raise WeightsmithError(f"The recipe's modules name the {TEXT} twice.")
        refuse(f"{label} has an {describe_unknown(name, 'module', present)}" for name in given if name not in present)
        refuse(
            f"The recipe's modules leave out the {name} of {label}." for name in present if given and name not in given
        )
        return given

    def _module(self, name: str | None, module: Module) -> Iterator[Placement]:
        """A name of None is the whole model, of which slices restack the language model."""
        levels = module.parameters, self.recipe.parameters
        groups = [self._group(piece, levels) for piece in module.slices or [self._as_slice(module.models)]]
        models = dict.fromkeys([self.lead, *(own.model for group in groups for own in group.inputs)])
        names = dict.fromkeys(n for m in models for n in m.checkpoint.tensors if name in (None, module_of(n)))
        # mergekit saves a module that has no layers, such as a projector, as one empty slice.
        is_whole = [group.length for group in groups] == [0] and not self.lead.main_stack(name or TEXT)
        if module.slices and not is_whole:
            return self._sliced(name or TEXT, groups, list(names))
        self._check_equal_depth(groups[0], name)
        return (self._in_place(tensor, groups[0]) for tensor in names)

    def _as_slice(self, models: tuple[InputModel, ...]) -> OutputSlice:
        base = self.recipe.base_model
        is_listed = not base or any(self.model(source.model) is self.model(base) for source in models)
        return OutputSlice(models if is_listed or not base else (*models, InputModel(base)))

    def _group(self, piece: OutputSlice, levels: tuple[Parameters, ...]) -> SliceInputs:
        inputs: dict[Anatomy, SliceInput] = {}
        for source in piece.sources:
            if (model := self.model(source.model)) in inputs:
                raise WeightsmithError(f"{model.checkpoint.label} is listed twice among the models of one merge.")
            inputs[model] = SliceInput(model, source.layer_range[0] if source.layer_range else 0, source.parameters)
        base, layers = piece.base_model or self.recipe.base_model, piece.sources[0].layer_range
        length = layers[1] - layers[0] if layers else None
        return SliceInputs(
            tuple(inputs.values()), self.model(base) if base else None, (piece.parameters, *levels), length
        )

    def _check_equal_depth(self, group: SliceInputs, module: str | None) -> None:
        if stack := self.lead.main_stack(module or TEXT):
            own, label = self.lead.counts[stack], self.lead.checkpoint.label
            refuse(
                f"{model.checkpoint.label} has {pluralise(count, 'layer')} and {label} has {own}. Use slices to merge "
                "models of different depths."
                for model, _, _ in group.inputs
                if (count := model.counts.get(stack, own)) != own
            )

    def _in_place(self, name: str, group: SliceInputs) -> Placement:
        layer = layer_of(name)
        count = self.lead.counts.get(layer.stack, 0) if layer else 0
        depth = _depth(layer.number, count) if layer and layer.number < count else 0.0
        return Placement(name, group, (name,) * len(group.inputs), depth)

    def _sliced(self, module: str, groups: Sequence[SliceInputs], names: Sequence[str]) -> Iterator[Placement]:
        if not (stack := self.lead.main_stack(module)):
            raise WeightsmithError(f"{self.lead.checkpoint.label} has no numbered layers to slice in its {module}.")
        if not any(group.length for group in groups):
            raise WeightsmithError(f"The slices of the {module} hold no layer; the end of a layer_range is left out.")
        refuse(
            f"layer_range [{first}, {first + length}] runs past the end of {model.checkpoint.label}, which has "
            f"{pluralise(count, 'layer')} in {stack}."
            for group in groups
            for model, first, _ in group.inputs
            if max(1, first + (length := group.length or 0)) > (count := model.counts.get(stack, 0))
        )
        likes = self.stacks[module] = []
        for group in groups:
            for offset in range(length := group.length or 0):
                numbers = [first + offset for _, first, _ in group.inputs]
                yield from _layer(stack, len(likes), group, numbers, _depth(offset, length))
                likes.append((group.inputs[group.keeper].model, numbers[group.keeper]))
        last = groups[-1]
        for extra in range(max(self.lead.layers[stack]) + 1 - self.lead.counts[stack]):
            numbers = [model.counts[stack] + extra for model, _, _ in last.inputs]
            yield from _layer(stack, len(likes) + extra, last, numbers, 0.0)
        for name in names:
            if not (layer := layer_of(name)) or layer.stack != stack:
                is_first = module_of(name) != module or self.lead.comes_first(name)
                yield self._in_place(name, groups[0] if is_first else last)


def _layer(stack: str, number: int, group: SliceInputs, numbers: Sequence[int], depth: float) -> Iterator[Placement]:
    held = (own.model.layers[stack].get(n, ()) for own, n in zip(group.inputs, numbers, strict=True))
    for rest in dict.fromkeys(rest for rests in held for rest in rests):
        names = tuple(str(Layer(stack, n, rest)) for n in numbers)
        yield Placement(str(Layer(stack, number, rest)), group, names, depth, is_restacked=True)


def _depth(number: int, count: int) -> float:
    return number / (count - 1) if count > 1 else 1.0
