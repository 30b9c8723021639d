"""Each method against float64, and the random ones against their distributions."""

import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import weightsmith as ws
from support.cli import refused, succeeds
from support.merging import DETERMINISTIC, recipe_of, reference, tuned, write_family, write_recipe
from support.models import NORM, QUERY, assert_rounded_once, read_tensors, write_tensors
from weightsmith.operations.methods.table import METHODS
from weightsmith.tensors import formulas, ranks
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.stored import constant

RANDOM = {
    name: recipe_of(name, {"a": {}, "b": {}}, "base", weight=0.6, density=0.4)
    for name in ("dare_linear", "dare_ties", "della", "della_linear")
}


def write_bare(base, spread=0.1):
    """Four models with only these tensors."""
    family = {"base": base} | {name: tuned(base, seed, spread) for seed, name in enumerate("abc", 1)}
    for name, tensors in family.items():
        write_tensors(name, tensors)
    return family


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(100))


def assert_matches_float64(recipe, family, result):
    assert result.keys() == family["base"].keys()
    for name, actual in result.items():
        exact = reference(recipe, {model: tensors[name] for model, tensors in family.items()})
        assert_rounded_once(actual, torch.from_numpy(exact), scale=4 * max(1, np.abs(exact).max()))


def test_every_method_has_a_case():
    assert len(METHODS) == 20
    assert {recipe["merge_method"] for recipe in DETERMINISTIC.values()} == METHODS.keys()


@pytest.mark.parametrize("case", DETERMINISTIC)
def test_a_method_matches_float64(case):
    family = write_family()
    succeeds("merge", write_recipe(DETERMINISTIC[case]), "out")
    assert_matches_float64(DETERMINISTIC[case], family, read_tensors("out"))


@pytest.mark.parametrize("case", DETERMINISTIC)
def test_statistics_span_blocks_and_any_box_can_be_read(case, monkeypatch):
    """Small blocks stand in for large tensors. A pickled plan is what another machine would be sent."""
    family = write_bare({"experts": normal(3, 14, 20), "matrix": normal(30, 21), "wide": normal(2, 300)})
    for module in (formulas, ranks):
        monkeypatch.setattr(module, "TILE", 48)
    model = pickle.loads(pickle.dumps(dict(ws.merge_recipe(DETERMINISTIC[case]))))
    whole = {name: tensor.read() for name, tensor in model.items()}
    assert_matches_float64(DETERMINISTIC[case], family, {name: torch.tensor(own) for name, own in whole.items()})
    for name, tensor in model.items():
        box = tuple(slice(1, size - size // 3) for size in tensor.shape)
        np.testing.assert_allclose(tensor.read(box), whole[name][box], rtol=1e-6)


@pytest.mark.parametrize("case", ["linear", "ties", "breadcrumbs", "slerp", "model_stock"])
def test_bfloat16_is_rounded_once_and_equal_magnitudes_go_by_position(case):
    family = write_bare({"weight": normal(1100, 1000).bfloat16()}, spread=0.03)  # more than one tile
    recipe = DETERMINISTIC[case] | {"dtype": "bfloat16"}
    if case == "ties":  # weights that are exact in binary, so that float32 sees a drawn vote as float64 does
        recipe = recipe_of("ties", {"a": {"weight": 0.5}, "b": {"weight": 1}}, "base", density=0.3)
    ws.merge_recipe(recipe).save("out")
    assert_matches_float64(recipe, family, read_tensors("out"))


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([0, -0.0, 1, -1, 1.0001, 1.004, 1 + 2**-8, 2.5, 1e-40, -3e38]), min_size=1, max_size=90),
    st.data(),
)
def test_a_cut_has_exactly_its_count_above_it(values, data):
    count, values = data.draw(st.integers(0, len(values))), np.array(values, np.float32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ranks, "TILE", 2)
        (cut,) = ranks.Cuts(constant(values), (count,)).evaluate(SERIAL)
    keys = np.abs(values).view(np.uint32)
    above = (keys > cut.key) | ((keys == cut.key) & (np.arange(keys.size) < cut.ties_end))
    assert np.flatnonzero(above).tolist() == sorted(np.argsort(-np.abs(values), kind="stable")[:count])


