"""Tuners that train single entries or columns of the weight."""

import math
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.experts import unstack
from weightsmith.operations.adapters.peft.adapted_layer import Indices, PeftLayer, multiply
from weightsmith.operations.adapters.peft.config import SAVE_WITH_PEFT
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.formulas import Place, derive_from_whole
from weightsmith.tensors.statistics import Loaded


def shira(layer: PeftLayer) -> None:
    values, (outputs, inputs) = layer.take("shira_weight", (None,)), layer.matrix.shape
    if "shira_indices" not in layer.parts:  # they are in no state dict
        raise WeightsmithError(f"The adapter beside {layer.config.label} lacks shira_indices. {SAVE_WITH_PEFT}")
    rows, columns = unstack(layer.take("shira_indices", (2, values.size)))
    label = f"shira_indices of {layer.name}"
    places = Indices(rows, outputs, label), Indices(columns, inputs, label)
    layer.add_rows(1.0, read_sparse_rows, derive_from_whole(build_sparse, values, *places, (outputs, inputs)))


def supertuning(layer: PeftLayer) -> None:
    config, shape = layer.config, layer.matrix.shape
    if not config.get("save_precomputed_indices", bool, True):
        raise WeightsmithError(
            f'{config.label} sets "save_precomputed_indices" to false, and the order of equally large weights depends '
            "on the device. Merge the adapter with PEFT, on the kind of device that trained it."
        )
    values = layer.take("supertuning_values", (None,))
    places = layer.take_indices("supertuning_indices", math.prod(shape), values.shape)
    layer.add_rows(1.0, read_sparse_rows, derive_from_whole(build_sparse_from_flat, values, places, shape))
    if config.is_set("r"):
        down, up = layer.take_factors("supertuning_lora_A", "supertuning_lora_B")
        rank = config.count("r", 1)
        layer.add(config.get("lora_alpha", float, 2 * rank) / rank, multiply(up, down))


def paca(layer: PeftLayer) -> None:
    outputs, inputs = layer.matrix.shape
    columns = layer.take("paca_delta", (outputs, None))
    places = layer.take_indices("paca_indices", inputs, columns.shape[1:])
    scale = layer.config.number("paca_alpha", 8) / layer.config.count("r", 8)
    layer.add_rows(scale, _scatter_columns, Loaded(columns), places)


def _scatter_columns(place: Place, columns: Array, indices: Array) -> Array:
    block = np.zeros((len(place.rows), place.width), columns.dtype)
    block[:, indices] = columns[place.rows]
    return block


def build_sparse(values: Array, rows: Array, columns: Array, shape: Shape) -> Any:
    """Build a sparse matrix, in which the values for one place add up."""
    from scipy.sparse import csr_array

    return csr_array((values, (rows, columns)), shape)


def build_sparse_from_flat(values: Array, places: Array, shape: Shape) -> Any:
    return build_sparse(values, places // shape[1], places % shape[1], shape)


def read_sparse_rows(place: Place, matrix: Any) -> Array:
    return np.asarray(matrix[place.rows].toarray())
