"""Lazy products and decompositions, against NumPy in float64."""

import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsmith import WeightsmithError
from weightsmith.tensors import spectra
from weightsmith.tensors.products import kronecker, multiply_elements, multiply_factors, swap_last_axes
from weightsmith.tensors.stored import constant


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape)


@settings(max_examples=40)
@given(st.data(), st.lists(st.integers(1, 5), min_size=4, max_size=4))
def test_any_box_of_a_product_is_that_slice_of_the_whole(data, sizes):
    batch, rows, rank, columns = sizes
    left, right = random(batch, rows, rank), random(batch, rank, columns)
    cases = [
        (multiply_factors(constant(left), constant(right)), left @ right),
        (swap_last_axes(multiply_factors(constant(left), constant(right))), (left @ right).swapaxes(1, 2)),
        (multiply_elements(constant(left), constant(right[:, None, :, 0])), left * right[:, None, :, 0]),
        (kronecker(constant(left[0]), constant(right[0])), np.kron(left[0], right[0])),
    ]
    for tensor, expected in cases:
        box = tuple(slice(*sorted(data.draw(st.tuples(*[st.integers(0, size)] * 2)))) for size in tensor.shape)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(tensor)).read(box), expected[box], atol=1e-12)


@pytest.mark.parametrize("shape", [(700, 530), (40, 1100), (5, 5), (1, 9)])
def test_the_top_triplets_of_a_flat_spectrum(shape):
    matrix = random(*shape)
    left, values, right = (part.read() for part in spectra.compute_top_singular(constant(matrix), 8))
    u, s, vt = np.linalg.svd(matrix, full_matrices=False)
    np.testing.assert_allclose(values, s[:8])
    np.testing.assert_allclose(left * values @ right, u[:, :8] * s[:8] @ vt[:8], atol=1e-9)


@pytest.mark.parametrize("rank", [0, 2])
def test_a_matrix_of_lower_rank_is_reproduced(rank):
    matrix = random(30, rank) @ random(rank, 20)
    left, values, right = (part.read() for part in spectra.compute_top_singular(constant(matrix), 6))
    np.testing.assert_allclose(left * values @ right, matrix, atol=1e-9)


def test_a_solver_that_is_off_is_not_believed(monkeypatch):
    monkeypatch.setattr("scipy.linalg.eigh", lambda gram, **_: (np.ones(2), np.eye(len(gram), 2)))
    with pytest.raises(WeightsmithError, match="did not converge"):
        spectra.compute_top_singular(constant(random(9, 7)), 2).values.read()


def test_the_leading_qr_factors():
    matrix = random(1100, 30)
    q, r = np.linalg.qr(matrix)
    basis, rows = (part.read() for part in spectra.compute_leading_qr(constant(matrix), 4))
    np.testing.assert_allclose(basis @ rows, q[:, :4] @ r[:4], atol=1e-10)
