"""The fate of each tensor: merged by the method, copied by a named rule, or a reason to refuse."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise, refuse
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.tying import may_tie
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.table import METHODS, Base
from weightsmith.operations.recipes.anatomy import Anatomy
from weightsmith.operations.recipes.parameters import resolve_parameters
from weightsmith.operations.recipes.placement import Placement, SliceInputs
from weightsmith.operations.recipes.schema import Recipe
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, reshape

_ADVICE = "Do the models descend from one base? To leave a tensor unmerged, give `exclude` with its name or a glob."


class Blender:
    """Collects every problem before it refuses."""

    def __init__(
        self, recipe: Recipe, lead: Anatomy, tensors: Mapping[Anatomy, Mapping[str, Tensor]], seed: int
    ) -> None:
        self.recipe, self.method, self.lead, self.tensors = recipe, METHODS[recipe.merge_method], lead, tensors
        self.seed, self.dtype = seed, np.dtype(name) if (name := recipe.out_dtype or recipe.dtype) else None
        self.rules: dict[str, list[str]] = defaultdict(list)
        self.mismatches: dict[str, list[str]] = defaultdict(list)
        self.mistakes: dict[str, list[str]] = defaultdict(list)

    def blended(self, result: Checkpoint, placements: Sequence[Placement], excluded: Collection[str]) -> Checkpoint:
        refuse(dict.fromkeys(problem for placement in placements for problem in self._miscast(placement.group)))
        built = ((placement.name, self._tensor(placement, placement.name in excluded)) for placement in placements)
        result = replace(result, tensors={name: tensor for name, tensor in built if tensor})
        problems = (self.mistakes | self.mismatches).items()
        lines = [f"{what} ({pluralise(len(names), 'tensor')}):\n  {abridge(names)}" for what, names in problems]
        refuse([*lines, _ADVICE] if self.mismatches else lines)
        for rule, names in self.rules.items():
            result = result.with_note(rule, names)
        return result

    def _is_set_apart(self, model: Anatomy, group: SliceInputs) -> bool:
        return model is group.base and self.method.base is not Base.ORDINARY

    def _is_alone(self, group: SliceInputs) -> bool:
        """Recipes carry layers through a merge with a slice of one source, and apply an adapter as `base+adapter`."""
        has_purpose = group.length is not None or (self.recipe.base_model and self.recipe.base_model.adapter)
        if len(group.inputs) > 1 or not has_purpose or self.method is METHODS["passthrough"]:
            return False
        return self._is_set_apart(group.inputs[0].model, group) or self.method.fewest > 1 or self.method.most == 1

    def _miscast(self, group: SliceInputs) -> Iterable[str]:
        method, name = self.method, self.recipe.merge_method
        count = sum(not self._is_set_apart(own.model, group) for own in group.inputs)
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

    def _tensor(self, placement: Placement, is_excluded: bool) -> Tensor | None:
        name, group, lead = placement.name, placement.group, self.lead.checkpoint
        column = [self.tensors[own.model].get(n) for own, n in zip(group.inputs, placement.names, strict=True)]
        present, kept = [tensor for tensor in column if tensor], column[group.keeper]
        # What the config describes. Restacked layers are checked against it later, as wholes.
        described = kept if placement.is_restacked else self.tensors[self.lead].get(name)
        if not present:
            return described and self._copied(f"only in {lead.name}, so copied", name, described)
        if is_stale_buffer(name, present[0]):
            self.rules[f"{STALE_BUFFERS}, {'copied' if kept else 'left out'}"].append(name)
            return kept
        if is_excluded and not (kept and described):
            return self._copied("excluded, so left out", name, None)
        if not kept or not described or (not is_excluded and 1 < len(present) < len(column)):
            labels = [own.model.checkpoint.label for own in group.inputs]
            lacking = [label for label, tensor in zip(labels, column, strict=True) if not tensor] or [lead.label]
            self.mismatches[f"In {labels[column.index(present[0])]} but not in {abridge(lacking)}"].append(name)
        elif len(shapes := dict.fromkeys(t.shape for t in (described, *([kept] if is_excluded else present)))) > 1:
            self.mismatches["Shapes differ"].append(f"{name} {' / '.join(str(list(shape)) for shape in shapes)}")
        elif is_excluded or len(present) < len(column) or self._is_alone(group):
            why = "excluded" if is_excluded else "not in the other models" if len(column) > 1 else "alone in its slice"
            return self._copied(f"{why}, so as in {group.inputs[group.keeper].model.checkpoint.name}", name, kept)
        elif all(tensor.is_float and tensor.size for tensor in present):
            return self._merged(placement, present)
        elif all(tensor.dtype == kept.dtype and are_equal(kept, tensor) for tensor in present):
            return self._copied("not floating-point and equal in all inputs, so copied", name, kept)
        else:
            self.mismatches["Not floating-point, so never averaged, yet different between the inputs"].append(name)
        return None

    def _copied(self, rule: str, name: str, tensor: Tensor | None) -> Tensor | None:
        self.rules[rule].append(name)
        return cast(tensor, self.dtype) if tensor and tensor.is_float and self.dtype is not None else tensor

    def _merged(self, placement: Placement, column: Sequence[Tensor]) -> Tensor | None:
        name, group, names, depth, _ = placement
        like = column[group.keeper]
        dtype = like.dtype if self.dtype is None else self.dtype
        base, models, each = None, [], []
        for (model, _, parameters), own, tensor in zip(group.inputs, names, column, strict=True):
            tensor = cast(reshape(tensor, like.shape or (1,)), dtype)
            if self._is_set_apart(model, group):
                base = tensor
                continue
            models.append(tensor)
            try:
                each.append(resolve_parameters(self.method.per_model, (parameters, *group.levels), own, depth))
            except WeightsmithError as error:
                self.mistakes[f"{self.recipe.merge_method}: {error} for {model.checkpoint.label}"].append(name)
        if len(each) < len(models):
            return None
        # A tied head draws what its embedding draws, so that the two stay equal.
        drawn_as = self.lead.roles.embedding if name == self.lead.roles.head and may_tie(self.lead.checkpoint) else name
        try:
            settings = resolve_parameters(self.method.shared, group.levels, name, depth)
            by_name = {key: [own[key] for own in each] for key in self.method.per_model}
            blend = Blend(base, models, by_name, settings, ascii((self.seed, self.recipe.name, drawn_as)))
            return reshape(cast(self.method.function(blend), dtype), like.shape)
        except WeightsmithError as error:
            self.mistakes[f"{self.recipe.merge_method}: {error}"].append(name)
            return None
