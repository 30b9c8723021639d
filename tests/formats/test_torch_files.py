"""Files from `torch.save`, read without torch."""

import argparse
import functools
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import weightsmith as ws
from support.cli import refused, succeeds
from support.models import EMBEDDING, HEAD, assert_same_tensors, load_model, read_tensors, reshard, write_llama

COPY = ("calc", "m", "m=weights.pt", "-o", "out.safetensors")
save_legacy = functools.partial(torch.save, _use_new_zipfile_serialization=False)
both_containers = pytest.mark.parametrize("save", [torch.save, save_legacy], ids=["zip", "legacy"])


def copied(value, save=torch.save):
    save(value, "weights.pt")
    succeeds(*COPY, "--overwrite")
    return read_tensors("out.safetensors")


@both_containers
@pytest.mark.parametrize(("shards", "index"), [(1, False), (3, True), (3, False)])
def test_the_container_makes_no_difference(save, shards, index):
    tensors = write_llama("safe", dtype=torch.bfloat16)
    write_llama("pickled", dtype=torch.bfloat16)
    if shards == 1:
        os.remove("pickled/model.safetensors")
        save(tensors, "pickled/pytorch_model.bin")
    else:
        reshard("pickled", shards, "pytorch_model.bin", save, index)
    for name in ("safe", "pickled"):
        ws.open(name).save(f"{name}-copy")
    assert Path("safe-copy/model.safetensors").read_bytes() == Path("pickled-copy/model.safetensors").read_bytes()
    assert_same_tensors(read_tensors("pickled-copy"), tensors)


@both_containers
def test_views(save):
    whole = torch.arange(24.0).reshape(4, 6)
    views = {
        "whole": whole,
        "rows": whole[2:],
        "columns": whole[:, 1:3],
        "every other": whole[::2, ::3],
        "transposed": whole.T,
        "broadcast": whole[0].expand(3, 6),
        "element": whole[1, 1],
        "empty": whole[:0],
    }
    assert_same_tensors(copied(views, save), views)


@both_containers
def test_dtypes(save):
    names = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64"
    names += " uint16 float8_e4m3fn" * (save is torch.save)
    tensors = {name: torch.arange(5).to(getattr(torch, name))[1:] for name in names.split()}
    assert_same_tensors(copied(tensors, save), tensors)


@both_containers
@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_parameters_attributes_and_protocols(save, protocol):
    plain, parameter = torch.ones(2), torch.nn.Parameter(torch.ones(3))
    plain.tag = parameter.tag = "set by a trainer"
    tensors = {"plain": plain, "parameter": parameter, "bare": torch.nn.Parameter(torch.zeros(1))}
    expected = {name: tensor.detach() for name, tensor in tensors.items()}
    assert_same_tensors(copied(tensors, functools.partial(save, pickle_protocol=protocol)), expected)


