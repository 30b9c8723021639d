"""Tuners that turn a layer's inputs or outputs. No rotation is ever built as a dense matrix."""

import math
from typing import Any

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.naming.experts import unstack
from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer, multiply
from weightsmith.operations.adapters.peft.tuners.low_rank import orthonormalise
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.formulas import derive_from_whole, map_blocks, map_whole
from weightsmith.tensors.products import multiply_elements, multiply_streamed
from weightsmith.tensors.views import reshape, take

MOST_NEUMANN_TERMS = 1000


def oft(layer: PeftLayer) -> None:
    """Multiply by a block-diagonal rotation, of which each block is stored as its generator's upper triangle."""
    config, is_embedding = layer.config, "oft_embedding_R" in layer.parts
    weight = layer.weight.result if is_embedding else layer.matrix
    triangles = layer.take("oft_embedding_R" if is_embedding else "oft_R", (None, None))
    count, size = triangles.shape[0], (1 + math.isqrt(1 + 8 * triangles.shape[1])) // 2
    expected = 1 if config.flag("block_share") else weight.shape[1] // size
    if count != expected or weight.shape[1] % size or size * (size - 1) != 2 * triangles.shape[1]:
        raise MisfitError(f"its blocks are {list(triangles.shape)}, and it has {weight.shape[1]:,} inputs")
    radius = config.number("eps", 6e-5) / math.sqrt(count) if config.flag("coft") else math.inf
    blocks = derive_from_whole(_build_oft_blocks, triangles, size, radius, _choose_series(layer), is_embedding)
    rotated = map_blocks(_rotate_blocks, weight, blocks, whole_rows=True)
    if is_embedding:
        layer.weight = layer.weight.with_result(rotated)
    else:
        layer.set_matrix(rotated)


def _choose_series(layer: PeftLayer) -> tuple[int, ...] | None:
    """Choose the coefficients of 1, Q, Q² and so on that stand in for the Cayley transform, if any do."""
    if not layer.config.get("use_cayley_neumann", bool, True):
        return None
    terms = layer.config.count("num_cayley_neumann_terms", 5, most=MOST_NEUMANN_TERMS)
    if terms <= 2:
        return (1, 2)[:terms]
    if layer.config.version[:2] >= (0, 18):
        return (1, *[2] * max(2, terms - 2), 1)
    layer.warnings.append(
        "seems to be from PEFT before 0.18, so its rotations follow the series of that time; if it was trained with "
        'a later release, set "peft_version": "0.18.0" in its config'
    )
    return (1, *[2] * (terms - 1))


def _build_oft_blocks(triangles: Array, size: int, radius: float, series: Any, transposed: bool) -> Array:
    upper = np.zeros((len(triangles), size, size), triangles.dtype)
    rows, columns = np.triu_indices(size, 1)
    upper[:, rows, columns] = triangles
    skew = upper - upper.mT
    norms = np.linalg.norm(skew, axis=(1, 2), keepdims=True)
    skew *= np.where(norms > radius, radius / norms, 1)
    if series is None:
        blocks = _cayley(skew)
    else:
        blocks = np.zeros_like(skew)
        for coefficient in reversed(series):
            blocks = blocks @ skew + coefficient * np.eye(size, dtype=skew.dtype)
    return blocks.mT if transposed else blocks


def _cayley(skew: Array) -> Array:
    identity = np.eye(skew.shape[-1], dtype=skew.dtype)
    return np.asarray(np.linalg.solve(identity + skew, identity - skew))


def _rotate_blocks(rows: Array, blocks: Array) -> Array:
    """Return `rows @ R.T`, where R has these blocks on its diagonal, or one block over and over."""
    pieces = rows.reshape(len(rows), -1, blocks.shape[-1]).swapaxes(0, 1)
    return np.asarray(pieces @ blocks.mT).swapaxes(0, 1).reshape(rows.shape)


