"""Every file and tensor of every input is in the output, or in the ledger with a rule."""

import json
import os
import random
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import weightsmith as ws
from support.adapters import write_lora
from support.cli import cli, refused, succeeds
from support.merging import recipe_of, write_recipe, write_tuned
from support.models import NORM, QUERY, edit_json, read_files, read_json, read_tensors, write_llama, write_tensors

COPY = ("convert", "model", "--to", "hf", "-o", "out")
HUB_TOKEN = "hf_" + "aB3" * 11 + "x"
needs_posix = pytest.mark.skipif(sys.platform == "win32", reason="needs links, pipes and colons in names")

# Each command, and the inputs that it reads.
COMMANDS = {
    "calc": ("calc (a+b)/2 a=a b=b", "a b"),
    "calc of a delta": ("calc a-base a=a base=base", "a base"),
    "chat-vector": ("chat-vector a --chat b --base base", "a b base"),
    "merge": ("merge ties.yml", "a b base"),
    "merge of slices": ("merge slices.yml", "a b"),
    "merge-adapter": ("merge-adapter lora --base base", "lora base"),
    "extract-adapter": ("extract-adapter a --base base --rank 2", "a base"),
    "resize-vocab": ("resize-vocab a --add-token <new>", "a"),
    "delta make": ("delta make base a", "a base"),
    "additive delta make": ("delta make base a --format additive", "a base"),
    "delta apply": ("delta apply base exact", "base exact"),
    "additive delta apply": ("delta apply base additive", "base additive"),
    "convert": ("convert a --to hf", "a"),
    "convert to DeepSpeed": ("convert a --to deepspeed --pp 2 --tp 2", "a"),
    "convert from DeepSpeed": ("convert pipeline --to hf", "pipeline"),
    "convert to Paddle": ("convert a --to paddle", "a"),
}
STEMS = ("notes", "head", "LICENSE", "optimizer", "hf_token", "données", "model-old", ".hidden", "a b")
SUFFIXES = ("", ".json", ".txt", ".md", ".yaml", ".npy", ".py", ".bin", ".pt", ".safetensors", ".gguf", ".xyz")
FOLDERS = ("", "", "", "2_Dense/", "checkpoint-5/", "vision/", "a/b/", "a/b/c/d/", ".cache/")


@pytest.fixture
def model():
    return write_llama("model")


def find_fates(report, source):
    entries = [entry for entry in report["ledger"] if source in entry["inputs"]]
    return {name: entry for entry in entries for name in (*entry["files"], *entry["tensors"])}


def list_warned(report):
    return {name for note in report["notes"] if note["warning"] for name in note["names"]}


def write_file(path, draw):
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = {"extra.weight": torch.full((2, 2), draw.random())}
    if path.suffix == ".safetensors":
        write_tensors(path.parent, tensors, path.name)
    elif path.suffix in (".bin", ".pt"):
        with path.open("wb") as file:
            torch.save(tensors if draw.random() < 0.7 else {"voice": tensors}, file)
    else:
        path.write_text(json.dumps({"value": draw.random()}))


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("ledger"))
        for seed, name in enumerate(("base", "a", "b")):
            write_tuned(name, seed)
        write_lora("lora", {QUERY.removesuffix(".weight"): (16, 16)})
        write_recipe(recipe_of("ties", {"a": {}, "b": {}}, "base", weight=0.5, density=0.5), "ties.yml")
        slices = [{"sources": [{"model": name, "layer_range": span}]} for name, span in (("a", [0, 1]), ("b", [2, 3]))]
        write_recipe({"merge_method": "passthrough", "slices": slices}, "slices.yml")
        succeeds("delta", "make", "base", "a", "-o", "exact")
        succeeds("delta", "make", "base", "a", "--format", "additive", "-o", "additive")
        succeeds("convert", "a", "--to", "deepspeed", "-o", "pipeline")
    return folder


