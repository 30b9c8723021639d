"""The recipe that `merge MODEL... --method NAME` stands for."""

from collections.abc import Sequence
from typing import Any

from weightsmith.errors import WeightsmithError, pluralise, refuse
from weightsmith.operations.methods.table import METHODS, REQUIRED, Base
from weightsmith.operations.recipes.parsing import read_method
from weightsmith.operations.recipes.reading import YamlValue, describe_unknown


def write_recipe(
    method_name: str, models: Sequence[str], base: str | None, values: Sequence[tuple[str, Any]], dtype: str | None
) -> dict[str, Any]:
    """A parameter is given once for all models, or once for each. Weights are 1 by default."""
    method = METHODS[name := read_method(YamlValue(method_name, "--method"))]
    if base is None and method.base is Base.REQUIRED:
        if method.most != 1 or len(models) != 2:
            raise WeightsmithError(f"{name} needs --base, the model that the others were tuned from.")
        base, *models = models  # it goes from one model to another
    if base is not None and method.base is Base.ORDINARY and base not in models:
        raise WeightsmithError(
            f"{name} uses no base, and would merge {base} in like the other models. Leave out --base, list it among "
            "the models, or choose a method such as task_arithmetic."
        )
    given: dict[str, list[Any]] = {}
    for key, value in values:
        given.setdefault(key, []).append(value)
    if method.per_model.get("weight", 1) is REQUIRED:
        given.setdefault("weight", [1])
    refuse(
        f"{name} has an {describe_unknown(key, 'parameter', list(method.defaults))}"
        if method.defaults
        else f"{name} takes no parameters, so leave out {key}."
        for key in given
        if key not in method.defaults
    )
    refuse(
        f"{name} needs a value for {key}. Give it as --param {key}=VALUE."
        for key, default in method.defaults.items()
        if default is REQUIRED and key not in given
    )
    refuse(
        f"{key} is given {len(listed)} times. Give it once"
        + (f", or once for each of the {pluralise(len(models), 'model')}." if key in method.per_model else ".")
        for key, listed in given.items()
        if len(listed) not in (1, len(models) if key in method.per_model else 1)
    )
    each = {key: listed for key, listed in given.items() if len(listed) > 1}
    return {
        "merge_method": name,
        "base_model": base,
        "models": [{"model": m, "parameters": {key: each[key][i] for key in each}} for i, m in enumerate(models)],
        "parameters": {key: listed[0] for key, listed in given.items() if key not in each},
        "dtype": dtype,
    }
