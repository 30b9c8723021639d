"""Tuners whose update repeats a few values in a fixed pattern."""

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError, PeftLayer
from weightsmith.tensors.formulas import Place, map_blocks
from weightsmith.tensors.statistics import Loaded


def miss(layer: PeftLayer) -> None:
    outputs, inputs = layer.matrix.shape
    form, rank = layer.config.values.get("init_weights"), layer.config.count("r", 64)
    if form == "bat":
        if outputs % rank or inputs % rank:
            raise MisfitError(f"the weight is {list(layer.shape)}, which tiles of {rank} do not cover")
        blocks = Loaded(layer.take("miss_block", (outputs // rank, rank, rank)))
        layer.add(1.0, map_blocks(_transform_tiles, layer.matrix, Place, blocks, whole_rows=True))
    else:
        width = layer.config.count("mini_r", 1) if form == "mini" else outputs
        layer.add_rows(1.0, _repeat_block, Loaded(layer.take("miss_block", (rank, width))))


def _transform_tiles(rows: Array, place: Place, blocks: Array) -> Array:
    """Make `T @ block + block` of each square tile T, with one block for each row of tiles."""
    size, update = blocks.shape[-1], np.empty_like(rows)
    bands, within = np.divmod(place.rows, size)
    for band in np.unique(bands):
        chosen, block = bands == band, blocks[band]
        tiles = rows[chosen].reshape(-1, place.width // size, size)
        update[chosen] = (tiles @ block + block[within[chosen], None]).reshape(-1, place.width)
    return update


def _repeat_block(place: Place, block: Array) -> Array:
    return np.take(block.T[place.rows % block.shape[1]], np.arange(place.width) % len(block), 1)


def c3a(layer: PeftLayer) -> None:
    """Add a circulant matrix to each square tile."""
    kernels, (outputs, inputs) = layer.take("c3a_kernel", (None, None, None)), layer.matrix.shape
    down, across, size = kernels.shape
    if (down * size, across * size) != (outputs, inputs):
        raise MisfitError(f"c3a_kernel is {list(kernels.shape)}, and the weight is {list(layer.shape)}")
    layer.add_rows(1 / inputs, _circulate, Loaded(kernels))


def _circulate(place: Place, kernels: Array) -> Array:
    size = kernels.shape[-1]
    return np.stack([np.roll(kernels[row // size], row % size, 1).reshape(-1) for row in place.rows])
