"""Against a Hub that signs its addresses strictly, limits its callers, and is sometimes wrong or away."""

import itertools
import json
import os
import re
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import yaml
from packaging.requirements import Requirement

import weightsmith as ws
from support.arrays import QUERY, assert_holds, write_adapter, write_model
from support.cli import refused, succeeds
from support.hub import COMMIT, serving
from weightsmith.storage import prefetch

COPY = "convert", "org/model", "-o", "out"


@pytest.fixture(autouse=True)
def model(hub, monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE", 8192)
    return write_model("model", inner=1024)


def go_offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


def test_a_file_is_resolved_once_though_signatures_are_bound_to_a_range(hub, model):
    hub.faults = itertools.cycle([None, None, None, 503, None, None, None, "drop"])
    succeeds(*COPY, "--stream")
    assert_holds("out", model)
    assert len(hub.ranges) > 40 and hub.count_resolves() == 1


def test_it_is_resolved_again_once_each_time_the_address_expires(hub, model):
    def expire_twice():
        for request in itertools.count():
            if request in (10, 40):
                hub.epoch += 1
            yield None

    hub.faults = expire_twice()
    succeeds(*COPY, "--stream")
    assert_holds("out", model)
    assert hub.epoch == 2 and hub.count_resolves() == 3


def test_a_mirror_that_redirects_to_the_hub_is_followed_once_too(hub, model):
    opened = ws.open("org/model", stream=True)
    with serving(hub.root) as origin:
        hub.epoch += 1
        hub.statuses["resolve"] = itertools.repeat(308)
        hub.fault_headers = {"Location": f"{origin.url}/org/model/resolve/{COMMIT}/model.safetensors"}
        opened.save("out")
        assert origin.count_resolves() == 1 and {token for _, token in origin.requests} == {None}
    assert_holds("out", model)


@pytest.mark.parametrize("fault", ["whole file", "whole file, chunked"])
def test_a_reply_longer_than_its_range_is_never_taken_for_it(hub, model, fault):
    hub.faults = itertools.chain([None], itertools.repeat(fault))
    assert "length of the server's answer" in refused(*COPY, "--stream")
    hub.faults = itertools.chain([None], [fault] * 5, itertools.repeat("chunked"))
    succeeds(*COPY, "--stream")
    assert_holds("out", model)


@pytest.mark.parametrize(
    ("status", "headers", "least"),
    [(429, {"RateLimit": '"api";r=0;t=200'}, 200), (503, {"Retry-After": 70}, 70), (503, {}, 0.25)],
)
def test_a_busy_api_is_given_the_time_that_it_asks_for(hub, model, pauses, status, headers, least):
    hub.statuses["api"], hub.fault_headers = iter([status] * 7), headers
    outcome = succeeds(*COPY)
    assert_holds("out", model)
    assert len(pauses) == 7 and least <= min(pauses) <= least + 1 and f"status {status}" in outcome.err


def test_a_busy_resolver_is_waited_for_too(hub, model, pauses):
    opened = ws.open("org/model", stream=True)
    hub.epoch += 1
    hub.statuses["resolve"], hub.fault_headers = iter([429]), {"RateLimit": '"resolvers";r=0;t=99'}
    assert (opened[QUERY].read() == model[QUERY]).all() and max(pauses) == 100


def test_a_download_outlasts_a_busy_spell(hub, model, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)  # the client's own few retries
    hub.statuses["resolve"] = iter([503] * 8)
    succeeds(*COPY)
    assert_holds("out", model)


def test_a_hub_that_stays_busy_gives_a_clear_error(hub):
    hub.statuses["api"] = itertools.repeat(429)
    assert "status 429. Try again later" in refused(*COPY)


@pytest.mark.parametrize("status", [429, 503])
def test_a_cached_model_opens_while_the_hub_is_busy(hub, model, pauses, status):
    ws.open("org/model")
    hub.statuses = {"api": itertools.repeat(status), "resolve": itertools.repeat(status)}
    hub.fault_headers = {"Retry-After": 200}
    assert "only the cached files" in succeeds(*COPY).err
    assert_holds("out", model)
    assert not pauses


@pytest.mark.parametrize("patterns", [["*.json"], ["config.json", "*.safetensors"]])
def test_a_partly_cached_model_waits_for_the_hub(hub, model, pauses, patterns):
    huggingface_hub.snapshot_download("org/model", allow_patterns=patterns)
    hub.statuses["api"], hub.fault_headers = iter([429]), {"Retry-After": 200}
    succeeds(*COPY)
    assert_holds("out", model)
    assert pauses == [200] and Path("out/tokenizer.json").exists()


def test_offline_a_download_that_left_out_other_formats_opens(hub, model, monkeypatch):
    os.mkdir("model/onnx")
    shutil.copy("model/config.json", "model/onnx")
    huggingface_hub.snapshot_download("org/model", ignore_patterns=["onnx/*"])
    go_offline(monkeypatch)
    hub.requests.clear()
    succeeds(*COPY)
    assert_holds("out", model)
    assert not hub.requests


def test_what_we_cached_opens_offline_here_and_in_the_hubs_client(hub, monkeypatch):
    inner = write_model("model/run/epoch/2/best", 1)
    for location in ("org/model@v1", "org/model/run/epoch/2/best"):
        ws.open(location)
    go_offline(monkeypatch)
    assert COMMIT in huggingface_hub.hf_hub_download("org/model", "model.safetensors", revision="v1")
    for location in ("org/model/run/epoch/2/best", f"org/model/run/epoch/2/best/model.safetensors@{COMMIT}"):
        assert (ws.open(location)[QUERY].read() == inner[QUERY]).all()


@pytest.mark.parametrize(
    ("location", "folder", "revision"),
    [
        ("org/model/checkpoint-5", "checkpoint-5", "main"),
        ("org/model/checkpoint-5/@refs/pr/1", "checkpoint-5", "refs/pr/1"),
        ("https://huggingface.co/org/model", "", "main"),
        ("huggingface.co/org/model/?library=transformers", "", "main"),
        ("https://hf.co/org/model/tree/v1#files", "", "v1"),
        ("https://huggingface.co/org/model/tree/refs%2Fpr%2F1/checkpoint-5", "checkpoint-5", "refs/pr/1"),
        ("https://huggingface.co/org/model/blob/refs/pr/1/checkpoint-5/model.safetensors", "checkpoint-5", "refs/pr/1"),
        ("{endpoint}/org/model/resolve/main/model.safetensors?download=true", "", "main"),
    ],
)
@pytest.mark.parametrize("options", [[], ["--stream"]])
def test_subfolders_and_pasted_addresses(hub, model, location, folder, revision, options):
    """Whatever host an address names, the requests go to the endpoint: the server on loopback."""
    inner = write_model("model/checkpoint-5", 1)
    hub.revisions = {revision}
    succeeds("convert", location.format(endpoint=hub.url), "-o", "out", *options)
    assert_holds("out", inner if folder else model)
    assert Path("out/config.json").read_bytes() == Path("model", folder, "config.json").read_bytes()


def test_a_subfolder_is_named_in_the_record_and_its_repository_in_the_card():
    write_model("model/last", 1, inner=1024)
    models = [{"model": name, "parameters": {"weight": 1}} for name in ("org/model", "org/model/last")]
    Path("recipe.yml").write_text(json.dumps({"merge_method": "linear", "models": models}))
    succeeds("merge", "recipe.yml", "-o", "out")
    assert '"name": "org/model/last"' in Path("out/weightsmith.json").read_text()
    assert yaml.safe_load(Path("out/README.md").read_text().split("---")[1])["base_model"] == ["org/model"]


@pytest.mark.parametrize(
    ("location", "message", "asks_hub"),
    [
        ("org/model/absent", "org/model has no absent", True),
        ("org/model/../model", "does not exist on this machine", False),
        ("org/model@../../x", "does not exist on this machine", False),
        ("runs/first/checkpoint-6", "Did you mean", False),
        ("https://huggingface.co/datasets/org/data", "not the address of a model", False),
        ("https://example.invalid/org/model", "Give a path, a Hub id", False),
    ],
)
def test_locations_that_name_no_model(hub, location, message, asks_hub):
    os.makedirs("runs/first/checkpoint-5")
    assert message in refused("convert", location, "-o", "out")
    assert bool(hub.requests) == asks_hub


def test_unsloths_mark_is_not_taken_for_a_revision(model):
    update = write_adapter("lora", base_model_name_or_path="org/model", revision="unsloth")
    assert "default branch" in succeeds("merge-adapter", "lora", "-o", "out").out
    assert_holds("out", model | {QUERY: model[QUERY] + update}, 1e-6)
    write_adapter("lora", base_model_name_or_path="org/model", revision="deleted")
    assert "no such branch" in refused("merge-adapter", "lora", "-o", "other")


def test_no_truststore_is_allowed_whose_overlapping_handshakes_can_skip_the_certificate_checks(request):
    """The fault shows only on macOS and Windows, so this checks the requirement itself."""
    (requirement,) = re.findall(r'"(truststore[^"]*)"', (request.config.rootpath / "pyproject.toml").read_text())
    assert "0.10.4" not in Requirement(requirement).specifier
