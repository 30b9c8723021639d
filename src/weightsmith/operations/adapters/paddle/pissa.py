"""PiSSA's starting factors, which PaddleNLP recomputes from the base instead of saving them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.tensors.evaluator import Evaluator, NotFiniteError
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.spectra import Factor, TopSingular
from weightsmith.tensors.tensor import Tensor, choose_working_dtype

# Training moves a factor a little way from its start, while another model's directions are nearly perpendicular.
LEAST_COSINE = 0.5  # of each direction, when the other factor's sign hangs on it
LEAST_MEAN_COSINE = 0.3  # when both factors were saved, and the cosines only identify the base


class Start(NamedTuple):
    left: Tensor  # U √S
    right: Tensor  # √S Vᵀ
    negated_right: Tensor


@dataclass(frozen=True, eq=False)
class StartingFactors(Statistic[tuple[Array, ...]]):
    """An SVD leaves each direction's sign open. A saved factor shows which one training's solver chose."""

    singular: TopSingular
    saved_left: Tensor | None
    saved_right: Tensor | None
    where: str

    def compute(self, evaluator: Evaluator) -> tuple[Array, ...]:
        left, values, right = self.singular.evaluate(evaluator)
        signs = np.ones_like(values)
        if self.saved_right:
            signs = self._recover_signs(self.saved_right.read((), FLOAT64, evaluator), right, "B")
        elif self.saved_left:
            signs = self._recover_signs(self.saved_left.read((), FLOAT64, evaluator).T, left.T, "A")
        roots = signs * np.sqrt(values)
        return left * roots, roots[:, None] * right, -roots[:, None] * right

    def _recover_signs(self, saved: Array, directions: Array, letter: str) -> Array:
        if not np.isfinite(saved).all():
            raise NotFiniteError(self.singular.matrix.dtype)
        lengths = np.linalg.norm(saved, axis=1, keepdims=True)
        cosines = saved / np.where(lengths > 0, lengths, 1) @ directions.T
        matching = np.abs(cosines.diagonal())
        if self.saved_left and self.saved_right:
            cosine, fits = matching.mean(), matching.mean() >= LEAST_MEAN_COSINE
        else:
            cosine = matching.min()
            fits = cosine >= LEAST_COSINE and (matching >= np.abs(cosines).max(axis=1)).all()
        if not fits:
            raise WeightsmithError(
                f"{self.where}: its saved {letter} should lie close to the weight's top singular vectors, where it "
                f"started, but the cosine is {cosine:.2f}. The base is the wrong one, or has had an adapter merged "
                "into it. Give the model that it was trained on with `base`."
            )
        return np.where(cosines.diagonal() < 0, -1.0, 1.0)


def recompute_start(
    weight: Tensor, rank: int, saved_left: Tensor | None, saved_right: Tensor | None, where: str
) -> Start:
    (inputs, outputs), dtype = weight.shape, choose_working_dtype(weight.dtype)
    factors = StartingFactors(TopSingular(weight, rank), saved_left, saved_right, where)
    shapes = (inputs, rank), (rank, outputs), (rank, outputs)
    return Start(*(Factor(dtype, shape, factors, index) for index, shape in enumerate(shapes)))
