"""Merging each tensor of a recipe by its method, with the parameters that apply to it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import Column
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, pluralise, refuse
from weightsmith.kernels.dtypes import FLOAT32, DType
from weightsmith.naming.loading import KEPT_IN_FLOAT32, find_kept_in_float32
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import may_tie
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.table import METHODS, Base
from weightsmith.operations.recipes.classifiers import is_of_one_class
from weightsmith.operations.recipes.parameters import resolve_parameters
from weightsmith.operations.recipes.placement import Placement, SliceInputs
from weightsmith.operations.recipes.schema import Recipe
from weightsmith.tensors.sums import sum_weighted, to_fraction
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, reshape

_ADVICE = "Do the models descend from one base? To leave a tensor unmerged, give `exclude` with its name or a glob."


class Blender:
    """`tensors` has each model's tensors with their rows aligned. The first model gives the config."""

    def __init__(self, recipe: Recipe, tensors: Mapping[Structure, Mapping[str, Tensor]], seed: int) -> None:
        self.recipe, self.method, self.tensors = recipe, METHODS[recipe.merge_method], tensors
        self.seed, self.dtype = seed, np.dtype(name) if (name := recipe.out_dtype or recipe.dtype) else None
        self.primary, self.fates = next(iter(tensors)), Fates()
        self.kept_in_float32: set[str] = set()

    def blend(self, result: Checkpoint, placements: Sequence[Placement], excluded: Collection[str]) -> Checkpoint:
        refuse(dict.fromkeys(problem for placement in placements for problem in self._check_roles(placement.group)))
        self._keep_in_float32(placements)
        built = {placement.name: self._build_tensor(placement, placement.name in excluded) for placement in placements}
        is_in_recipe = all(problem.startswith(f"{self.recipe.merge_method}:") for problem in self.fates.problems)
        result = self.fates.close(result, "" if is_in_recipe else _ADVICE)
        return replace(result, tensors={name: tensor for name, tensor in built.items() if tensor})

    def _keep_in_float32(self, placements: Sequence[Placement]) -> None:
        if self.dtype is None:
            return
        changed = [
            placement.name
            for placement in placements
            for model, name in zip(placement.group.models, placement.names, strict=True)
            if (tensor := self.tensors[model].get(name)) and tensor.is_float and tensor.dtype != self.dtype
        ]
        for name in find_kept_in_float32(dict.fromkeys(changed), self.primary.files.config, self.dtype):
            self.kept_in_float32.add(name)
            self.fates.record(KEPT_IN_FLOAT32, name)

    def _choose_dtype(self, name: str, tensor: Tensor) -> DType:
        if self.dtype is None or not tensor.is_float:
            return tensor.dtype
        return FLOAT32 if name in self.kept_in_float32 else self.dtype

    def _is_set_apart(self, model: Structure, group: SliceInputs) -> bool:
        return model is group.base and self.method.base is not Base.ORDINARY

    def _is_alone(self, group: SliceInputs) -> bool:
        """Tell whether a lone model is only carried through: as a slice of one source, or as `base+adapter`."""
        has_purpose = group.length is not None or (self.recipe.base_model and self.recipe.base_model.adapter)
        if len(group.inputs) > 1 or not has_purpose or self.method is METHODS["passthrough"]:
            return False
        return self._is_set_apart(group.models[0], group) or self.method.fewest > 1 or self.method.most == 1

    def _check_roles(self, group: SliceInputs) -> Iterable[str]:
        method, name = self.method, self.recipe.merge_method
        count = sum(not self._is_set_apart(model, group) for model in group.models)
        has_base = count < len(group.inputs)
        if self._is_alone(group):
            return
        if method.base is Base.REQUIRED and not group.base:
            yield f"{name} needs a base_model."
        elif method.base is not Base.ORDINARY and group.base and not has_base:
            yield f"{name} needs the base_model {group.base.checkpoint.label} among the sources of each slice."
        elif not method.fewest <= count <= method.most:
            wanted = f"{'exactly' if method.fewest == method.most else 'at least'} {pluralise(method.fewest, 'model')}"
            counting = " besides the base_model" if has_base else ", counting the base_model" if group.base else ""
            yield f"{name} takes {wanted}{counting}, but is given {count}."

    def _build_tensor(self, placement: Placement, excluded: bool) -> Tensor | None:
        name, group = placement.name, placement.group
        held = {model: self.tensors[model].get(n) for model, n in zip(group.models, placement.names, strict=True)}
        fallback = group.models[group.fallback]
        kept, described = held[fallback], self.tensors[self.primary].get(name)
        # Restacked layers are checked against the config later, as wholes. Any other tensor must be as it describes.
        if not placement.is_restacked and not (kept and described and kept.shape == described.shape):
            held, fallback = held | {self.primary: described}, self.primary
        holders = [model for model, tensor in held.items() if tensor]
        is_head = not excluded and is_of_one_class(name, self.primary, held.keys() | {self.primary}, holders)
        if is_head and not described:
            self.fates.record("left out, since the classifier's head replaces them", name)
            return None
        if is_head and len(holders) > 1:
            held = {model: held[model] for model in holders}
        held = {fallback: held[fallback]} | held
        column, models = Column(name, list(held.values())), [model.checkpoint for model in held]
        if not column.present:
            self.fates.record("outside the layers of a model that gives only layers, so left out", name)
            return None

        def copy(tensor: Tensor) -> Tensor:
            return cast(tensor, self._choose_dtype(name, tensor))

        def compute() -> Tensor | None:
            if is_head:
                return (mean := self._average_heads(placement, held)) and copy(mean)
            if not self._is_alone(group):
                return self._merge(placement, [tensor for model in group.models if (tensor := held[model])])
            self.fates.record(f"alone in its slice, so as in {fallback.checkpoint.name}", name)
            return copy(column.present[0])

        return self.fates.decide(column, models, compute, copy, excluded=excluded)

    def _average_heads(self, placement: Placement, held: Mapping[Structure, Tensor | None]) -> Tensor | None:
        """Average a head by the models' weights. With no base value, there is no task vector to prune."""
        name, group, defaults = placement.name, placement.group, {"weight": 1.0}
        terms = []
        for model, _, parameters in group.inputs:
            if tensor := held.get(model):
                levels = (parameters, *group.levels) if "weight" in self.method.per_model else ()
                weight = resolve_parameters(defaults, levels, name, placement.depth)["weight"]
                terms.append((to_fraction(weight), tensor))
        if not (total := sum(weight for weight, _ in terms)):
            self.fates.reject(f"{self.recipe.merge_method}: the weights of the classifiers' heads sum to 0", name)
            return None
        self.fates.record("only in the classifiers, so their weighted mean", name)
        return sum_weighted([(weight / total, tensor) for weight, tensor in terms], terms[0][1].dtype)

    def _merge(self, placement: Placement, column: Sequence[Tensor]) -> Tensor | None:
        name, group, names, depth, _ = placement
        like, method, roles = column[group.fallback], self.method, self.primary.roles
        dtype = self._choose_dtype(name, like)
        base, models, values = None, [], []
        for (model, _, parameters), source_name, tensor in zip(group.inputs, names, column, strict=True):
            tensor = cast(reshape(tensor, like.shape or (1,)), dtype)
            if self._is_set_apart(model, group):
                base = tensor
                continue
            models.append(tensor)
            try:
                values.append(resolve_parameters(method.per_model, (parameters, *group.levels), source_name, depth))
            except WeightsmithError as error:
                self.fates.reject(f"{self.recipe.merge_method}: {error} for {model.checkpoint.label}", name)
        if len(values) < len(models):
            return None
        # A tied head draws what its embedding draws, so that the two stay equal.
        drawn_as = roles.embedding if name == roles.head and may_tie(self.primary.checkpoint) else name
        try:
            shared = resolve_parameters(method.shared, group.levels, name, depth)
            per_model = {key: [value[key] for value in values] for key in method.per_model}
            blend = Blend(name, base, models, per_model, shared, ascii((self.seed, self.recipe.name, drawn_as)))
            return reshape(cast(method.function(blend), dtype), like.shape)
        except WeightsmithError as error:
            self.fates.reject(f"{self.recipe.merge_method}: {error}", name)
            return None