def dropped_from(delta, method="dare_linear", names=("w",), seed=0, **parameters):
    write_tensors("zero", dict.fromkeys(names, torch.zeros_like(delta)))
    write_tensors("one", dict.fromkeys(names, delta))
    model = ws.merge(method, ["one"], base="zero", parameters={"weight": 1, **parameters}, seed=seed)
    return [model[name].read() for name in names]


@pytest.mark.parametrize("density", [0.05, 0.5, 0.9])
def test_dare_keeps_each_element_independently_and_restores_the_l1_norm(density):
    delta = normal(600, 1000)
    first, second = dropped_from(delta, names="vw", density=density)
    (reseeded,) = dropped_from(delta, names="v", seed=1, density=density)
    kept = first != 0
    assert stats.binomtest(int(kept.sum()), kept.size, density).pvalue > 1e-4
    for axis in (0, 1):
        counts = kept.sum(axis)
        chi_square = np.square(counts - counts.mean()).sum() / (kept.shape[axis] * density * (1 - density))
        assert 1e-4 < stats.chi2.sf(chi_square, counts.size - 1) < 1 - 1e-4
    for other in (second != 0, reseeded != 0, np.roll(kept, 1, 0), np.roll(kept, 1, 1), delta.abs().numpy()):
        assert abs(np.corrcoef(kept.ravel(), other.ravel())[0, 1]) < 4.5 / math.sqrt(kept.size)
    exact = delta.double().numpy()
    np.testing.assert_allclose(first, exact * kept * np.abs(exact).sum() / np.abs(exact[kept]).sum(), rtol=1e-6)


def test_each_model_draws_its_own_mask_and_the_vote_follows():
    for name, value in (("zero", 0.0), ("a", 1.0), ("b", -4.0)):
        write_tensors(name, {"w": torch.full((400, 500), value)})
    parameters = {"weight": 1, "density": 0.3, "rescale": False}
    sums, votes = (ws.merge(m, ["a", "b"], base="zero", parameters=parameters)["w"].read() for m in list(RANDOM)[:2])
    counts = [(sums == value).sum() for value in (0, 1, -4, -3)]
    assert stats.chisquare(counts, sums.size * np.array([0.49, 0.21, 0.21, 0.09])).pvalue > 1e-4
    assert np.array_equal(votes, np.where(sums == -3, -4, sums))


@pytest.mark.parametrize("shape", [(30_000, 20), (100, 20, 300)])
def test_della_keeps_by_rank_along_axis_1(shape):
    delta = normal(*shape)
    (result,) = dropped_from(delta, "della_linear", density=0.4, epsilon=0.3)
    by_rank = np.take_along_axis(result != 0, delta.abs().numpy().argsort(1), 1).swapaxes(0, 1).reshape(20, -1)
    for kept, chance in zip(by_rank, np.linspace(0.1, 0.7, 20), strict=True):
        assert stats.binomtest(int(kept.sum()), kept.size, chance).pvalue > 1e-4
    assert np.abs(result).sum(dtype=np.float64) == pytest.approx(delta.double().abs().sum().item(), rel=1e-6)


@pytest.mark.parametrize("recipe", [RANDOM["dare_ties"], RANDOM["della"], DETERMINISTIC["karcher"]])
def test_the_bytes_do_not_depend_on_threads_or_boxes(recipe):
    write_bare({"weight": normal(1100, 1000)})
    for threads in (1, 3):
        succeeds("merge", write_recipe(recipe), f"out{threads}", "--threads", threads, "--random-seed", 7)
    first, second = (read_tensors(f"out{threads}")["weight"] for threads in (1, 3))
    assert torch.equal(first, second)
    box = slice(500, 600), slice(333, 777)
    assert np.array_equal(ws.merge_recipe(recipe, seed=7)["weight"].read(box), first[box])


