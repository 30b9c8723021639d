"""The user's own tensors, functions and merge methods."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.api.arguments import as_list
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model, to_side_files
from weightsmith.checkpoint import Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.memory import read_arrays
from weightsmith.formats.registry import normalise_checkpoint
from weightsmith.history import SaveChecks
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.operations.arithmetic.mapping import map_tensors
from weightsmith.operations.methods import plug_ins
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.user_functions import UserFunction


def map(function: Callable[..., Any], *models: ModelLike, exclude: Sequence[str] = ()) -> Model:
    """Make each floating-point tensor `function(name, *arrays)`, with one whole NumPy array from each model.

    The first model gives the side files, the dtypes, and the values of the tensors that match a glob in `exclude`.
    The function may be called more than once for a name, and must then give the same values.
    """
    if not (callable(function) and models):
        raise WeightsmithError("map takes a function, and then at least one model.")
    return to_model(map_tensors(UserFunction(function), [to_checkpoint(model) for model in models], as_list(exclude)))


def from_tensors(tensors: Mapping[str, Any], *, config: Any = None) -> Model:
    """Make a model of copies of NumPy arrays or torch tensors, such as a module's `state_dict()`.

    `config` is a model to take the config and tokenizer from; or a config of transformers or PEFT, or a dict of one.
    With PEFT's, the result is an adapter.
    """
    if hasattr(config, "named_parameters"):
        raise WeightsmithError("`config` takes a module's config or the folder that it came from, not the module.")
    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if settings is None or (isinstance(settings, Mapping) and not isinstance(settings, Model)):
        result = normalise_checkpoint(read_arrays(tensors, settings))
    else:
        weights, lender = read_arrays(tensors, None), to_side_files(config).expect(Kind.WEIGHTS)
        files = lender.files.without(filter(is_extra_weights, lender.files))
        unused = {"config": "only the config and tokenizer were asked for"}
        result = replace(weights, files=files).with_note(f"config and tokenizer from {lender.name}")
        checks = SaveChecks(unused_tensors=unused, unused_files=unused)
        result = normalise_checkpoint(result.with_step("open", {}, {"weights": weights, "config": lender}, checks))
    return to_model(resolve_weight_tying(result) if CONFIG in result.files else result)


def register_method(name: str, function: Callable[..., Any], *, per_model: Sequence[str] = ()) -> None:
    """Let `merge` and recipes use `function(name, *arrays, **parameters)` as the method called `name`.

    Its keyword-only arguments are the method's parameters. `weight`, and those in `per_model`, get a tuple with one
    value for each model. An argument called `base` gets the base's array, which is then not among the others.
    """
    plug_ins.register_method(name, function, as_list(per_model))
