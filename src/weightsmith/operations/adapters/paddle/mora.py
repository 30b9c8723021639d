"""MoRA: one square matrix that serves every block of the input, each block turned by its own rotary angle."""

from dataclasses import dataclass

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.tensors.boxes import Box, Shape, extent
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.tensor import Computed, Tensor, choose_working_dtype

ROTARY_BASE = 10000.0


@dataclass(frozen=True)
class Mora(Computed):
    """The input wraps round to fill its last block, and the blocks' outputs repeat to fill the output."""

    square: Loaded

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        square, inputs = self.square.evaluate(evaluator), self.shape[0]
        size, half = len(square), len(square) // 2
        padded = -(-inputs // size) * size
        rows, columns = (np.arange(axis.start, axis.stop) for axis in box)
        column_blocks, column_places = np.divmod(columns % padded, size)
        update = np.zeros(extent(box), self.precision)
        for positions in (rows, rows[rows + inputs < padded] + inputs):
            blocks, places = np.divmod(positions[:, None], size)
            angles = blocks * ROTARY_BASE ** (-(places % half) / half)
            sines = np.where(places < half, 1, -1) * np.sin(angles)
            turned = np.cos(angles) * square[places[:, 0]] + sines * square[(places[:, 0] + half) % size]
            update[: len(positions)] += np.where(blocks == column_blocks, turned[:, column_places], 0)
        return update


def mora(square: Tensor, shape: Shape) -> Tensor:
    return Mora(choose_working_dtype(square.precision), shape, Loaded(square))
