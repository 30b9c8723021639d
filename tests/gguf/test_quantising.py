"""Block types and mixes, against llama-quantize and against ggml's own decoders."""

import ctypes
import errno
import itertools
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import weightsmith as ws
from support import llama_cpp
from support.cli import refused, succeeds
from support.gguf_files import write_gguf
from support.gguf_models import IDS, compute_logits, load, measure_error, read_file, write_family
from support.llama_cpp import needs_llama_cpp
from support.models import read_files, read_tensors, write_tensors
from weightsmith.codecs.ggml import GGML_TYPES, decode, encode
from weightsmith.codecs.ggml.layouts import LAYOUTS
from weightsmith.codecs.ggml.quantisers import ENCODABLE
from weightsmith.formats.gguf.container import GgufTensor
from weightsmith.formats.gguf.mixes import MIXES
from weightsmith.tensors.stored import constant

QUANTISED = [mix for mix in MIXES if mix.startswith("Q")]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_key_value_heads": 1}


def restore(values, name, importance=None):
    return decode(encode(constant(values), GGML_TYPES[name], importance), GGML_TYPES[name])


def read_values(path):
    return {name: decode(t.data, t.type).read(dtype=np.float32) for name, t in read_file(path)[1].items()}


def read_types(path):
    return {name: tensor.type.name for name, tensor in read_file(path)[1].items()}


@needs_llama_cpp
@pytest.mark.parametrize("name", LAYOUTS)
def test_random_blocks_decode_as_in_ggml(name):
    type, generator = GGML_TYPES[name], np.random.default_rng(0)
    data = generator.integers(0, 256, (7, 3 * type.block_bytes), np.uint8)
    blocks = data.view(LAYOUTS[name].dtype)
    for field in set("dme") & set(blocks.dtype.names):
        blocks[field] = generator.uniform(*((100, 140) if field == "e" else (-2, 2)), blocks[field].shape)
    expected = np.empty((7, 3 * type.block_values), np.float32)
    library = ctypes.CDLL(str(llama_cpp.LIBRARY.with_name(llama_cpp.LIBRARY.name.replace("llama", "ggml-base"))))
    dequantise = getattr(library, f"dequantize_row_{name.lower().replace('_k', '_K')}")
    dequantise(ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(expected.ctypes.data), ctypes.c_int64(expected.size))
    np.testing.assert_allclose(decode(constant(data), type).read(dtype=np.float32), expected, 1e-6, 1e-4)


@pytest.mark.parametrize("name", ENCODABLE)
@pytest.mark.parametrize("weighted", [False, True])
def test_awkward_rows_and_any_box(name, weighted):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(9, 512)).astype(np.float32)
    values[0], values[1], values[2], values[3, ::2], values[4] = 0, 0.5, 1e-30 * values[2], 0, np.abs(values[4])
    restored = restore(values, name, generator.random(512) * (np.arange(512) > 40) if weighted else None)
    whole, type = restored.read(dtype=np.float32), GGML_TYPES[name]
    assert not whole[[0, 2]].round(20).any() and np.abs(whole[1] - 0.5).max() < 0.01
    assert measure_error(whole[5:], values[5:]) < 2.9 * 2 ** -(8 * type.block_bytes / type.block_values - 0.5) + 0.004
    assert np.array_equal(restored.read((slice(3, 7), slice(250, 300)), np.float32), whole[3:7, 250:300])


@pytest.mark.parametrize("name", ENCODABLE)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(name, bad):
    values = np.ones((3, 256), np.float32)
    values[1, 77] = bad
    with pytest.raises(ws.WeightsmithError, match="NaN"):
        encode(constant(values), GGML_TYPES[name]).read()


def write_importance(path, source, old=False):
    generator, found = np.random.default_rng(0), {}
    for name, tensor in read_file(source)[1].items():
        if name.startswith("blk.") and len(tensor.shape) > 1:
            found[name] = generator.lognormal(size=(*tensor.shape[:-2], 1, tensor.shape[-1])).astype(np.float32)
    if old:
        entries = (
            struct.pack(f"<i{len(n)}sii", len(n), n.encode(), 2, v.size) + (2 * v).tobytes() for n, v in found.items()
        )
        Path(path).write_bytes(struct.pack("<i", len(found)) + b"".join(entries))
        return found
    tensors = {}
    for name, values in found.items():
        sums = 4 * values.reshape(-1, values.shape[-1])
        for part, array in (("in_sum2", sums), ("counts", np.full((len(sums), 1), 4, np.float32))):
            tensors[f"{name}.{part}"] = GgufTensor(GGML_TYPES["F32"], constant(array))
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": ["random"],
        "imatrix.chunk_count": 1,
        "imatrix.chunk_size": 4,
    }
    write_gguf(path, metadata, tensors)
    return found


