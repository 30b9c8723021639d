"""Python values of the wrong type get a clear error, and harmless ones are accepted."""

import numpy as np
import pytest
import torch

import weightsmith as ws
from support.models import read_files, write_llama


@pytest.fixture(autouse=True)
def models(in_a_scratch_folder):
    write_llama("a", 0), write_llama("b", 1)


@pytest.mark.parametrize(
    ("wrong", "message"), [(torch.nn.Linear(1, 1), "ws.from_tensors"), (["a", "b"], r"Put a \*"), (3, "not int")]
)
def test_what_is_no_model(wrong, message):
    for call in (
        lambda: ws.open(wrong),
        lambda: ws.open("a", config=wrong),
        lambda: ws.diff("a", wrong),
        lambda: ws.verify(wrong),
        lambda: ws.average(wrong),
        lambda: ws.average("a", wrong),
        lambda: ws.merge("linear", ["a", wrong], parameters={"weight": 1}),
        lambda: ws.merge_adapter("a", wrong),
        lambda: ws.combine_adapters(wrong),
        lambda: ws.resize_vocab("a", tokenizer=wrong),
    ):
        with pytest.raises(ws.WeightsmithError, match=message):
            call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ws.edit("a", layers=1), "Expected a list, not 1"),
        (lambda: ws.edit("a", layers=[0.5]), "Expected a whole number, not 0.5"),
        (lambda: ws.average("a", "b", weights=0.5), "Expected a list, not 0.5"),
        (lambda: ws.calc("a + b", ["a", "b"]), "Expected a dict"),
        (lambda: ws.extract_adapter("a", base="b", rank="2"), "Expected a whole number, not '2'"),
    ],
)
def test_other_wrong_types(call, message):
    with pytest.raises(ws.WeightsmithError, match=message):
        call()


@pytest.mark.parametrize(
    "make",
    [
        lambda two: ws.extract_adapter("a", base="b", rank=two, exclude=None),
        lambda two: ws.resize_vocab("a", pad_to_multiple=64 * two),
        lambda two: ws.merge("dare_linear", ["a"], base="b", parameters={"weight": 1, "density": 0.5}, seed=two),
        lambda two: ws.convert("a", to="deepspeed", pp=two),
    ],
)
def test_numpys_integers_give_the_same_files(make):
    make(2).save("python/out", sync=False)
    make(np.int64(2)).save("numpy/out", sync=False)
    assert read_files("numpy/out") == read_files("python/out")