def boft(layer: PeftLayer) -> None:
    """Multiply by butterfly factors, which are block-diagonal under a fixed permutation, and scale the outputs."""
    outputs, inputs = layer.matrix.shape
    generators = layer.take("boft_R", (None, None, None, None))
    factors, count, size, other = generators.shape
    is_butterfly = factors == 1 or (0 < factors < 64 and not (size % 2 or count % 2 ** (factors - 1)))
    if count * size != inputs or size != other or not is_butterfly:
        raise MisfitError(f"boft_R is {list(generators.shape)}, and it has {inputs:,} inputs")
    blocks = derive_from_whole(_build_boft_blocks, generators)
    rotated = map_blocks(_rotate_butterflies, layer.matrix, blocks, whole_rows=True)
    scales = reshape(layer.take("boft_s", (outputs, 1), (1, outputs)), (outputs, 1))
    layer.set_matrix(multiply_elements(rotated, scales))


def _build_boft_blocks(generators: Array) -> Array:
    return _cayley((generators - generators.mT) / 2)


def _rotate_butterflies(rows: Array, factors: Array) -> Array:
    rows = _rotate_blocks(rows, factors[0])
    for level, blocks in enumerate(factors[1:], 1):
        # Among 2**level blocks, the first halves of all come first, and then the second halves.
        order = np.arange(rows.shape[1]).reshape(-1, 2**level, 2, blocks.shape[-1] // 2).swapaxes(1, 2).reshape(-1)
        rows = _rotate_blocks(rows.take(np.argsort(order), 1), blocks).take(order, 1)
    return rows


def hra(layer: PeftLayer) -> None:
    """Multiply by Householder reflections, whose product is `1 - V @ T @ V.T` for a small triangular T."""
    weight = layer.matrix
    normals = layer.take("hra_u", (weight.shape[1], None))
    if not layer.config.flag("apply_GS"):
        normals = map_whole(_normalise, normals.shape, normals)
    elif normals.shape[1] <= normals.shape[0]:
        normals = map_whole(orthonormalise, normals.shape, normals)
    else:
        raise MisfitError(f"hra_u is {list(normals.shape)}, and so many columns cannot be orthogonal")
    combined = map_whole(_combine_reflections, normals.shape[::-1], normals)
    layer.add(-1.0, multiply(multiply_streamed(weight, normals), combined))


def _normalise(columns: Array) -> Array:
    return np.asarray(columns / np.linalg.norm(columns, axis=0))


def _combine_reflections(normals: Array) -> Array:
    inverse = np.triu(normals.T @ normals, 1) + np.eye(normals.shape[1], dtype=normals.dtype) / 2
    return np.asarray(np.linalg.solve(inverse, normals.T))


def road(layer: PeftLayer) -> None:
    """Turn and scale pairs of outputs, which lie half a group apart."""
    outputs, group = layer.shape[0], layer.config.count("group_size", 64)
    per_pair = int(layer.config.choice("variant", ("road_1", "road_2", "road_4"))[-1])
    if group % 2 or outputs % group:
        raise MisfitError(f"its {outputs:,} outputs cannot be paired in groups of {group:,}")
    angles, scales = (layer.take(name, (outputs * per_pair // 2,)) for name in ("road_theta", "road_alpha"))
    own, other = unstack(map_whole(_weigh_pairs, (2, outputs), angles, scales, per_pair, group))
    partners = np.arange(outputs).reshape(-1, 2, group // 2)[:, ::-1].reshape(-1)

    def turn(edit: Edit, shape: Shape, axis: int) -> Edit:
        mixed_in = multiply_elements(take(edit.result, partners, axis), reshape(other, shape))
        return edit.scale(reshape(own, shape)).add(1.0, mixed_in)

    layer.weight = turn(layer.weight, layer.spread(0, own).shape, int(layer.transposed))
    layer.bias = layer.bias and turn(layer.bias, (outputs,), 0)


def _weigh_pairs(angles: Array, scales: Array, per_pair: int, group: int) -> Array:
    """Return what each output takes of itself, and of its partner."""
    # By group: a set for the cosines and one for the sines, or one for both; and then likewise for the two halves.
    shape = (-1, 1 + (per_pair == 4), 1 + (per_pair > 1), group // 2)
    angles, scales = angles.reshape(shape), scales.reshape(shape)
    own = scales[:, 0] * np.cos(angles[:, 0]) * [[1], [1]]
    other = scales[:, -1] * np.sin(angles[:, -1]) * [[-1], [1]]
    return np.stack([own.reshape(-1), other.reshape(-1)])
