"""Random graphs of lazy nodes against the same steps in NumPy."""

import math
import pickle
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightsmith.kernels.dtypes import BFLOAT16, FLOAT32, FLOAT64
from weightsmith.storage.local import open_local_file
from weightsmith.tensors import stored, views
from weightsmith.tensors.boxes import split_into_tiles
from weightsmith.tensors.graph import list_statistics
from weightsmith.tensors.statistics import repeat_mean
from weightsmith.tensors.stored import constant, make_strided
from weightsmith.tensors.sums import Change, add_changes, sum_weighted

shapes = st.lists(st.integers(1, 5), max_size=4).map(tuple)


def boxes(shape):
    return st.tuples(*(st.tuples(st.integers(0, n), st.integers(0, n)).map(lambda b: slice(*sorted(b))) for n in shape))


def small_integers(draw, shape):
    """Exact in every dtype and under every sum here, so that results can be compared exactly."""
    values = np.random.default_rng(draw(st.integers(0, 99))).integers(-9, 9, shape)
    return np.asarray(values).astype(draw(st.sampled_from([BFLOAT16, FLOAT32])))


@st.composite
def graphs(draw):
    values = small_integers(draw, draw(shapes))
    tensor, values = constant(values), values.astype(FLOAT64)
    for step in draw(st.lists(st.sampled_from(["narrow", "permute", "reshape", "join", "take", "sum"]), max_size=5)):
        axis = draw(st.integers(0, values.ndim - 1)) if values.ndim else None
        if step == "sum":
            plus, minus = small_integers(draw, values.shape), small_integers(draw, values.shape)
            tensor = add_changes(tensor, [Change(0.5, constant(plus), constant(minus))])
            values = values + 0.5 * (plus.astype(FLOAT64) - minus.astype(FLOAT64))
        elif step == "reshape":
            rows = draw(st.sampled_from([n for n in range(1, values.size + 1) if values.size % n == 0]))
            values = values.reshape(draw(st.sampled_from([(rows, -1), (-1, 1, rows), (-1,)])))
            tensor = views.reshape(tensor, values.shape)
        elif axis is None:
            continue
        elif step == "narrow":
            start = draw(st.integers(0, values.shape[axis] - 1))
            stop = draw(st.integers(start + 1, values.shape[axis]))
            tensor, values = views.narrow(tensor, axis, start, stop), values.take(range(start, stop), axis)
        elif step == "permute":
            axes = draw(st.permutations(range(values.ndim)))
            tensor, values = views.permute(tensor, axes), values.transpose(axes)
        elif step == "take":
            indices = draw(st.lists(st.integers(0, values.shape[axis] - 1), min_size=1, max_size=6))
            tensor, values = views.take(tensor, indices, axis), values.take(indices, axis)
        else:
            other = small_integers(draw, (*values.shape[:axis], draw(st.integers(0, 3)), *values.shape[axis + 1 :]))
            tensor = views.concatenate([tensor, constant(other), tensor], axis)
            values = np.concatenate([values, other.astype(FLOAT64), values], axis)
    return tensor, np.asarray(values)


@settings(max_examples=300)
@given(graphs(), st.data(), st.sampled_from([1, views.TILE]))
def test_a_box_is_that_slice_of_the_whole(graph, data, longest_run):
    tensor, expected = graph
    box = data.draw(boxes(tensor.shape))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(views, "TILE", longest_run)
        np.testing.assert_array_equal(tensor.read(dtype=FLOAT32), expected)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(tensor)).read(box, FLOAT32), expected[box])