@needs_llama_cpp
@pytest.mark.parametrize("mix", QUANTISED)
@pytest.mark.parametrize("imatrix", [[], ["--imatrix", "importance.gguf"]])
def test_types_and_errors_are_those_of_llama_quantize(mix, imatrix):
    write_family("model", "llama", torch.bfloat16, **WIDE | {"intermediate_size": 32, "num_hidden_layers": 9})
    succeeds("convert", "model", "-o", "plain.gguf")
    importance = write_importance("importance.gguf", "plain.gguf")
    succeeds("convert", "model", "-o", "ours.gguf", "--quantize", mix.lower(), *imatrix)
    llama_cpp.run("llama-quantize", *imatrix, "plain.gguf", "theirs.gguf", mix, 1)
    types = read_types("ours.gguf")
    assert types == read_types("theirs.gguf")
    plain, errors = read_values("plain.gguf"), {"ours": Counter(), "theirs": Counter()}
    for side, totals in errors.items():
        for name, values in read_values(f"{side}.gguf").items():
            totals[types[name]] += float(
                np.sum((values - plain[name]) ** 2 * (importance.get(name, 1) if imatrix else 1))
            )
    assert all(errors["ours"][name] ** 0.5 <= 1.01 * error**0.5 for name, error in errors["theirs"].items()), errors


@needs_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("mixtral", WIDE | {"num_local_experts": 8, "num_hidden_layers": 1}),
        (
            "qwen2_moe",
            WIDE
            | {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256, "tie_word_embeddings": True},
        ),
        ("phi3", WIDE | {"num_hidden_layers": 3, "tie_word_embeddings": True}),
        ("gpt2", {"n_embd": 256, "n_inner": 48, "n_layer": 3}),
        ("gpt_oss", WIDE | {"intermediate_size": 32, "head_dim": 64}),
    ],
)
def test_other_families_get_llama_quantizes_types_and_run(model_type, settings):
    write_family("model", model_type, torch.float16, **settings)
    succeeds("convert", "model", "-o", "plain.gguf")
    for mix in ("Q4_K_M", "Q3_K_M", "Q2_K"):
        succeeds("convert", "model", "-o", f"{mix}.gguf", "--quantize", mix)
        llama_cpp.run("llama-quantize", "plain.gguf", "theirs.gguf", mix, 1)
        assert read_types(f"{mix}.gguf") == read_types("theirs.gguf")
    assert np.isfinite(llama_cpp.compute_logits("Q4_K_M.gguf", IDS[:3])).all()


@pytest.mark.parametrize(
    ("dtype", "flags", "stored"),
    [
        (torch.bfloat16, [], "BF16"),
        (torch.float16, [], "F16"),
        (torch.bfloat16, ["--dtype", "float32"], "F32"),
        (torch.bfloat16, ["--quantize", "f16"], "F16"),
        (torch.float32, ["--quantize", "Bf16"], "BF16"),
    ],
)
def test_matrices_keep_their_dtype_and_the_rest_is_float32(dtype, flags, stored):
    write_family("model", "mixtral", dtype)
    succeeds("convert", "model", "-o", "model.GGUF", *flags)
    types = read_types("model.GGUF")
    assert types == {name: "F32" if "norm" in name or "gate_inp" in name else stored for name in types}


def test_both_forms_of_importance_matrix_and_wrong_ones():
    write_family("model", "mixtral", **WIDE | {"num_hidden_layers": 1})
    write_family("other", "llama")
    for name in ("model", "other"):
        succeeds("convert", name, "-o", f"{name}.gguf")
    job = "convert", "model", "--quantize", "Q4_K_M", "--overwrite", "-o", "out.gguf"
    results = []
    for old in (True, False, None):
        write_importance("importance", "model.gguf", old)
        succeeds(*job, *([] if old is None else ["--imatrix", "importance"]))
        results.append(read_values("out.gguf")["blk.0.ffn_up_exps.weight"])
    assert np.array_equal(*results[:2]) and not np.array_equal(*results[1:])
    write_importance("importance", "other.gguf")
    assert "another model" in refused(*job, "--imatrix", "importance")
    for wrong in ("model.gguf", "model/config.json"):
        assert "not an importance matrix" in refused(*job, "--imatrix", wrong)
    assert "--quantize" in refused("convert", "model", "-o", "x.gguf", "--imatrix", "importance")


