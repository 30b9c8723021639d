"""Weights beside a model's own: projectors, voices, and the modules of sentence-transformers."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import weightsmith as ws
from support import deltas
from support.adapters import write_lora
from support.awkward import write_fp8
from support.cli import cli, refused, succeeds
from support.merging import recipe_of, write_recipe, write_tuned
from support.models import QUERY, assert_same_tensors, read_files, read_json, write_json, write_llama, write_tensors
from weightsmith.formats import folders

DENSE, PROJECTOR = "2_Dense/model.safetensors", "mm_projector.bin"
LORA = {QUERY.removesuffix(".weight"): (16, 16)}


def write_modules(folder, seed, pooling=None, width=4):
    generator = torch.Generator().manual_seed(seed)
    dense = {"linear.weight": torch.randn(width, 16, generator=generator), "linear.bias": torch.full([width], seed / 2)}
    write_tensors(f"{folder}/2_Dense", dense)
    Path(folder, "1_Pooling").mkdir(exist_ok=True)
    write_json(f"{folder}/1_Pooling/config.json", pooling or {"pooling_mode": "mean"})
    write_json(f"{folder}/2_Dense/config.json", {"in_features": 16, "out_features": width})
    write_json(f"{folder}/modules.json", [{"path": path} for path in ("", "1_Pooling", "2_Dense")])
    return dense


@pytest.fixture
def dense():
    """Three embedders. Their projectors hold the Dense weights under names that could pass for the model's own."""
    weights = {}
    for seed, name in enumerate(("base", "a", "b")):
        write_tuned(name, seed)
        weights[name] = write_modules(name, seed)
        torch.save(as_projector(weights[name]), f"{name}/{PROJECTOR}")
    return weights


def as_projector(dense):
    return {"decoder.embed_tokens.weight": dense["linear.weight"], "model.layers.9.bias": dense["linear.bias"]}


@pytest.mark.parametrize(
    ("command", "coefficients"),
    [
        (["calc", "0.25*a + 0.75*b", "a=a", "b=b"], {"a": 0.25, "b": 0.75}),
        (["chat-vector", "a", "--chat", "b", "--base", "base"], {"a": 1, "b": 1, "base": -1}),
        (["merge", "recipe.yml"], {"base": 0.3, "a": 0.2, "b": 0.5}),
    ],
)
def test_they_are_merged_like_any_other_weights(dense, command, coefficients):
    write_recipe(recipe_of("task_arithmetic", {"a": {"weight": 0.2}, "b": {"weight": 0.5}}, "base"))
    outcome = succeeds(*command, "-o", "out")
    expected = {key: sum(c * dense[name][key].double() for name, c in coefficients.items()) for key in dense["a"]}
    expected = {key: tensor.float() for key, tensor in expected.items()}
    torch.testing.assert_close(load_file(f"out/{DENSE}"), expected)
    torch.testing.assert_close(torch.load(f"out/{PROJECTOR}", weights_only=True), as_projector(expected))
    assert load_file("out/model.safetensors").keys() == load_file("a/model.safetensors").keys()
    assert "Dense" not in outcome.err and PROJECTOR not in outcome.err


def test_an_unsaved_merge_feeds_the_next_operation(dense):
    mean = (ws.open("a") + ws.open("b")) / 2
    ws.calc("2*m - b", {"m": mean, "b": "b"}).save("out")
    torch.testing.assert_close(load_file(f"out/{DENSE}"), dense["a"])
    ws.apply_delta("base", ws.make_delta("base", mean)).save("restored")
    torch.testing.assert_close(load_file(f"restored/{DENSE}")["linear.bias"], torch.full([4], 0.75))


def test_a_module_can_be_excluded(dense):
    succeeds("calc", "(a+b)/2", "a=a", "b=b", "--exclude", "2_Dense/*", "-o", "out")
    assert_same_tensors(load_file(f"out/{DENSE}"), dense["a"])


def test_modules_of_other_shapes_get_a_warning(dense):
    write_modules("b", 5, width=6)
    assert DENSE in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "out").err
    assert_same_tensors(load_file(f"out/{DENSE}"), dense["a"])


