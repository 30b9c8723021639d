"""Loops of hundreds of operations. Their cost is counted in calls, which no clock can blur."""

import cProfile
import pickle
import pstats

import numpy as np
import pytest
import torch

import weightsmith as ws
from support.awkward import WORDS, write_experts, write_model
from support.models import read_tensors, write_tensors
from weightsmith.tensors.stored import Stored

COUNT = 500


def average(models):
    mean = models[0]
    for n, model in enumerate(models[1:], 2):
        mean = mean * (1 - 1 / n) + model * (1 / n)
    return mean


def chain(step):
    def run(models):
        result = models[0]
        for model in models[1:]:
            result = step(result, model, models[0])
        return result

    return run


def decay(result, model, _):
    return 0.99 * result + 0.01 * model


def add_difference(result, model, first):
    return result + 0.5 * (model - first)


def calc(expression, **models):
    return ws.calc(expression, models)


# Each loop, and the same on arrays.
LOOPS = {
    "average": (average, lambda arrays: np.mean(arrays, 0)),
    "calc": (chain(lambda a, b, _: calc("0.99*a + 0.01*b", a=a, b=b)), chain(decay)),
    "calc, newest first": (chain(lambda a, b, _: calc("0.01*b + 0.99*a", a=a, b=b)), chain(decay)),
    "deltas": (chain(lambda a, b, c: calc("a + 0.5*d", a=a, d=b - c)), chain(add_difference)),
    "chat vectors": (chain(lambda a, b, c: ws.chat_vector(a, chat=b, base=c, scale=0.5)), chain(add_difference)),
}


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, arrays = tmp_path_factory.mktemp("many"), np.random.default_rng(0).standard_normal((COUNT, 8), np.float32)
    for index, array in enumerate(arrays):
        write_tensors(folder, {"w": torch.tensor(array)}, f"{index}.safetensors")
    return [ws.open(folder / f"{index}.safetensors") for index in range(COUNT)], arrays.astype(float)


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_over_many_models_takes_linear_work(many, loop, monkeypatch):
    (models, arrays), (run, reference) = many, LOOPS[loop]
    reads, fetch = [], Stored.fetch
    monkeypatch.setattr(Stored, "fetch", lambda *arguments: reads.append(1) or fetch(*arguments))

    def count_calls(count):
        with cProfile.Profile() as profile:
            result = run(models[:count])
            report = result.save(f"out{count}", sync=False)
        assert not any("coefficients" in note.text for note in report.warnings)
        return result, pstats.Stats(profile).total_calls

    count = COUNT if loop in ("average", "calc") else COUNT // 3
    count_calls(3)  # loads the kernels
    (_, few), (result, all_) = count_calls(count // 4), count_calls(count)
    assert all_ < 5 * few and len(reads) < 4 * count
    expected = pytest.approx(reference(list(arrays[:count])), abs=5e-5)
    assert read_tensors(f"out{count}")["w"].tolist() == expected
    assert pickle.loads(pickle.dumps(result))["w"].read().tolist() == expected
    assert ws.inspect(f"out{count}").record["history"]["operation"]


def test_terms_that_are_used_twice_do_not_double_the_work(many):
    (a, b, *_), (x, y, *_) = many
    for _ in range(40):
        a, b = calc("0.99*a + 0.01*b", a=a, b=b), b * 0.99 + a * 0.01
        x, y = 0.99 * x + 0.01 * y, 0.99 * y + 0.01 * x
    a.save("out")
    assert read_tensors("out")["w"].tolist() == pytest.approx(x, abs=1e-5)


def test_stored_deltas_add_up_and_leave_a_mask_alone():
    for name, value in (("base", 1.0), ("tuned", 1.5)):
        write_tensors(name, {"w": torch.tensor([value, -torch.inf])})
    (ws.open("tuned") - ws.open("base")).save("delta")
    model, delta = ws.open("base"), ws.open("delta")
    total = delta
    for _ in range(50):
        total = calc("a + b", a=total, b=delta)
        model = calc("a + 0.5*b", a=model, b=total)
    assert total["w"].read().tolist() == [25.5, 0]
    assert model["w"].read().tolist() == [1 + sum(range(2, 52)) / 4, -np.inf]


def test_long_chains_that_are_equal_cancel(many):
    first, second = (LOOPS["calc"][0](many[0]) for _ in range(2))
    difference = first - second
    assert difference.kind == "delta" and not difference["w"].read().any()


@pytest.mark.parametrize(
    ("first", "other"),
    [
        ({"tied": True}, {"tied": True}),
        ({"added": ("<new>",)}, {}),
        ({"added": ("<new>", "<shared>")}, {"added": ("<shared>",), "words": (*WORDS[:3], *WORDS[:2:-1])}),
        ({"storage": "apart"}, {"storage": "fused"}),
    ],
    ids=["tied", "grown", "reordered", "experts"],
)
def test_a_chain_does_not_pile_up_views(first, other):
    write = write_experts if "storage" in first else write_model
    write("a", "a", **first)
    write("b", "b", **other)
    result, b = ws.open("a"), ws.open("b")
    for _ in range(200):
        result = calc("0.998*a + 0.002*b", a=result, b=b)
    result.save("out")
    share = 0.998**200
    expected = ws.open("a") * share + b * (1 - share)
    for name, tensor in read_tensors("out").items():
        np.testing.assert_allclose(tensor, expected[name].read(), atol=1e-5)
