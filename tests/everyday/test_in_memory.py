"""`state_dict` and `load_into`, against what transformers loads from the saved model."""

import pytest
import torch
import transformers

import weightsmith as ws
from support.architectures import tiny_model
from support.awkward import write_experts, write_fp8, write_model
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    assert_rounded_once,
    assert_same_tensors,
    load_model,
    write_llama,
)


def blank(module):
    for tensor in module.parameters():
        tensor.data.fill_(7)
    return module


@pytest.mark.parametrize(
    "write",
    [
        write_model,
        lambda *where: write_model(*where, tied=True, dtype=torch.bfloat16),
        lambda *where: write_experts(*where, "mixtral"),
        write_fp8,
    ],
    ids=["plain", "tied", "mixtral", "fp8"],
)
def test_both_give_what_transformers_loads_from_the_saved_model(write):
    write("a", "a"), write("b", "b")
    model = 0.3 * ws.open("a") + 0.7 * ws.open("b")
    model.save("saved", sync=False)
    expected = load_model("saved").state_dict()
    assert_same_tensors(model.state_dict(), expected)
    model.load_into(module := blank(load_model("saved")))
    assert_same_tensors(module.state_dict(), expected)


@pytest.mark.parametrize("kind, model_type", [("AutoModelForImageTextToText", "llava"), ("AutoModel", "gpt2")])
def test_names_that_differ_in_memory(kind, model_type):
    module = tiny_model(model_type, kind)
    module.save_pretrained("saved")
    expected = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    assert_same_tensors(ws.open("saved").state_dict(), expected)
    ws.open("saved").load_into(blank(module))
    assert_same_tensors(module.state_dict(), expected)


def test_values_are_rounded_once_to_the_dtype_of_the_module():
    a, b = write_llama("a", dtype=torch.bfloat16), write_llama("b", 1, dtype=torch.bfloat16)
    model, exact = 0.3 * ws.open("a") + 0.7 * ws.open("b"), 0.3 * a[QUERY].double() + 0.7 * b[QUERY].double()
    with torch.inference_mode():
        model.load_into(module := load_model("a", dtype=torch.float32))
    assert_rounded_once(module.state_dict()[QUERY], exact)
    assert_same_tensors(model.state_dict(dtype=torch.float32), module.state_dict())


def test_a_subset_leaves_the_rest_alone_and_a_tied_name_serves_for_both():
    a, b = write_llama("a", tied=True), write_llama("b", 1, tied=True)
    ws.open("b").load_into(module := load_model("a"), names=[QUERY, HEAD])
    changed = {QUERY: b[QUERY], EMBEDDING: b[EMBEDDING], HEAD: b[EMBEDDING]}
    assert_same_tensors(module.state_dict(), a | changed)
    state = ws.open("b").state_dict()
    assert state[HEAD] is state[EMBEDDING]


def test_a_wrapped_or_bare_module():
    write_llama("a", tied=True)
    expected = write_llama("b", 1, tied=True)[QUERY]
    wrapper = torch.nn.ModuleDict({"module": load_model("a")})
    ws.open("b").load_into(wrapper)
    ws.open("b").load_into(bare := load_model("a").model)
    assert wrapper.state_dict()[f"module.{QUERY}"].equal(expected)
    assert bare.layers[0].self_attn.q_proj.weight.equal(expected)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"tied": False}, f"ties these, and in the model they differ: {EMBEDDING} = {HEAD}"),
        ({"layers": 3}, "no place for these.*model.layers.2"),
        ({"extra": {NORM: None}}, f"lacks these: {NORM}"),
        ({"rows": 12}, r"\[12, 16\] where the module has \[8, 16\]"),
    ],
)
def test_a_model_that_does_not_fit_is_refused_before_anything_is_loaded(options, message):
    before = write_llama("a", tied=True)
    write_llama("b", 1, **{"tied": True} | options)
    module = load_model("a")
    with pytest.raises(ws.WeightsmithError, match=message):
        ws.open("b").load_into(module)
    assert module.state_dict()[QUERY].equal(before[QUERY])


def test_unknown_names_and_modules_without_values_are_refused():
    write_llama("a")
    with pytest.raises(ws.WeightsmithError, match="has no typo"):
        ws.open("a").load_into(load_model("a"), names=["typo"])
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("a"))
    with pytest.raises(ws.WeightsmithError, match="meta device"):
        ws.open("a").load_into(empty)