def test_pooling_is_compared_by_its_meaning(dense):
    write_modules("b", 2, {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False})
    assert "Pooling" not in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "same").err
    write_modules("b", 2, {"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True})
    assert "Pooling cls" in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "other").err


@pytest.mark.parametrize(
    "commands",
    [
        ["convert a --to hf -o out"],
        ["resize-vocab a --add-token <new> -o out"],
        ["convert a --to deepspeed -o pipeline", "convert pipeline --to hf -o out"],
        ["convert a --to paddle -o paddle", "convert paddle --to hf -o out"],
        ["delta make base a -o delta", "delta apply base delta -o out"],
        ["delta make base a --format additive -o delta", "delta apply base delta -o out"],
        ["extract-adapter a --base base --rank 2 -o lora", "merge-adapter lora --base base -o out"],
    ],
)
def test_they_survive_every_command(dense, commands):
    for command in commands:
        warnings = succeeds(*command.split()).err
        assert "Dense" not in warnings and PROJECTOR not in warnings
    before, after = read_files("a"), read_files("out")
    for name in (DENSE, PROJECTOR, "modules.json", "1_Pooling/config.json", "2_Dense/config.json"):
        assert after[name] == before[name]


def test_a_delta_needs_version_2_only_for_weights_at_the_top(dense):
    succeeds("delta", "make", "base", "a", "-o", "delta")
    path = "delta/delta.wsdelta"
    assert deltas.restore(deltas.stored("base/model.safetensors"), path, 2)[1][PROJECTOR] == read_files("a")[PROJECTOR]
    payloads, rows, index = deltas.split(path, 2)
    deltas.join(path, payloads, rows, index, 1)
    assert "not safe to write" in refused("delta", "apply", "base", "delta", "-o", "out")
    for name in ("Model.safetensors", "model-00001-of-00002.safetensors", "pytorch_model.bin", "x.bin.index.json"):
        index["files"][-1]["name"] = name
        deltas.join(path, payloads, rows, index, 2)
        assert "not safe to write" in refused("delta", "apply", "base", "delta", "-o", "out")
    Path("a", PROJECTOR).unlink()
    succeeds("delta", "make", "base", "a", "-o", "older")
    assert DENSE in [file["name"] for file in deltas.split("older/delta.wsdelta", 1)[2]["files"]]


def test_diff_compares_them(dense):
    write_tuned("b", 1)
    outcome = cli("diff", "a", "b")
    assert outcome.status == 1 and "2_Dense" in outcome.out


@pytest.mark.parametrize("weight", [1, 0.25])
def test_an_adapters_modules_win(dense, weight):
    write_lora("lora", LORA)
    trained = write_modules("lora", 7, {"pooling_mode": "lasttoken"})
    ws.merge_adapter("base", "lora", weights=[weight]).save("out")
    expected = {key: torch.lerp(dense["base"][key], trained[key], weight) for key in trained}
    torch.testing.assert_close(load_file(f"out/{DENSE}"), expected)
    assert read_json("out/1_Pooling/config.json") == {"pooling_mode": "lasttoken"}


def test_an_adapter_without_the_bases_dense_module_drops_it(dense):
    write_lora("lora", LORA)
    write_json("lora/modules.json", [{"path": ""}])
    assert not succeeds("merge-adapter", "lora", "--base", "base", "-o", "out").err
    assert not Path("out/2_Dense").exists()


def test_files_that_a_model_loads_itself_are_copied():
    write_llama("base")
    write_lora("lora", LORA)
    torch.save({"Chelsie": {"cond": torch.ones(2), "bos_token": 1}}, "base/spk_dict.pt")
    write_tensors("base", {"mtp.fc.weight": torch.ones(2, 2)}, "mtp.safetensors")
    assert not succeeds("merge-adapter", "lora", "--base", "base", "-o", "out").err
    assert all(read_files("out")[name] == read_files("base")[name] for name in ("spk_dict.pt", "mtp.safetensors"))


def test_another_copy_of_the_model_is_not_copied(monkeypatch):
    torch.save(write_llama("model"), "model/before_tuning.pt")
    monkeypatch.setattr(folders, "ALWAYS_COPIED", Path("model/before_tuning.pt").stat().st_size)
    torch.save({"other": torch.ones(50000)}, "model/native.pth")
    outcome = succeeds("convert", "model", "--to", "hf", "-o", "out")
    assert "before_tuning.pt" in outcome.out and "native.pth" in outcome.err
    assert not list(Path("out").glob("*.pt*"))


@pytest.mark.parametrize("shard_size", ["5GB", "20"])
def test_a_diffusers_component_keeps_its_file_name(shard_size):
    for value, name in enumerate("ab"):
        tensors = {key: torch.full((2, 2), float(value)) for key in ("conv_in.weight", "conv_out.weight")}
        write_tensors(name, tensors, "diffusion_pytorch_model.safetensors")
        write_json(f"{name}/config.json", {"_class_name": "UNet2DModel", "_diffusers_version": "0.30.0"})
    succeeds("calc", "(a+b)/2", "a=a", "b=b", "--max-shard-size", shard_size, "-o", "out")
    succeeds("delta", "make", "a", "b", "-o", "delta")
    succeeds("delta", "apply", "a", "delta", "-o", "restored")
    entry = "diffusion_pytorch_model.safetensors" + ("" if shard_size == "5GB" else ".index.json")
    assert Path("out", entry).exists() and Path("restored/diffusion_pytorch_model.safetensors").exists()
    assert ws.open("out")["conv_in.weight"].read().mean() == 0.5


@pytest.mark.parametrize("name", ["model_mtp.safetensors", "model-visual.safetensors", "mtp-1-of-1.safetensors"])
def test_a_file_is_judged_by_its_tensors_even_if_its_name_is_like_the_models(name):
    tensors = write_llama("base")
    write_llama("model", 1)
    write_tensors("model", {"mtp.weight": torch.ones(2)}, name)
    write_tensors("model", {QUERY: tensors[QUERY]}, "old-00001-of-00009.safetensors")
    Path("model/scheduler.py").touch()
    torch.save({"param_groups": []}, "model/optim.pt")
    assert name in succeeds("delta", "make", "base", "model", "-o", "delta").out
    succeeds("delta", "apply", "base", "delta", "-o", "out")
    assert read_files("model").keys() - read_files("out").keys() == {"old-00001-of-00009.safetensors", "optim.pt"}


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int64])
def test_codes_and_counts_are_not_averaged(dtype):
    for seed, name in enumerate("ab"):
        write_llama(name, seed)
        tensors = {"fc.weight": torch.full([2], seed + 1.0).to(dtype), "fc.weight_scale": torch.tensor(2.0 - seed)}
        write_tensors(name, tensors, "mtp.safetensors")
    assert "mtp.safetensors" in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "out").err
    assert read_files("out")["mtp.safetensors"] == read_files("a")["mtp.safetensors"]


