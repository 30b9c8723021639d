"""The user's own functions, tensors and merge methods."""

import importlib
import os
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import peft
import pytest
import torch

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, lora, outputs, relative_error
from support.awkward import write_model
from support.cli import refused, succeeds
from support.jobs import interrupted_at
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    WORDS,
    assert_rounded_once,
    assert_same_tensors,
    load_model,
    read_json,
    read_tensors,
    write_llama,
)
from weightsmith.engine.code_digest import digest_code
from weightsmith.operations.methods.table import METHODS
from weightsmith.tensors.graph import list_statistics

PLUG_IN = """
import numpy as np

def shrink(values):
    return {} * values

def median(name, *arrays, base, scale=1.0):
    return base + scale * shrink(np.median(arrays, 0) - base) if name not in {{"x", "y", "z"}} else base
"""


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder):
    before = dict(METHODS)
    yield [write_llama(name, seed, dtype=torch.bfloat16) for seed, name in enumerate(("base", "a", "b", "c"))]
    METHODS.clear(), METHODS.update(before), sys.modules.pop("my_methods", None)


def test_map_is_lazy_gets_whole_tensors_and_rounds_once(models):
    seen = {}

    def function(name, mean, b):
        seen[name] = mean.dtype, mean.shape
        mean *= 3  # the arrays are its own
        return torch.from_numpy(mean) - b.max()

    model = ws.map(function, ws.average("base", "a"), "b", exclude=[NORM, HEAD]) + ws.open("c") - ws.open("base")
    assert not seen
    model.save("out", sync=False)
    base, a, b, c = ({name: tensor.double() for name, tensor in tensors.items()} for tensors in models)
    assert seen == {name: (np.float32, tuple(t.shape)) for name, t in base.items() if name not in (NORM, HEAD)}
    for name, actual in load_model("out").state_dict().items():
        mean = (base[name] + a[name]) / 2
        assert_rounded_once(actual, (3 * mean - b[name].max() if name in seen else mean) + c[name] - base[name], 4)


def test_map_matches_tokens_keeps_a_delta_and_holds_nothing_after_a_read():
    plain = write_model("plain")
    write_model("reordered", words=(*WORDS[:3], *"bacde"))
    other = read_tensors("reordered")[EMBEDDING][[0, 1, 2, 4, 3, 5, 6, 7]]
    assert ws.map(lambda _, a, b: a * b, "plain", "reordered").state_dict()[EMBEDDING].equal(plain[EMBEDDING] * other)
    pruned = ws.map(lambda _, delta: delta * (delta > 0), ws.open("a") - ws.open("base"))
    assert pruned.kind == "delta" and pruned[QUERY].read().min() == 0
    assert not any(statistic.is_known for statistic in list_statistics(pruned[QUERY]))


@pytest.mark.parametrize("count", [1, 2])
def test_what_map_excludes_from_a_delta_stays_in_it(count):
    write_llama("plain")
    tuned = write_llama("tuned", 1, extra={"extra.weight": torch.ones(3)})
    delta = ws.open("tuned") - ws.open("plain")
    kept = ws.map(lambda _, *arrays: 0 * arrays[0], *[delta] * count, exclude=["*norm*", "extra*"])
    result = ws.open("plain") + kept
    np.testing.assert_allclose(result[NORM].read(), tuned[NORM], atol=1e-6)
    assert result["extra.weight"].read().tolist() == [1, 1, 1]
    assert np.array_equal(result[QUERY].read(), ws.open("plain")[QUERY].read())


