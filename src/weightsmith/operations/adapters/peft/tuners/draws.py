"""The random numbers of torch's CPU generator, for what PEFT draws again from a seed instead of saving it."""

import numpy as np

from weightsmith.kernels.dtypes import Array
from weightsmith.tensors.boxes import Shape

LONGEST_PERMUTATION = 2**32 // 20 - 1  # torch shuffles longer ranges by another method, and not in every release
NORMAL_BATCH = 16  # torch draws normal numbers this many at a time, and fewer by another method


class TorchGenerator:
    """A Mersenne Twister, seeded as NumPy's legacy one is."""

    def __init__(self, seed: int) -> None:
        self._state = np.random.RandomState(seed % 2**32)

    def _draw_words(self, shape: Shape) -> Array:
        return self._state.randint(0, 2**32, shape, np.uint32)

    def draw_uniform(self, shape: Shape) -> Array:
        """Draw as `torch.rand` does for float32, which takes the low 24 bits of each word."""
        return np.asarray((self._draw_words(shape) & 0xFFFFFF) / 2**24)

    def draw_normal(self, count: int) -> Array:
        """Draw as `torch.randn` does: Box and Muller's transform of each batch, and a new one for the last numbers."""
        assert count >= NORMAL_BATCH
        values, whole = self.draw_uniform((count,)), count - count % NORMAL_BATCH
        values[:whole] = _to_normal(values[:whole])
        if whole < count:
            values[-NORMAL_BATCH:] = _to_normal(self.draw_uniform((NORMAL_BATCH,)))
        return values

    def draw_permutation(self, size: int, count: int) -> Array:
        """Draw `torch.randperm(size)[:count]`. Step i of the shuffle settles place i, so the rest is never built."""
        assert count <= size <= LONGEST_PERMUTATION
        moved: dict[int, int] = {}
        chosen = np.empty(count, np.int64)
        for step, word in enumerate(self._draw_words((count,)).tolist()):
            other = step + word % (size - step)
            chosen[step], moved[other] = moved.get(other, other), moved.get(step, step)
        return chosen


def _to_normal(uniform: Array) -> Array:
    first, second = uniform.reshape(-1, 2, NORMAL_BATCH // 2).swapaxes(0, 1)
    radius, angle = np.sqrt(-2 * np.log(1 - first)), 2 * np.pi * second
    return np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1).reshape(-1)
