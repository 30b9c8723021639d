"""Merge methods that users add, from Python or through an entry point."""

import inspect
import re
from collections.abc import Callable, Collection
from functools import partial
from importlib.metadata import entry_points
from numbers import Real
from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.operations.methods.blend import Blend
from weightsmith.operations.methods.table import METHODS, REQUIRED, Base, Defaults, Method
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.user_functions import UserFunction

ENTRY_POINTS = "weightsmith.methods"


def register_method(name: str, function: Callable[..., Any], per_model: Collection[str] = ()) -> None:
    """Add a method whose parameters are the function's keyword-only arguments."""
    if not (isinstance(name, str) and re.fullmatch(r"[a-z0-9_.-]+", name)):
        raise WeightsmithError(f"A method's name has lower-case letters, digits and underscores, unlike {name!r:.60}.")
    if name in METHODS and not METHODS[name].is_plug_in:
        raise WeightsmithError(f"{name} is one of weightsmith's own methods. Choose another name.")
    user = UserFunction(function)
    keywords = {key: one for key, one in inspect.signature(function).parameters.items() if one.kind is one.KEYWORD_ONLY}
    base = Base.ORDINARY
    if argument := keywords.pop("base", None):
        base = Base.REQUIRED if argument.default is argument.empty else Base.OPTIONAL
    _check_positional(user, name)
    if unknown := [key for key in per_model if key not in keywords]:
        raise WeightsmithError(f"`per_model` names {unknown[0]}, which is no keyword-only argument of {user.name}.")
    defaults = {key: REQUIRED if one.default is one.empty else one.default for key, one in keywords.items()}
    if odd := [key for key, one in keywords.items() if not (one.default is one.empty or isinstance(one.default, Real))]:
        raise WeightsmithError(f"A recipe's parameters are numbers or switches, unlike {odd[0]} of {user.name}.")
    each = {key: defaults[key] for key in defaults if key == "weight" or key in per_model}
    shared = {key: defaults[key] for key in defaults if key not in each}
    METHODS[name] = Method(partial(_call, user, defaults), base, each, shared, is_plug_in=True)


def _check_positional(user: UserFunction, name: str) -> None:
    """Refuse a parameter that lacks the `*` before it, since it would be given a model's array instead."""
    for key, one in inspect.signature(user.function).parameters.items():
        if one.kind is one.POSITIONAL_OR_KEYWORD and (one.default is not one.empty or key in ("base", "weight")):
            raise WeightsmithError(f"To make {key} a parameter of {name}, put it after a * among the arguments.")


def _call(user: UserFunction, defaults: Defaults, blend: Blend) -> Tensor:
    def like_default(key: str, value: float) -> float:
        kind = type(defaults[key])
        return int(value) if kind is int and float(value).is_integer() else bool(value) if kind is bool else value

    keywords: dict[str, Any] = {key: like_default(key, value) for key, value in blend.shared.items()}
    keywords |= {key: tuple(like_default(key, value) for value in values) for key, values in blend.per_model.items()}
    return user.call_lazily(blend.name, blend.models, keywords | ({"base": blend.base} if blend.base else {}))


def list_methods(wanted: str) -> list[str]:
    """List the methods' names, after loading the wanted one if a package offers it. No other plug-in is imported."""
    if wanted in METHODS:
        return list(METHODS)
    offered = {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINTS)}
    if entry := offered.get(wanted):
        try:
            loaded = entry.load()
        except Exception as error:
            raise WeightsmithError(f"The method {wanted}, {entry.value}, cannot be imported: {error}") from error
        if wanted not in METHODS:  # its module may have registered it
            register_method(wanted, loaded)
    return list(dict.fromkeys([*METHODS, *offered]))
