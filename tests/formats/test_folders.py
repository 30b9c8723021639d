"""Folders as people really have them."""

import json
import os
import shutil
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.cli import refused, succeeds
from support.models import (
    NORM,
    assert_same_tensors,
    edit_json,
    load_model,
    load_tokenizer,
    read_files,
    read_json,
    read_tensors,
    reshard,
    write_json,
    write_llama,
    write_tensors,
)

COPY = ("calc", "m", "m=model", "-o", "out")
WEIGHTS, INDEX = Path("model/model.safetensors"), Path("model/model.safetensors.index.json")
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 123\n"


@pytest.fixture(autouse=True)
def tensors(in_a_scratch_folder):
    return write_llama("model")


def touch(*names):
    for name in names:
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_bytes(b"contents of " + name.encode())


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (LFS_POINTER, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>403</html>", "a web page"),
        (b'{"error": "Invalid credentials"}', "JSON text"),
        (b"", "empty"),
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"anything else at all", "neither a safetensors file"),
    ],
)
def test_impostors(contents, expected):
    WEIGHTS.write_bytes(contents)
    message = refused(*COPY)
    assert str(WEIGHTS) in message and expected in message


def test_a_side_file_that_is_an_lfs_pointer():
    Path("model/tokenizer.json").write_bytes(LFS_POINTER)
    assert "git lfs pull" in refused(*COPY)


def test_a_truncated_file():
    size = WEIGHTS.stat().st_size
    os.truncate(WEIGHTS, 5000)
    message = refused(*COPY)
    assert str(WEIGHTS) in message and f"{size:,}" in message and "5,000" in message


@pytest.mark.parametrize("index", [True, False])
def test_a_missing_shard(index):
    reshard("model", 3, index=index)
    Path("model/model-00002-of-00003.safetensors").unlink()
    message = refused(*COPY)
    if index:
        assert "model-00002-of-00003.safetensors" in message
        assert f"should have {read_json(INDEX)['metadata']['total_size']:,} bytes" in message
    else:
        assert "2 of 3 shards" in message


def test_the_index_is_followed_and_the_rest_is_listed(tensors):
    reshard("model", 2)
    kept = set(os.listdir("model"))
    clutter = ["model-00003-of-00003.safetensors", "consolidated.safetensors", "pytorch_model.bin", "params.json"]
    clutter += ["pytorch_model.bin.index.json", "model.q4.gguf", "onnx/model.onnx", "original/tokenizer.model"]
    touch(*clutter)
    ignored = next(note for note in succeeds(*COPY, "--json").json["notes"] if note["text"] == "ignored in model")
    assert {name.rstrip("/") for name in ignored["names"]} == {name.split("/")[0] for name in clutter}
    assert set(os.listdir("out")) - kept == {"model.safetensors", "README.md", "weightsmith.json"}
    assert "made with weightsmith" in Path("out/README.md").read_text()
    assert_same_tensors(read_tensors("out"), tensors)


def test_an_index_beside_a_single_file(tensors):
    reshard("model", 2)
    single = write_llama("model", 9)
    assert "index was followed" in succeeds(*COPY).err
    assert_same_tensors(read_tensors("out"), tensors)
    for shard in Path("model").glob("model-*"):
        shard.unlink()
    succeeds(*COPY, "--overwrite")
    assert_same_tensors(read_tensors("out"), single)


def test_an_index_and_shards_from_different_versions():
    reshard("model", 2)
    edit_json(INDEX, weight_map=read_json(INDEX)["weight_map"] | {"gone": "model-00001-of-00002.safetensors"})
    assert "gone" in refused(*COPY)


def test_training_state_is_not_copied():
    state = ["optimizer.pt", "training_args.bin", "scheduler.pt", "rng_state_0.pth", "trainer_state.json"]
    expected = {*os.listdir("model"), "README.md", "weightsmith.json"}
    touch(*state, "all_results.json", "checkpoint-500/model.safetensors", "checkpoint-1000/model.safetensors")
    succeeds(*COPY)
    assert set(os.listdir("out")) == expected
    WEIGHTS.unlink()
    assert "checkpoint-1000, checkpoint-500" in refused(*COPY, "--overwrite")


def test_side_files_are_copied_as_bytes_and_never_run():
    touch("preprocessor_config.json", "chat_template.jinja", "tokenizer.model", "LICENSE", "LICENSE.md")
    touch("additional_chat_templates/tools.jinja")
    Path("model/modeling_own.py").write_text("open('ran', 'w')")
    edit_json("model/config.json", auto_map={"AutoModel": "modeling_own.Own"})
    succeeds(*COPY)
    before, after = read_files("model"), read_files("out")
    assert all(after[name] == before[name] for name in before if name != "model.safetensors")
    assert not Path("ran").exists()


@pytest.mark.skipif(sys.platform == "win32", reason="needs symlinks")
def test_a_hub_cache_snapshot(tensors):
    snapshot = Path("models--org--name/snapshots", "0123abcd" * 5)
    snapshot.mkdir(parents=True)
    for file in Path("model").iterdir():
        (snapshot / file.name).symlink_to(file.resolve())
    succeeds("calc", "m", f"m={snapshot}", "-o", "out")
    assert not any(path.is_symlink() for path in Path("out").iterdir())
    assert read_json("out/weightsmith.json")["history"]["inputs"]["m"] == {"name": "org/name", "commit": snapshot.name}
    WEIGHTS.unlink()
    assert "links to a file that is gone" in refused("calc", "m", f"m={snapshot}", "-o", "other")


