"""Which value a parameter has for one tensor, and which of a recipe's parameters do nothing or look like slips."""

from collections.abc import Collection, Iterator, Sequence

from weightsmith.errors import WeightsmithError
from weightsmith.operations.methods.table import METHODS, Defaults
from weightsmith.operations.recipes import schema
from weightsmith.operations.slips import LARGEST_USUAL_FACTOR

_NORMALISING = ("normalize", "normalize_weights")
_LARGEST_USUAL = {
    **dict.fromkeys(("density", "select_topk", "epsilon"), 1),
    "t": 2,  # a little past 1 extrapolates
    **dict.fromkeys(("lambda", "scale", "r", "alpha"), LARGEST_USUAL_FACTOR),
}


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


def _list_holders(
    recipe: schema.Recipe,
) -> list[schema.Recipe | schema.Module | schema.OutputSlice | schema.InputModel]:
    slices, models = schema.find_all(schema.OutputSlice, recipe), schema.find_all(schema.InputModel, recipe)
    return [recipe, *recipe.modules.values(), *slices, *models]


def list_bounded_values(recipe: schema.Recipe) -> Iterator[tuple[str, float, float]]:
    """Yield the values of the method's shares and factors, each after its name and before its largest usual size."""
    method = METHODS[recipe.merge_method]
    given = [
        (name, point)
        for holder in _list_holders(recipe)
        for name, rules in holder.parameters.items()
        if name in method.defaults and not method.is_plug_in
        for rule in rules
        for point in rule.value
    ]
    switches = [value for name, value in given if name in _NORMALISING]
    # Normalised weights count only by their ratios. nuslerp has no such switch, and always normalises.
    is_normalised = all(switches or (method.shared[name] for name in _NORMALISING if name in method.shared))
    limits = _LARGEST_USUAL if is_normalised else _LARGEST_USUAL | {"weight": LARGEST_USUAL_FACTOR}
    return ((name, value, limits[name]) for name, value in given if name in limits)


def find_unused_parameters(recipe: schema.Recipe) -> Iterator[str]:
    method = METHODS[recipe.merge_method]
    for holder in _list_holders(recipe):
        for name in holder.parameters:
            if name not in method.defaults:
                yield name
            elif name in method.shared and isinstance(holder, schema.InputModel):
                yield f"{name} on a single model"


def has_weights_as_gradient(recipe: schema.Recipe) -> bool:
    """Tell whether the only weight is a list with a number for each model, which reads as their weights."""
    weights = [rule for holder in _list_holders(recipe) for rule in holder.parameters.get("weight", ())]
    if len(weights) != 1 or "weight" not in recipe.parameters or weights[0].filter:
        return False
    models = {source.model for source in schema.find_all(schema.InputModel, recipe)}
    return len(set(points := weights[0].value)) > 1 and len(points) in (len(models), len(models - {recipe.base_model}))


def find_unused_filters(recipe: schema.Recipe, tensors: Collection[str]) -> Iterator[str]:
    names = {alias for name in tensors for alias in _list_aliases(name)}
    filters = (rule for rule in schema.find_all(schema.Gradient, recipe) if not _matches(rule, names))
    return (rule.filter for rule in filters if rule.filter)


def _list_aliases(name: str) -> tuple[str, str]:
    """List both names of Mixtral's block of experts, since filters may use either."""
    return name, name.replace(".block_sparse_moe.", ".mlp.")