@pytest.mark.parametrize("wrapper", ["state_dict", "module", "model"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_wrappers_prefixes_and_whatever_else_a_trainer_saves(wrapper, prefix):
    state = torch.nn.Linear(2, 3).state_dict()
    extras = {"args": argparse.Namespace(lr=1), "seen": {1, 2}, "numpy": np.ones(9), "rng": torch.get_rng_state()}
    saved = {wrapper: {prefix + name: tensor for name, tensor in state.items()}, **extras}
    assert_same_tensors(copied(saved), state)


@both_containers
@pytest.mark.parametrize("tied", [True, False])
def test_shared_storage_is_a_tie_if_the_config_allows(save, tied):
    tensors = write_llama("model", tied=tied)
    os.remove("model/model.safetensors")
    save(tensors | {HEAD: tensors[EMBEDDING]}, "model/pytorch_model.bin")
    ws.open("model").save("out")
    assert (HEAD in read_tensors("out")) != tied
    assert torch.equal(load_model("out").lm_head.weight, tensors[EMBEDDING])


def test_shared_storage_stands_in_for_a_name_that_another_model_leaves_out():
    one, two = torch.ones(2), torch.full((2,), 3.0)
    torch.save({"first": one, "second": one}, "a.pt")
    torch.save({"first": two}, "b.pt")
    mean = (ws.open("a.pt") + ws.open("b.pt")) / 2
    assert mean["first"].read().tolist() == mean["second"].read().tolist() == [2, 2]


class Runs:
    def __init__(self, function, argument):
        self.call = function, (argument,)

    def __reduce__(self):
        return self.call


@both_containers
@pytest.mark.parametrize("payload", [Runs(os.system, "touch ran"), Runs(exec, "open('ran', 'w')")], ids=["os", "exec"])
def test_a_pickle_that_calls_code(save, payload):
    save({"weight": torch.ones(1), "payload": payload}, "weights.pt")
    assert "Nothing was run" in refused(*COPY)


def test_an_unknown_function_is_not_called_either():
    assert copied({"weight": torch.ones(1), "payload": Runs(Path.touch, Path("ran"))}).keys() == {"weight"}
    assert not Path("ran").exists()


class Subclass(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (torch.nn.Linear(1, 1), "state_dict()"),
        ({"a": torch.ones(1), "nested": {"b": torch.ones(1)}}, "nested"),
        ({"a": torch.ones(1), "b": torch.ones(1).as_subclass(Subclass)}, "inside other objects (b)"),
        ({"a": torch.ones(1), "b": torch.eye(2).to_sparse()}, "inside other objects (b)"),
        ({"a": torch.ones(1, device="meta")}, "meta tensors"),
        ({"a": torch.ones(1, dtype=torch.complex64).conj()}, "conjugated"),
        ({"epoch": 3}, "no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_right_is_refused(value, expected):
    torch.save(value, "weights.pt")
    assert expected in refused(*COPY)


@both_containers
def test_a_truncated_file(save):
    save({"a": torch.ones(1000)}, "weights.pt")
    os.truncate("weights.pt", 3000)
    message = refused(*COPY)
    assert "cut short" in message and "3,000" in message


def rezip(change, compression=zipfile.ZIP_STORED):
    torch.save({"a": torch.ones(100)}, "original.pt")
    with zipfile.ZipFile("original.pt") as old, zipfile.ZipFile("weights.pt", "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, change.get(name.partition("/")[2], old.read(name)))


def test_zips_that_torch_did_not_write():
    rezip({})
    assert ws.open("weights.pt")["a"].read().tolist() == [1] * 100
    rezip({}, zipfile.ZIP_DEFLATED)
    assert "compressed" in refused(*COPY)
    rezip({"data/0": bytes(399)})
    assert "past the end of its storage" in refused(*COPY)
    rezip({"byteorder": b"big"})
    assert "big-endian" in refused(*COPY)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"\x80\x02" + b"(" * 100_000, "levels of nesting"),
        (b"\x80\x02}X\x01\0\0\0aN" + b"\x85" * 100_000 + b"s.", "levels of nesting"),
        (b"\x80\x02}N" + b"\x85" * 300_000 + b"Ns.", "no tensors"),  # hashing this key would overflow the stack
        (b"\x80\x04\x8e" + (2**62).to_bytes(8, "little"), "cut short"),
        (b"\x80\x02Nr\xff\xff\xff\xff.", "no tensors"),  # CPython's unpickler grows its memo to this index
        (pickle.dumps(functools.reduce(lambda x, _: [x, x], range(60), []), 2), "no tensors"),
    ],
    ids=["marks", "tuples", "deep key", "length", "memo", "doubling"],
)
def test_hostile_pickles(data, expected):
    rezip({"data.pkl": data})
    assert expected in refused(*COPY)


def test_a_huge_list_is_refused_without_being_built(monkeypatch):
    from weightsmith.formats.containers import pickles

    batches, extend = [], pickles._Machine.extend
    monkeypatch.setattr(pickles._Machine, "extend", lambda *arguments: batches.append(1) or extend(*arguments))
    batch = pickle.dumps([0] * 1000, 2)[5:-1]
    assert pickle.loads(b"\x80\2]" + batch * 3 + b".") == [0] * 3000
    rezip({"data.pkl": b"\x80\2]" + batch * 21_000 + b"."})
    assert "instructions" in refused(*COPY)
    assert len(batches) < 100


def test_a_long_list_beside_the_weights_is_no_obstacle():
    assert copied({"losses": [0.5, 7, None] * 30_000, "model": {"w": torch.ones(2)}})["w"].tolist() == [1, 1]


@pytest.mark.parametrize(("limit", "expected"), [("PICKLE_STEPS", "instructions"), ("PICKLE", "short strings")])
def test_pickle_size_limits(monkeypatch, limit, expected):
    from weightsmith import limits

    monkeypatch.setattr(limits, limit, getattr(limits, limit)._replace(most=50))
    torch.save({f"tensor {i}": torch.ones(1) for i in range(20)}, "weights.pt")
    assert expected in refused(*COPY)