EVERY = DETERMINISTIC | RANDOM


@pytest.mark.parametrize("case", EVERY)
def test_what_all_models_share_survives_any_method(case):
    """Scalars, zeros and frozen tensors make every length and angle degenerate."""
    shared = {"scalar": torch.tensor(2.0), "zeros": torch.zeros(3, 4), "frozen": normal(5, 6), "empty": torch.zeros(0)}
    for name, tensors in write_bare({"weight": normal(8, 16)}).items():
        write_tensors(name, tensors | shared | {"steps": torch.arange(3)})
    ws.merge_recipe(EVERY[case]).save("out")
    scale = {"linear-unnormalised": 1.1, "passthrough": 0.5, "multislerp-unnormalised": 1.2}.get(case, 1)
    result = read_tensors("out")
    assert torch.equal(result["steps"], torch.arange(3))
    for name, tensor in shared.items():
        torch.testing.assert_close(result[name], scale * tensor)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("case", EVERY)
def test_no_method_prunes_a_nan_away(case, bad):
    family = write_bare({"weight": normal(8, 16)})
    family["a"]["weight"][3, 4] = bad
    write_tensors("a", family["a"])
    assert "weight: the result holds NaN" in refused("merge", write_recipe(EVERY[case]), "out")


def test_breadcrumbs_keeps_the_largest_when_gamma_rounds_to_nothing():
    (result,) = dropped_from(torch.tensor([1.0, -4, 3, 2]), "breadcrumbs", density=0.5)
    assert result.tolist() == [0, -4, 3, 0]


def test_float64_models_are_merged_in_float64():
    family = write_bare({"weight": normal(8, 16).double() / 3})
    for case in ("ties", "slerp", "nearswap"):
        exact = reference(DETERMINISTIC[case], {model: tensors["weight"] for model, tensors in family.items()})
        np.testing.assert_allclose(ws.merge_recipe(DETERMINISTIC[case])["weight"].read(), exact, rtol=0, atol=1e-14)


def test_merge_takes_lazy_models_and_parameters_for_each():
    family = write_family()
    base, a, b = map(ws.open, ("base", "a", "b"))
    model = ws.merge("ties", [(base + 2 * (a - base), {"weight": 3}), b], base=base, parameters={"weight": 1})
    model.save("out")
    family["a"] = {name: 2 * tensor.double() - family["base"][name] for name, tensor in family["a"].items()}
    recipe = recipe_of("ties", {"a": {"weight": 3}, "b": {"weight": 1}}, "base")
    assert_matches_float64(recipe, family, read_tensors("out"))
    assert model[QUERY].shape == (16, 16) and model[NORM].dtype == np.float32


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_of("slerp", {"a": {}}, "base", t=0.1),
        recipe_of("nuslerp", {"base": {"weight": 9}, "a": {"weight": 1}}),
        recipe_of("multislerp", {"base": {"weight": 9}, "a": {"weight": 1}}),
    ],
    ids=lambda recipe: recipe["merge_method"],
)
def test_weights_count_on_a_tensor_with_a_mask(recipe):
    base = normal(8, 16)
    base[3, 4] = -math.inf
    family = write_bare({"weight": base})
    result = torch.from_numpy(ws.merge_recipe(recipe)["weight"].read())
    torch.testing.assert_close(result, 0.9 * base + 0.1 * family["a"]["weight"])


@pytest.mark.parametrize("scale", [2.0**-24, 2.0**-60])
def test_karcher_scales_with_its_inputs(scale):
    family, recipe = write_bare({"weight": normal(8, 16)}), DETERMINISTIC["karcher"]
    for name, tensors in family.items():
        write_tensors(name, {"weight": scale * tensors["weight"]})
    assert_matches_float64(
        recipe, family, {"weight": torch.from_numpy(ws.merge_recipe(recipe)["weight"].read()) / scale}
    )
