"""A checkpoint made of arrays that the user holds in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.safetensors import TAGS
from weightsmith.history import Origin
from weightsmith.kernels.torch_arrays import to_array
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.storage.source import json_file, memory_file
from weightsmith.tensors.stored import Stored, constant
from weightsmith.tensors.tensor import Tensor

NAME = "tensors"


def read_arrays(arrays: Mapping[str, Any], settings: Mapping[str, Any] | None) -> Checkpoint:
    """Copy the arrays, which training may go on to change. Equal ones are held once, as tied weights are."""
    if not isinstance(arrays, Mapping) or not arrays or not all(isinstance(name, str) for name in arrays):
        raise WeightsmithError("from_tensors takes a mapping from names to tensors, such as a module's state_dict().")
    copies: dict[Tensor, Tensor] = {}
    tensors = {}
    for name, values in arrays.items():
        tensors[name] = values if isinstance(values, Tensor) else copies.setdefault(copy := _copy(name, values), copy)
    is_adapter = bool(settings and "peft_type" in settings)
    file = ADAPTER_CONFIG if is_adapter else CONFIG
    files = SideFiles({} if settings is None else {file: json_file(file, _without_paths(to_json(settings)))})
    # The record tells inputs apart by samples of their files, so these hashes stand in for one.
    hashes = "".join(copy.source.identity for copy in copies if isinstance(copy, Stored))
    origin = Origin(NAME, None, None, {"(memory)": memory_file(NAME, hashes.encode())}, files, tensors)
    return Checkpoint(f"the {NAME} in memory", tensors, files, origin, Kind.ADAPTER if is_adapter else Kind.WEIGHTS)


def _without_paths(config: Any) -> Any:
    """Drop the folder that transformers loaded the model from, as `save_pretrained` does."""
    if not isinstance(config, dict):
        return config
    return {key: _without_paths(value) for key, value in config.items() if key != "_name_or_path"}


def _copy(name: str, values: Any) -> Tensor:
    try:
        array = to_array(values)
    except (RuntimeError, TypeError, ValueError, WeightsmithError) as error:
        raise WeightsmithError(f"{name} cannot be read: {error} Give whole, dense tensors that hold values.") from None
    if (dtype := array.dtype.newbyteorder("=")) not in TAGS:
        raise WeightsmithError(f"{name} is a {type(values).__name__} of {array.dtype}, which a model cannot store.")
    return constant(np.asarray(array, dtype))


def to_json(value: Any) -> Any:
    """Convert the sets, paths, dtypes and NumPy numbers that settings in memory may hold."""
    if isinstance(value, Mapping):
        return {key: to_json(inner) for key, inner in value.items()}
    if isinstance(value, set | list | tuple):
        return [to_json(inner) for inner in (sorted(value) if isinstance(value, set) else value)]
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, str | int | float | None) else str(value).removeprefix("torch.")