def test_unknown_types_and_the_wrong_kind_of_output_are_refused():
    write_family("model", "llama")
    assert "Q4_K_M" in refused("convert", "model", "-o", "x.gguf", "--quantize", "fp8")
    assert ".gguf" in refused("convert", "model", "-o", "x", "--quantize", "Q4_K_M")
    assert "--to" in refused("convert", "model", "-o", "x.gguf", "--to", "deepspeed")
    assert "is a delta" in refused("delta", "make", "model", "model", "--format", "additive", "-o", "x.gguf")


def test_a_quantised_file_keeps_its_blocks_and_a_lost_update_is_named():
    write_family("model", "llama", **WIDE)
    assert ", Q4_K_M (Q" in succeeds("convert", "model", "-o", "first.gguf", "--quantize", "q4_k_m").out
    succeeds("convert", "first.gguf", "-o", "second.gguf")
    first, second = (read_file(f"{name}.gguf")[1] for name in ("first", "second"))
    assert all(np.array_equal(first[name].data.read(), second[name].data.read()) for name in first)
    succeeds("convert", "first.gguf", "-o", "back", "--dtype", "float32")
    assert 0 < measure_error(compute_logits(load("back")), compute_logits(load("model"))) < 0.9
    write_tensors("back", {name: t + 2e-4 * torch.randn_like(t) for name, t in read_tensors("model").items()})
    job = "calc", "q + tuned - base", "tuned=back", "base=model", "--quantize"
    assert "of the update survived" in succeeds(*job, "Q4_K_M", "q=first.gguf", "-o", "lost.gguf").err
    succeeds("calc", "q + tuned - base", "tuned=back", "base=model", "q=first.gguf", "-o", "near", "--dtype", "float32")
    blended = ws.merge("slerp", ["first.gguf", "near"], base="first.gguf", parameters={"t": 0.5})
    assert "of the update survived" in blended.save("slerp.gguf", quantize="Q4_K_M").warnings[-1].text
    succeeds("convert", "first.gguf", "-o", "wide.gguf", "--dtype", "bfloat16")
    assert set(read_types("wide.gguf").values()) == {"BF16", "F32"}
    assert "survived, since" not in succeeds(*job, "Q4_K_M", "q=model", "-o", "kept.gguf").err


def test_split_files_appear_together_and_open_as_one():
    write_family("model", "llama")
    job = "convert", "model", "-o", "out/m.gguf", "--max-shard-size", "150kB"
    report = succeeds(*job, "--json").json
    names = sorted(path.name for path in Path("out").iterdir())
    assert names == list(report["files"]) and len(names) > 2 and report["output"] == f"out/{names[0]}"
    assert not any(one.distance.changed for one in ws.diff("model", "out").tensors.values())
    Path("out", names[0]).unlink()
    assert f"{names[1]} exists" in refused(*job)
    succeeds(*job, "--overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == names
    assert names[0] in succeeds(*job[:4], "--dry-run").err
    assert "is the input" in refused("convert", f"out/{names[1]}", *job[2:], "--overwrite")


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_move_leaves_the_old_splits_and_keeps_the_new(monkeypatch, failing):
    write_family("model", "llama")
    job = "convert", "model", "-o", "out/m.gguf", "--max-shard-size", "150kB", "--overwrite"
    succeeds("calc", "2*a", "a=model", *job[2:])
    old, replace, moves = read_files("out"), Path.replace, itertools.count()

    def move(path, target):
        if "attempts" not in path.parts and next(moves) == failing:
            raise OSError(errno.EIO, "Input/output error")
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", move)
    assert "The finished result is kept" in refused(*job)
    assert {path.name: path.read_bytes() for path in Path("out").glob("*.gguf")} == old
    assert "resuming" in succeeds(*job, "--resume").err
    assert not any(one.distance.changed for one in ws.diff("model", "out").tensors.values())


def test_a_merge_that_changes_nothing_is_still_refused():
    write_family("model", "llama")
    assert "Nothing would change" in refused(
        "chat-vector", "model", "--chat", "model", "--base", "model", "-o", "x.gguf"
    )