def test_a_file_that_stays_quantised_or_was_never_downloaded_gets_a_warning():
    write_fp8("model")
    write_tensors("model", {"fc.weight": torch.ones(2).to(torch.float8_e4m3fn)}, "mtp.safetensors")
    Path("model", PROJECTOR).write_text("version https://git-lfs.github.com/spec/v1")
    warnings = succeeds("convert", "model", "--to", "hf", "-o", "out").err
    assert "mtp.safetensors" in warnings and PROJECTOR in warnings


def test_a_delta_of_calc_holds_them_whole_and_adding_it_says_so(dense):
    assert not succeeds("calc", "a - base", "a=a", "base=base", "-o", "delta").err
    assert DENSE in succeeds("calc", "b + d", "b=b", "d=delta", "-o", "out").err


def test_an_adapters_module_replaces_the_bases_in_another_container(dense):
    write_lora("lora", LORA)
    for folder in ("2_Dense", "500_steps"):
        Path("lora", folder).mkdir()
        torch.save(dense["a"], f"lora/{folder}/pytorch_model.bin")
    succeeds("merge-adapter", "lora", "--base", "base", "-o", "out")
    assert {name for name in read_files("out") if "model." in name} == {
        "model.safetensors",
        "2_Dense/pytorch_model.bin",
    }


def test_an_extracted_adapter_does_not_get_an_old_copy_of_the_models_tensors(dense):
    torch.save({QUERY: torch.zeros(16, 16)}, "a/pretrained.bin")
    succeeds("extract-adapter", "a", "--base", "base", "--rank", 2, "-o", "lora")
    assert not Path("lora/pretrained.bin").exists()