@pytest.mark.parametrize("command", COMMANDS)
def test_clean_inputs_have_a_fate_for_everything_and_no_alarm(command, inputs):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    arguments, sources = map(str.split, COMMANDS[command])
    report = succeeds(*arguments, "-o", "out", "--json").json
    assert not any(note["text"].startswith("left out of") for note in report["notes"])
    assert read_json("out/weightsmith.json")["ledger"] == report["ledger"]
    for source in sources:
        named, files, tensors = find_fates(report, source).keys(), read_files(source).keys(), ws.open(source).keys()
        assert files <= named
        # A pipeline's tensors go by their layers' numbers.
        assert len(named - files) == len(tensors) if source == "pipeline" else named - files == tensors


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("command", COMMANDS)
def test_whatever_is_added_to_an_input_is_in_the_output_or_left_out_by_a_rule(command, seed, inputs):
    shutil.copytree(inputs, ".", dirs_exist_ok=True)
    draw, (arguments, sources) = random.Random(f"{command}{seed}"), map(str.split, COMMANDS[command])
    names = [draw.choice(FOLDERS) + draw.choice(STEMS) + draw.choice(SUFFIXES) for _ in range(12)]
    files = {source: draw.sample(names, 8) for source in sources}
    for source in sources:
        for name in files[source]:
            write_file(Path(source, name), draw)
    tensors = {source: f"added_to_{source}.weight" for source in sources if seed % 2 and source in ("a", "b", "base")}
    for source, name in tensors.items():
        stored = load_file(f"{source}/model.safetensors")
        write_tensors(source, stored | {name: torch.full((3, 2), draw.random())})
    outcome = cli(*arguments, "-o", "out", "--json")
    if outcome.status:  # a refusal loses nothing, but has to name the cause
        assert any(name in outcome.err for name in tensors.values()), outcome.err
        return
    if command == "delta make":
        succeeds("delta", "apply", "base", "out", "-o", "restored")
    output = "restored" if command == "delta make" else "out"
    report, written = outcome.json, read_files(output)
    for source in sources:
        fates = find_fates(report, source)
        for name in files[source]:
            entry = fates.get(name) or next(fates[key] for key in fates if key[-1] == "/" and name.startswith(key))
            is_copied = written.get(name) == Path(source, name).read_bytes()
            assert is_copied == (entry["fate"] == "copied"), (name, entry)
            assert name in written or (entry["fate"] == "left out" and entry["rule"]), (name, entry)
        if name := tensors.get(source):
            is_written = any(key.endswith(name) for key in ws.open(output))
            assert is_written == (fates[name]["fate"] != "left out"), fates[name]
            assert is_written or fates[name]["rule"]


def test_the_fates_of_a_merge():
    write_llama("a", 1, extra={"only.weight": torch.ones(2)})
    write_llama("b", 2, config={"pad_token_id": 0})
    Path("b/README.md").touch()
    report = succeeds("calc", "(a+b)/2", "a=a", "b=b", "--exclude", NORM, "--dtype", "fp16", "-o", "out", "--json").json
    a, b = ({name: entry["fate"] for name, entry in find_fates(report, source).items()} for source in "ab")
    assert (a[QUERY], a["config.json"], a["tokenizer.json"]) == ("computed", "computed", "copied")
    assert (b[QUERY], b["README.md"]) == ("computed", "left out")
    assert b[NORM] == b["config.json"] == b["tokenizer.json"] == "taken from another input"
    assert "excluded" in find_fates(report, "b")[NORM]["rule"]
    report = succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "other", "--dry-run", "--json").json
    assert find_fates(report, "a")["only.weight"]["fate"] == "copied"


def test_a_tensor_that_an_operation_forgets_gets_a_warning(model, monkeypatch):
    from dataclasses import replace

    from weightsmith.api import conversion

    def forget(checkpoint):
        return replace(checkpoint, tensors={name: t for name, t in checkpoint.tensors.items() if name != QUERY})

    monkeypatch.setattr(conversion, "_as_huggingface", forget)
    assert f"left out of model (the result does not use them): {QUERY}" in succeeds(*COPY).err


def test_a_rule_is_found_under_the_name_that_a_tensor_was_given():
    write_llama("a", 1)
    write_tensors("b", {f"_orig_mod.{name}": tensor for name, tensor in write_llama("b", 2).items()})
    report = succeeds("calc", "(a+b)/2", "a=a", "b=b", "--exclude", NORM, "-o", "out", "--json").json
    assert "excluded" in find_fates(report, "b")[f"_orig_mod.{NORM}"]["rule"]


def test_one_file_has_the_ledger_in_its_header(model):
    write_tensors("model", {"a": torch.ones(1)}, "mtp.safetensors")
    assert "mtp.safetensors" in succeeds("calc", "m", "m=model", "-o", "out.safetensors").err
    with safe_open("out.safetensors", "pt") as file:
        fates = find_fates(json.loads(file.metadata()["weightsmith"]), "model")
    assert (fates[QUERY]["fate"], fates["config.json"]["fate"]) == ("copied", "left out")


def test_the_licence_of_another_input_is_named_unless_it_is_the_same():
    for seed, name in enumerate("abc"):
        write_llama(name, seed)
        Path(name, "LICENSE").write_text("other terms" if name == "c" else "terms")
    assert "LICENSE" not in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "same").text
    assert "LICENSE" in succeeds("calc", "(a+c)/2", "a=a", "c=c", "-o", "other").out
    Path("a/LICENSE").unlink()
    assert "LICENSE" in succeeds("calc", "(a+b)/2", "a=a", "b=b", "-o", "none").out


def test_unknown_files_get_a_warning_and_known_ones_do_not(model):
    unknown = {"codebook.npy", "settings.yaml", "speech/model.safetensors", "a/b/c/"}
    known = {"README.md", "loss.png", "runs/x/events.out.tfevents.1", "onnx/model.onnx", ".git/HEAD", "optimizer.pt"}
    for name in unknown | known:
        write_file(Path("model", name, "x" if name.endswith("/") else ""), random.Random(0))
    assert list_warned(succeeds(*COPY, "--json").json) == unknown