@given(shapes, st.data(), st.sampled_from([8, 64, stored.LARGEST_VIEW]))
def test_any_strided_view_of_a_file(shape, data, largest_view):
    storage = np.arange(400, dtype=np.int32)
    if not Path("storage").exists():
        Path("storage").write_bytes(b"odd" + storage.tobytes())
    strides, start = data.draw(st.tuples(*[st.integers(0, 20)] * len(shape))), data.draw(st.integers(0, 50))
    expected = np.lib.stride_tricks.as_strided(storage[start:], shape, [4 * stride for stride in strides])
    tensor, box = (
        make_strided(storage.dtype, shape, open_local_file("storage"), 3 + 4 * start, strides),
        data.draw(boxes(shape)),
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stored, "LARGEST_VIEW", largest_view)
        np.testing.assert_array_equal(tensor.read(box), expected[box])


@given(shapes, st.integers(1, 40))
def test_tiles_give_every_element_once_and_in_order(shape, elements):
    numbered = np.arange(math.prod(shape)).reshape(shape)
    parts = [np.reshape(numbered[box], -1) for box in split_into_tiles(shape, elements)]
    assert max(part.size for part in parts) <= elements
    assert np.concatenate(parts).tolist() == list(range(numbered.size))


@given(st.lists(st.fractions(-3, 3, max_denominator=10), min_size=1, max_size=5))
def test_regrouping_keeps_any_weighted_sum(weights):
    arrays = np.random.default_rng(0).standard_normal((len(weights), 9))
    tensor = sum_weighted(zip(weights, map(constant, arrays), strict=True), FLOAT64)
    np.testing.assert_allclose(tensor.read(), np.array(weights, FLOAT64) @ arrays, atol=1e-12)


def test_differences_come_first():
    """Left to right, float32 would lose the subject in the other two."""
    subject, chat, base = (constant(np.array([value], FLOAT32)) for value in (1e-3, 1e6 + 1, 1e6))
    total = sum_weighted([(Fraction(1), subject), (0.5, chat), (-0.5, base)], FLOAT32)
    assert total.read()[0] == np.float32(1e-3) + np.float32(0.5)


def test_chained_steps_round_once():
    one, nudge = constant(np.ones(1, BFLOAT16)), constant(np.array([0.003], FLOAT32))  # below half a step
    twice = add_changes(
        views.cast(views.reshape(add_changes(one, [Change(1, nudge)]), (1,)), BFLOAT16), [Change(1, nudge)]
    )
    assert twice.read()[0] == 1 + 2**-7
    assert (
        add_changes(views.round_to(add_changes(one, [Change(1, nudge)]), BFLOAT16), [Change(1, nudge)]).read()[0] == 1
    )


def test_a_statistic_is_found_and_survives_pickling():
    values = np.arange(12, dtype=FLOAT32).reshape(4, 3)
    tensor = views.concatenate([constant(values), repeat_mean(constant(values), 0, 2)])
    assert len(list_statistics(tensor)) == 1
    assert tensor.read()[4:].tolist() == [[4.5, 5.5, 6.5]] * 2
    assert pickle.loads(pickle.dumps(tensor)).read((slice(-1, None),)).tolist() == [[4.5, 5.5, 6.5]]


@pytest.mark.parametrize("axis", [0, 1])
def test_shuffled_rows_are_read_in_bulk(axis, monkeypatch):
    values = np.random.default_rng(0).random((60_000, 64), FLOAT32)
    values, order = np.ascontiguousarray(np.moveaxis(values, 0, axis)), np.random.default_rng(1).permutation(60_000)
    tensor, sizes, fetch = views.take(constant(values), order, axis), [], stored.Stored.fetch

    def counted(*arguments):
        sizes.append((result := fetch(*arguments)).size)
        return result

    monkeypatch.setattr(stored.Stored, "fetch", counted)
    result = np.concatenate([tensor.read(box) for box in tensor.tiles()])
    np.testing.assert_array_equal(result, values.take(order, axis))
    assert len(sizes) <= 20 and max(sizes) <= views.TILE


def test_a_bad_value_in_a_row_that_is_not_taken_does_no_harm():
    values = constant(np.array([[1], [np.nan], [3]], FLOAT32))
    assert views.take(add_changes(values, [Change(1, values)]), [2, 0]).read().tolist() == [[6], [2]]
