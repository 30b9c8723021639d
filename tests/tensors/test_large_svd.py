"""The top-r SVD at sizes where it works in float32, against a full SVD in float64."""

import numpy as np
import pytest
import scipy.linalg

from weightsmith.tensors import spectra
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.stored import constant

ROWS, COLUMNS, RANK = 530, 600, 4
FLAT = np.linspace(2, 1, ROWS)
SPECTRA = {
    "flat": FLAT,
    "steep": np.r_[1e4, FLAT[1:]],
    "repeated": np.r_[3, 3, 3, 3, FLAT[4:]],
    "low rank": np.r_[3, 2, np.zeros(ROWS - 2)],
    "tiny": 1e-25 * FLAT,
    "huge": 1e25 * FLAT,
    "zero": 0 * FLAT,
}


def with_spectrum(values):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.standard_normal((size, ROWS)))[0] for size in (ROWS, COLUMNS))
    return (left * values @ right.T).astype(np.float32)


def assert_is_the_top(matrix):
    """At least as nearly as a float32 SVD, which is what training used, give or take the rounding of float32."""
    solutions = (scipy.linalg.svd(matrix.astype(dtype), full_matrices=False) for dtype in ("float64", "float32"))
    exact, single, ours = (
        (left[:, :RANK].astype(float) * values[:RANK]) @ right[:RANK]
        for left, values, right in (*solutions, spectra.TopSingular(constant(matrix), RANK).evaluate(SERIAL))
    )
    bound = min(np.linalg.norm(single - exact), 1e-4 * scipy.linalg.svdvals(exact)[RANK - 1])
    assert np.linalg.norm(ours - exact) <= bound + 1e-7 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", SPECTRA)
def test_any_spectrum(name):
    assert_is_the_top(with_spectrum(SPECTRA[name]))


def test_weights_need_no_float64_solver(monkeypatch):
    monkeypatch.delattr("scipy.linalg.eigh")
    assert_is_the_top(with_spectrum(FLAT).T.copy())


def test_a_missed_direction_is_noticed(monkeypatch):
    from scipy.sparse.linalg import eigsh

    def forgetful(*arguments, **options):
        squares, vectors = eigsh(*arguments, **options)
        return squares[:-1], vectors[:, :-1]

    monkeypatch.setattr("scipy.sparse.linalg.eigsh", forgetful)
    assert_is_the_top(with_spectrum(FLAT))