def test_a_subfolder_of_many_files_is_named_once(model):
    Path("model/data").mkdir()
    for number in range(150):
        Path(f"model/data/{number}.arrow").touch()
    assert list_warned(succeeds(*COPY, "--json").json) == {"data/"}


def test_private_files_stay_behind(model):
    private = {"hf_token.txt": "x", "service-account.json": "{}", "API_KEY.txt": "x", "secrets.py": "", "id_rsa": ""}
    private |= {"project-1234.json": '{"private_key": "-----BEGIN PRIVATE KEY-----"}', "train.py": f"t='{HUB_TOKEN}'"}
    harmless = {"tokens.txt": "a", "added_tokens.json": "{}", "keywords.txt": "a", "modeling_secret.py": ""}
    for name, text in (private | harmless | {".env": f"HF_TOKEN={HUB_TOKEN}"}).items():
        Path("model", name).write_text(text)
    Path("model/notes.txt").write_text(HUB_TOKEN, encoding="utf-16")
    report, written = succeeds(*COPY, "--json").json, read_files("out")
    assert list_warned(report) == {*private, "notes.txt"}
    assert find_fates(report, "model")[".env"]["fate"] == "left out"
    assert harmless.keys() <= written.keys() and written.keys().isdisjoint({*private, ".env", "notes.txt"})
    assert not any(HUB_TOKEN.encode() in data for data in written.values())


def test_a_token_in_a_file_that_loaders_need_gets_a_warning(model):
    edit_json("model/tokenizer_config.json", token=HUB_TOKEN)
    outcome = succeeds(*COPY)
    assert "tokenizer_config.json" in outcome.err and HUB_TOKEN not in outcome.text
    assert Path("out/tokenizer_config.json").exists()


@needs_posix
def test_links_that_lead_outside_are_not_followed(model):
    Path("home").mkdir()
    for name in ("LICENSE", "diary.json"):
        Path("home", name).write_text("{}")
    Path("model/tokenizer.json").rename("home/tokenizer.json")
    links = {"LICENSE": "../home/LICENSE", "processor_config.json": "../home/diary.json", "1_Pooling": "../home"}
    for name, target in (links | {"NOTICE": "config.json", "tokenizer.json": "../home/tokenizer.json"}).items():
        Path("model", name).symlink_to(target)
    assert list_warned(succeeds(*COPY, "--json").json) >= {"LICENSE", "processor_config.json", "1_Pooling/diary.json"}
    written = read_files("out").keys()
    assert {"NOTICE", "tokenizer.json"} <= written and not any(name.startswith(tuple(links)) for name in written)


@needs_posix
def test_a_folder_of_links_into_a_store_keeps_what_loaders_need(model):
    Path("store").mkdir()
    before = read_files("model")
    for number, name in enumerate(before):
        Path("model", name).symlink_to(Path("model", name).rename(f"store/{number}").resolve())
    assert not succeeds(*COPY).err
    assert before.keys() < read_files("out").keys()


@needs_posix
@pytest.mark.parametrize("place", ["cache/blobs/ab/{number}", "original/{name}"])
def test_links_into_a_hub_cache_or_to_the_real_folder_are_followed(model, place):
    Path("cache/models--org--name").mkdir(parents=True)
    Path("model/LICENSE").write_text("terms")
    before = read_files("model")
    for number, name in enumerate(before):
        (target := Path(place.format(number=number, name=name))).parent.mkdir(parents=True, exist_ok=True)
        Path("model", name).symlink_to(Path("model", name).rename(target).resolve())
    assert not succeeds(*COPY).err
    assert before.keys() < read_files("out").keys()


@needs_posix
def test_streams_and_pipes_are_left(model):
    Path("model/LICENSE:Zone.Identifier").write_text("[ZoneTransfer]")
    for name in ("log.txt", "extra.bin"):
        os.mkfifo(Path("model", name))
    fates = find_fates(succeeds(*COPY, "--json").json, "model")
    assert {fates[name]["fate"] for name in ("LICENSE:Zone.Identifier", "log.txt", "extra.bin")} == {"left out"}
    assert "is a pipe" in refused("inspect", "model/extra.bin")


def test_entries_of_a_pickle_that_may_hold_weights_get_a_warning(model):
    Path("model/model.safetensors").unlink()
    state = model | {"codebook": np.ones(3), "temperature": 0.5, "version": "1"}
    saved = {"state_dict": state, "ema": model, "optimizer": {"state": model}, "epoch": 3}
    torch.save(saved, "model/pytorch_model.bin")
    report = succeeds(*COPY, "--json").json
    assert list_warned(report) == {"codebook", "temperature", "ema"}
    assert {find_fates(report, "model")[name]["fate"] for name in ("epoch", "version", "ema")} == {"left out"}
    assert read_tensors("out").keys() == model.keys()