def test_awkward_paths(tensors):
    reshard("model", 2)
    os.rename("model", "mö del [v1]=final")
    succeeds("calc", "m", "m=mö del [v1]=final", "-o", "résultat [2] 模型")
    assert_same_tensors(read_tensors("résultat [2] 模型"), tensors)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    reshard("model", 2)
    for path in Path("model").glob("*.json"):
        path.write_bytes(json.dumps(read_json(path), indent=2).replace("\n", "\r\n").encode(encoding))
    succeeds(*COPY)
    assert all(data.startswith(b"{") for name, data in read_files("out").items() if name.endswith(".json"))
    assert load_model("out").config.vocab_size == len(load_tokenizer("out"))


def test_broken_json_names_the_file_and_the_line():
    Path("model/config.json").write_text('{\n"a": 1\n"b": 2}')
    message = refused(*COPY)
    assert "config.json is not valid JSON" in message and "line 3" in message


@pytest.mark.parametrize("name", ["../outside.safetensors", "/etc/passwd", "C:\\x.safetensors", "a\\..\\..\\x"])
def test_an_index_cannot_leave_its_folder(name):
    WEIGHTS.rename("outside.safetensors")
    write_json(INDEX, {"weight_map": {NORM: name}})
    assert "outside its folder" in refused(*COPY)


def entry(start, end, shape=(2,)):
    return {"dtype": "F32", "shape": shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "overlaps"),
        ({"a": entry(8, 16)}, "unused bytes"),
        ({"a": entry(0, 8)}, "should have"),
        ({"a": entry(0, 4 * 10**9, [10**9])}, "cut short"),
        ({"a": entry(0, 16)}, "do not fit its shape"),
        ({"a": entry(-8, 0)}, "no valid offsets"),
        ({"a": entry(0, 8, [-2])}, "not a list of sizes"),
        ({"a": entry(0, 0, [0, 2**60])}, "elements in a tensor"),
        ({"a": entry(0, 4, [1] * 99)}, "axes in a tensor"),
        ({"a": {**entry(0, 8), "dtype": "F4"}}, "as F4"),
    ],
)
def test_impossible_headers(header, expected):
    text = json.dumps(header).encode()
    WEIGHTS.write_bytes(len(text).to_bytes(8, "little") + text + bytes(16))
    assert expected in refused(*COPY)


def test_a_huge_header_is_not_read():
    WEIGHTS.write_bytes((10**12).to_bytes(8, "little") + b"{}")
    assert "limit of 100,000,000 bytes" in refused(*COPY)


def test_the_tensor_count_is_limited(monkeypatch):
    from weightsmith import limits

    monkeypatch.setattr(limits, "TENSORS", limits.TENSORS._replace(most=15))
    assert "limit of 15 tensors" in refused(*COPY)
    reshard("model", 3)
    assert "limit of 15 tensors" in refused(*COPY)


def test_every_dtype_is_copied_and_read_by_the_real_library():
    names = "bool uint8 int8 int16 uint16 int32 int64 float16 bfloat16 float64 complex64 float8_e4m3fn float8_e5m2"
    tensors = {name: torch.arange(3).to(getattr(torch, name)) for name in names.split()}
    write_tensors(".", tensors, "all.safetensors")
    ws.open("all.safetensors").save("copy.safetensors")
    assert_same_tensors(read_tensors("copy.safetensors"), tensors)


def test_names_stay_text_in_the_terminal():
    write_llama("odd", 1, extra={"\x1b[2Jname\nerror: forged": torch.ones(1)})
    summary = succeeds("calc", "(a + b)/2", "a=odd", "b=model", "-o", "out").out
    assert "\\x1b[2Jname\\nerror: forged" in summary


def test_an_adapter_given_as_a_model():
    write_tensors("lora", {"base_model.model.q.lora_A.weight": torch.ones(1, 1)}, "adapter_model.safetensors")
    write_json("lora/adapter_config.json", {"peft_type": "LORA"})
    message = refused("chat-vector", "lora", "--chat", "model", "--base", "model", "-o", "out")
    assert "is an adapter" in message and "merge-adapter" in message
    shutil.copytree("lora", "model", dirs_exist_ok=True)  # transformers would apply it again if it were copied
    succeeds(*COPY)
    assert not list(Path("out").glob("adapter*"))


def test_a_record_from_a_later_release():
    write_json("model/weightsmith.json", {"format_version": 2})
    assert "Upgrade weightsmith" in refused(*COPY)


class TestWhatIsMissing:
    def test_a_mistyped_path(self):
        assert "does not exist on this machine. Did you mean model?" in refused("calc", "m", "m=./modle", "-o", "out")

    def test_offline(self):
        assert "offline mode is on" in refused("calc", "m", "m=org/absent", "-o", "out")

    @pytest.mark.parametrize(
        ("status", "code", "expected"),
        [
            (403, "GatedRepo", "is gated"),
            (404, "RepoNotFound", "neither a local path"),
            (404, "RevisionNotFound", "tag"),
        ],
    )
    def test_the_hubs_answers(self, monkeypatch, tmp_path, status, code, expected):
        from huggingface_hub import constants

        class Hub(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.send_header("X-Error-Code", code)
                self.send_header("Content-Length", "0")
                self.end_headers()

            do_HEAD = do_GET

            def log_message(self, *_):
                pass

        with HTTPServer(("127.0.0.1", 0), Hub) as server:
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
            monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
            monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
            message = refused("calc", "m", "m=org/name@v2", "-o", "out")
            server.shutdown()
        assert "org/name@v2" in message and expected in message
