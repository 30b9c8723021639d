"""Random values that depend on a seed and on their place, but not on how the tensor is read."""

import math
from dataclasses import dataclass

import numpy as np
import xxhash

from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.tensor import Computed, Tensor

STRETCH = 1 << 15  # about so many values, in whole rows, come from one generator


@dataclass(frozen=True)
class RandomMatrix(Computed):
    """Standard normal values, or uniform ones between `-bound` and `bound`."""

    seed: int
    bound: float | None

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        rows, columns = box
        height = math.ceil(STRETCH / self.shape[1])
        first, end = rows.start // height, math.ceil(rows.stop / height)
        values = np.empty((end - first, height, self.shape[1]), FLOAT32)
        for number, stretch in enumerate(values, first):
            generator = np.random.default_rng([self.seed, number])
            (generator.standard_normal if self.bound is None else generator.random)(dtype=FLOAT32, out=stretch)
        wanted = values.reshape(-1, self.shape[1])[rows.start - first * height : rows.stop - first * height, columns]
        return np.ascontiguousarray(wanted if self.bound is None else (2 * wanted - 1) * self.bound)


def draw_matrix(rows: int, columns: int, key: tuple[int | str, ...], bound: float | None = None) -> Tensor:
    """Draw a float32 matrix. `key` is the user's seed, and whatever tells this matrix from the others."""
    return RandomMatrix(FLOAT32, (rows, columns), xxhash.xxh3_64_intdigest(ascii(key).encode()), bound)