@pytest.mark.parametrize(
    "function, message",
    [
        (lambda name, a: None if name == NORM else a, f"returned None for {NORM}"),
        (lambda name, a: a[:2] if name == NORM else a, rf"returned float32 \[2\] for {NORM}.*shape \[16\]"),
        (lambda name, a: a + np.nan if name == NORM else a, f"{NORM}: the result holds NaN"),
        (lambda name, a: {}[name] if name == NORM else a, f"failed on {NORM}: KeyError"),
    ],
)
def test_a_faulty_function_is_named_with_its_tensor_and_nothing_is_written(function, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        ws.map(function, "a").save("out", sync=False)
    assert not os.path.exists("out")


@pytest.mark.parametrize("tied", [False, True])
def test_from_tensors_takes_a_snapshot_of_a_module(tied):
    stored = write_llama("source", dtype=torch.bfloat16, tied=tied)
    module = load_model("source")
    snapshots = [ws.from_tensors(module.state_dict(), config=config) for config in ("source", module.config)]
    module.lm_head.weight.data.zero_()
    for number, snapshot in enumerate(snapshots):
        assert not snapshot.save(f"out{number}", sync=False).warnings
        assert_same_tensors(read_tensors(f"out{number}"), stored)
        load_model(f"out{number}")
    assert Path("out0/tokenizer.json").exists()
    assert "source" in module.config.to_dict()["_name_or_path"]
    assert "source" not in Path("out1/config.json").read_text()


def test_from_tensors_with_arrays_lazy_tensors_and_an_adapter(models):
    arrays = {"turned": np.arange(6, dtype=">f4").reshape(2, 3).T, "flag": np.array(True), "none": np.zeros((0, 2))}
    ws.from_tensors(arrays).save("out.safetensors", sync=False)
    assert {name: t.tolist() for name, t in read_tensors("out.safetensors").items()} == {
        name: array.tolist() for name, array in arrays.items()
    }
    base, ones = ws.open("base"), torch.ones(16, dtype=torch.bfloat16)
    assert not ws.from_tensors({**base, NORM: ones}, config=base).save("patched", sync=False).warnings
    assert_same_tensors(read_tensors("patched"), models[0] | {NORM: ones})
    before = outputs(load_model("base", dtype=torch.float32))
    trained = adapted(load_model("base", dtype=torch.float32), lora())
    adapter = ws.from_tensors(peft.get_peft_model_state_dict(trained), config=trained.peft_config["default"])
    ws.merge_adapter(base, adapter).load_into(module := load_model("base", dtype=torch.float32))
    assert relative_error(outputs(module), outputs(trained), before) < TOLERANCE
    for wrong in ({"x": "text"}, {"x": torch.ones(2, device="meta")}, [ones]):
        with pytest.raises(ws.WeightsmithError, match=r"x |mapping"):
            ws.from_tensors(wrong)


def test_a_registered_method_gets_its_parameters_by_model_and_layer(models):
    calls = {}

    def mine(name, *arrays, base=None, weight, gamma=1.0, steps=2, flip=False):
        calls[name] = weight, gamma, steps, flip
        return base + sum(share * (array - base) for share, array in zip(weight, arrays, strict=True))

    ws.register_method("mine", mine, per_model=["gamma"])
    given = [("a", {"weight": 0.25, "gamma": 7}), "b"]
    parameters = {"weight": [0, 1], "steps": 3, "flip": "true"}
    assert not ws.merge("mine", given, base="base", parameters=parameters).save("out", sync=False).warnings
    assert repr(calls[QUERY]) == "((0.25, 0.0), (7.0, 1.0), 3, True)"
    given = [("a", {"weight": 0.25}), "b"]
    expected = ws.merge("task_arithmetic", given, base="base", parameters={"weight": [0, 1]}).state_dict(dtype="fp32")
    for name, actual in read_tensors("out").items():
        assert_rounded_once(actual, expected[name].double(), 2)


@pytest.mark.parametrize(
    "name, function, message",
    [
        ("ties", lambda name, *arrays: 0, "own methods"),
        ("My Method", lambda name, *arrays: 0, "lower-case"),
        ("mine", lambda name, a, b, t=0.5: 0, r"after a \*"),
        ("mine", lambda name, *arrays, mode="fast": 0, "unlike mode"),
    ],
)
def test_methods_that_cannot_work_are_refused(name, function, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        ws.register_method(name, function)


def install_plug_in(monkeypatch, factor):
    Path("site/mine-1.0.dist-info").mkdir(parents=True, exist_ok=True)
    Path("site/mine-1.0.dist-info/METADATA").write_text("Name: mine\nVersion: 1.0\n")
    entries = "[weightsmith.methods]\nmedian = my_methods:median\nbroken = absent_module:f\n"
    Path("site/mine-1.0.dist-info/entry_points.txt").write_text(entries)
    Path("site/my_methods.py").write_text(PLUG_IN.format(factor))
    monkeypatch.syspath_prepend(os.path.abspath("site"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    METHODS.pop("median", None), sys.modules.pop("my_methods", None), importlib.invalidate_caches()


def test_a_method_from_an_entry_point(models, monkeypatch):
    install_plug_in(monkeypatch, 1)
    inputs = ("a", "b", "c", "--base", "base", "-o", "out", "--no-sync")
    assert "Did you mean median?" in refused("merge", *inputs, "--method", "medain")
    assert "absent_module:f, cannot be imported" in refused("merge", *inputs, "--method", "broken")
    succeeds("merge", *inputs, "--method", "median")
    for name, actual in read_tensors("out").items():
        assert_rounded_once(actual, torch.stack([model[name] for model in models[1:]]).double().median(0)[0], 2)
    assert read_json("out/weightsmith.json")["history"]["parameters"]["recipe"]["merge_method"] == "median"


@pytest.mark.parametrize("factor, notice", [(1, "resuming"), (2, "starting afresh")])
def test_resume_notices_when_a_helper_of_the_method_changes(factor, notice, monkeypatch, caplog):
    def save(output, **options):
        ws.merge("median", ["a", "b", "c"], base="base").save(output, max_shard_size=2000, threads=1, **options)

    install_plug_in(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        save("out", resume=True, progress=interrupted_at(0.5))
    install_plug_in(monkeypatch, factor)
    with caplog.at_level("INFO", "weightsmith"):
        save("out", resume=True)
    save("fresh", sync=False)
    assert notice in caplog.text
    assert_same_tensors(read_tensors("out"), read_tensors("fresh"))


def test_the_digest_follows_all_that_a_function_refers_to():
    sources = [
        "SCALE = {}\ndef f(x): return SCALE * x",
        "def f(x, scale={}): return f(x) * scale",
        "import numpy as np\nf = (lambda mask: lambda x: mask * x)(np.full(3, {}))",
        "import functools\nf = functools.partial(lambda x, y: x * y, y={})",
        "import functools\n@functools.cache\ndef g(): return {}\ndef f(x): return [g() for _ in x]",
        "class A:\n def g(self): return {}\nclass B(A):\n def __call__(self): return super().g()\nf = B()",
        "class A:\n @property\n def g(self): return {}\n def h(self): return self.g\nf = A().h",
    ]

    def digest(source):
        exec(source, namespace := {"__name__": "notebook"})
        return digest_code(namespace["f"])

    for source in sources:
        assert digest(source.format(1)) == digest(source.format(1)) != digest(source.format(2)), source
    lock = threading.Lock()
    assert digest_code(opaque := lambda: lock) != digest_code(opaque)


@pytest.mark.slow
def test_the_digest_is_the_same_in_another_process(monkeypatch):
    install_plug_in(monkeypatch, 1)
    program = "import my_methods as m, weightsmith.engine.code_digest as d; print(d.digest_code(m.median))"
    there = subprocess.run([sys.executable, "-c", program], cwd="site", capture_output=True, text=True, check=True)
    assert there.stdout.strip() == digest_code(importlib.import_module("my_methods").median)


@pytest.mark.parametrize("kind", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.array, torch.tensor])
def test_numbers_of_numpy_and_torch_are_coefficients(kind):
    a, b, half = ws.open("a"), ws.open("b"), kind(0.5)
    expected = (0.5 * a + 0.5 * b).state_dict()
    results = [
        half * a + b * half,
        (a + b) / kind(2.0),
        (a * np.int64(3) + np.int32(3) * b) / 6,
        ws.average(a, b, weights=[half, half]),
        ws.chat_vector(a, chat=b, base=a, scale=half),
    ]
    if kind is np.float32:
        results.append(ws.merge("linear", [a, b], parameters={"weight": np.full(2, half)}))
    for number, model in enumerate(results):
        model.save(f"out{number}", sync=False)
        assert_same_tensors(read_tensors(f"out{number}"), expected)


def test_a_notebook_shows_what_a_model_is_without_computing_it():
    write_llama("<b>", extra={"<script>": torch.ones(1)})
    page = ws.map(lambda *_: 1 / 0, "<b>", exclude=[EMBEDDING])._repr_html_()
    assert all(fact in page for fact in ("LlamaForCausalLM", "4,177 in float32", "map, from &lt;b&gt;", "q_proj"))
    assert "<script>" not in page and "&lt;script&gt;" in page


def test_a_function_may_reuse_the_array_that_it_returns():
    tensors, buffers = write_llama("reused"), {}

    def double(name, array):
        return np.multiply(array, 2, out=buffers.setdefault(array.shape, np.empty_like(array)))

    ws.map(double, "reused").save("out", sync=False)
    assert_same_tensors(read_tensors("out"), {name: 2 * tensor for name, tensor in tensors.items()})


def test_slips_in_python_are_explained():
    model = ws.from_tensors({"x": np.ones(2, np.float32)})
    for message, call in {
        r"put it after a \*": lambda: ws.register_method("slip", lambda name, base, *arrays: base),
        r"Put a \* before a list": lambda: ws.map(lambda name, array: array, [model, model]),
        "failed on x": lambda: ws.map(lambda name, array: (array, 1), model).state_dict(),
        "not the module": lambda: ws.from_tensors(dict(model), config=torch.nn.Linear(1, 1)),
    }.items():
        with pytest.raises(ws.WeightsmithError, match=message):
            call()
