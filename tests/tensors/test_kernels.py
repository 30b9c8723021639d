"""The kernels against torch and float64."""

import os
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.devices import DEVICES
from weightsmith.kernels.backend import load_kernels
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64

SIXTEEN_BITS = [BFLOAT16, FLOAT16]


@pytest.fixture(scope="module", params=DEVICES)
def kernels(request):
    return load_kernels(request.param)


def to_torch(array):
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def assert_same(actual, expected):
    """The same bits, but for which NaN."""
    actual = to_torch(actual)
    assert actual.dtype == expected.dtype
    assert torch.equal(actual.isnan(), expected.isnan())
    numbers = ~expected.isnan()
    assert torch.equal(actual[numbers].view(torch.uint8), expected[numbers].view(torch.uint8))


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def hard_to_round(dtype):
    """Every tie between neighbours, one step to either side of it, the edge of overflow, and random bits."""
    with np.errstate(all="ignore"):
        values = np.unique(every_value(dtype).astype(FLOAT64))
        values = values[np.isfinite(values)]
        edge = 2 * values[-1] - values[-2]
        padded = np.concatenate([[-edge], values, [edge]])
        ties = ((padded[1:] + padded[:-1]) / 2).astype(FLOAT32)
    noise = np.random.default_rng(0).integers(0, 1 << 32, 200_000, np.uint32).view(FLOAT32)
    return np.concatenate([ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf), noise])


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_widening_is_exact_for_every_value(kernels, dtype):
    values = every_value(dtype)
    assert_same(kernels.convert(values, FLOAT32)[0], to_torch(values).float())


@pytest.mark.parametrize("dtype", SIXTEEN_BITS, ids=str)
def test_rounding_matches_torch(kernels, dtype):
    values = hard_to_round(dtype)
    expected = to_torch(values).to(getattr(torch, dtype.name))
    rounded, before, after = kernels.convert(values, dtype)
    assert_same(rounded, expected)
    assert (before, after) == ((~np.isfinite(values)).sum(), (~expected.isfinite()).sum())
    assert_same(kernels.combine(None, [(1.0, values, None)], FLOAT32, dtype)[0], expected)


@pytest.mark.slow
def test_a_cpu_without_float16_instructions_rounds_alike(tmp_path):
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    np.save("hard.npy", hard_to_round(FLOAT16))
    program = (
        "import numpy as np; from weightsmith.kernels import cpu;"
        "np.save('narrow.npy', cpu.convert(np.load('hard.npy'), np.dtype('f2'))[0]);"
        "np.save('wide.npy', cpu.convert(np.arange(65536, dtype='u2').view('f2'), np.dtype('f4'))[0])"
    )
    for _ in ("compiled", "from the cache"):
        subprocess.run([sys.executable, "-c", program], env=environment, check=True)
        assert_same(np.load("narrow.npy"), to_torch(np.load("hard.npy")).half())
        assert_same(np.load("wide.npy"), to_torch(every_value(FLOAT16)).float())


@pytest.mark.parametrize(("dtype", "digits"), [(BFLOAT16, 8), (FLOAT16, 11)], ids=str)
def test_float64_is_rounded_once(kernels, dtype, digits):
    """Just past a tie, by less than float32 can see: rounding through float32 would go the other way."""
    step = 2.0 ** (1 - digits)
    values = np.array([1 + step / 2 + 2**-40, 1 + 3 * step / 2 - 2**-40, -1 - step / 2 - 2**-40, 1 + step / 2])
    assert kernels.convert(values, dtype)[0].astype(FLOAT64).tolist() == [1 + step, 1 + step, -1 - step, 1]


@given(
    seed=st.integers(0, 999),
    dtype=st.sampled_from([*SIXTEEN_BITS, FLOAT32]),
    size=st.sampled_from([1, 7, 1000, 50_001]),
    weights=st.lists(st.sampled_from([1.0, -0.5, 0.8, 3.0]), min_size=1, max_size=3),
    spread=st.sampled_from([1.0, 1e-6]),
)
def test_sums_match_torch_in_float32(kernels, seed, dtype, size, weights, spread):
    random = np.random.default_rng(seed)
    anchor, *others = ((spread * random.standard_normal(size)).astype(dtype) for _ in range(1 + 2 * len(weights)))
    differences = list(zip(weights, others[::2], others[1::2], strict=True))
    update = sum(w * (to_torch(plus).float() - to_torch(minus).float()) for w, plus, minus in differences)
    out, bad, *_ = kernels.combine(anchor, differences, FLOAT32, dtype)
    assert not bad
    assert torch.equal(to_torch(out), (to_torch(anchor).float() + update).to(getattr(torch, dtype.name)))


def test_float64_keeps_what_float32_would_lose(kernels):
    one, tiny = np.ones(3), np.full(3, 1 + 2**-40)
    out = kernels.combine(one, [(0.5, tiny, one)], FLOAT64, FLOAT64)[0]
    assert Fraction(out[0]) == 1 + Fraction(1, 2**41)


@pytest.mark.parametrize("position", [0, 99_999])
@pytest.mark.parametrize(
    ("anchor", "plus", "minus", "is_bad"),
    [
        (60000, 10000, 0, True),
        (60000, 5000, 0, False),
        (np.nan, 0, 0, True),
        (0, np.inf, 0, True),
        (0, 0, -np.inf, True),
        (-np.inf, -np.inf, -np.inf, False),
    ],
)
def test_bad_values_are_found_anywhere(kernels, position, anchor, plus, minus, is_bad):
    arrays = np.zeros((3, 100_000), FLOAT16)
    arrays[:, position] = anchor, plus, minus
    for count in (1, 2):
        out, bad, *_ = kernels.combine(arrays[0], [(1 / count, arrays[1], arrays[2])] * count, FLOAT32, FLOAT16)
        assert bool(bad) == is_bad
        assert is_bad or out[position] == (anchor if anchor < 0 else np.float16(anchor + plus))


def test_the_rounding_measure_is_close_to_float64(kernels):
    random = np.random.default_rng(0)
    anchor = random.standard_normal(500_000).astype(BFLOAT16)
    update = (0.002 * random.standard_normal(anchor.size)).astype(FLOAT32)
    out, _, update_size, error_size, moved, magnitude = kernels.combine(
        anchor, [(1.0, update, None)], FLOAT32, BFLOAT16
    )
    assert update_size == pytest.approx(np.square(update.astype(FLOAT64)).sum(), rel=0.05)
    assert error_size == pytest.approx(np.square(out.astype(FLOAT64) - anchor.astype(FLOAT64) - update).sum(), rel=0.05)
    assert [moved, magnitude] == pytest.approx([np.abs(x.astype(FLOAT64)).sum() for x in (update, anchor)], rel=0.05)


def test_float8_overflow_is_counted(kernels):
    assert kernels.convert(np.array([1, 1000], FLOAT32), np.dtype("float8_e4m3fn"))[1:] == (0, 1)
