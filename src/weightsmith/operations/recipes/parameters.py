"""Which value a parameter has for one tensor, and which of a recipe's parameters do nothing."""

from collections.abc import Collection, Iterator, Sequence

from weightsmith.errors import WeightsmithError
from weightsmith.operations.methods.table import METHODS, Defaults
from weightsmith.operations.recipes import schema


def resolve_parameters(
    defaults: Defaults, levels: Sequence[schema.Parameters], tensor: str, depth: float
) -> dict[str, float]:
    """Find each value in the innermost level that gives one. `depth` is 0 at the first layer and 1 at the last."""
    values, names = {}, _list_aliases(tensor)
    for name, default in defaults.items():
        rules = (rule for level in levels for rule in level.get(name, ()) if _matches(rule, names))
        if rule := next(rules, None):
            values[name] = _interpolate(rule.value, depth)
        elif default is None:
            raise WeightsmithError(f"`parameters` gives no {name}")
        else:
            values[name] = default
    return values


def _matches(rule: schema.Gradient, names: Collection[str]) -> bool:
    return rule.filter is None or any(rule.filter in alias for alias in names)


def _interpolate(points: Sequence[float], depth: float) -> float:
    index, share = divmod(depth * (len(points) - 1), 1)
    here = points[int(index)]
    return float(here + share * (points[int(index) + 1] - here) if share else here)


def find_unused_parameters(recipe: schema.Recipe) -> Iterator[str]:
    method = METHODS[recipe.merge_method]
    for holder in (
        recipe,
        *recipe.modules.values(),
        *schema.find_all(schema.OutputSlice, recipe),
        *schema.find_all(schema.InputModel, recipe),
    ):
        assert isinstance(holder, schema.Recipe | schema.Module | schema.OutputSlice | schema.InputModel)
        for name in holder.parameters:
            if name not in method.per_model and name not in method.shared:
                yield name
            elif name in method.shared and isinstance(holder, schema.InputModel):
                yield f"{name} on a single model"


def find_unused_filters(recipe: schema.Recipe, tensors: Collection[str]) -> Iterator[str]:
    names = {alias for name in tensors for alias in _list_aliases(name)}
    filters = (rule for rule in schema.find_all(schema.Gradient, recipe) if not _matches(rule, names))
    return (rule.filter for rule in filters if rule.filter)


def _list_aliases(name: str) -> tuple[str, str]:
    """List both names of Mixtral's block of experts, since filters may use either."""
    return name, name.replace(".block_sparse_moe.", ".mlp.")
