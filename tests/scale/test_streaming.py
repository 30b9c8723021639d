import functools
import itertools
import random
import threading
import time
from contextlib import closing
from email.utils import formatdate
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from hypothesis import given, settings
from hypothesis import strategies as st

import weightsmith as ws
from support import SMOL_BASE, SMOL_CHAT
from support.cli import refused, succeeds
from support.hub import serving
from support.jobs import interrupted_at, job, plain_result, save, without_record
from support.models import QUERY, assert_same_tensors, read_files, read_tensors, reshard
from weightsmith.storage import prefetch, ranges, retries
from weightsmith.storage.remote import OPENING, RemoteFile
from weightsmith.storage.source import memory_file
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.stored import Stored
from weightsmith.tensors.sums import sum_weighted
from weightsmith.tensors.views import concatenate, narrow, reshape

STREAM = *job("org/"), "--stream", "-o", "out"


@pytest.fixture
def small_pieces(monkeypatch):
    """Tensors then span many requests and tiles, as large ones do."""
    monkeypatch.setattr(prefetch, "PIECE", 8192)
    monkeypatch.setattr("weightsmith.tensors.stored.TILE", 2048)


@pytest.fixture
def spills(monkeypatch):
    seen, local_file = [], prefetch.open_local_file
    monkeypatch.setattr(prefetch, "open_local_file", lambda path: seen.append(path) or local_file(path))
    return seen


def fetched_twice(hub):
    """In bytes, beside each file's opening."""
    counts = {file: np.zeros(file.stat().st_size, int) for file, _, _ in hub.ranges}
    for file, start, stop in hub.ranges:
        counts[file][start:stop] += start > 0
    return sum(int(np.maximum(count - 1, 0).sum()) for count in counts.values())


def cached_weights(cache):
    return [path for path in cache.rglob("*") if path.suffix in (".safetensors", ".incomplete")]


def test_streaming_gives_the_same_files_and_caches_no_weights(hub, models, small_pieces):
    assert succeeds(*STREAM).err == ""
    assert without_record(read_files("out")) == without_record(plain_result())
    assert not cached_weights(hub.cache)
    assert fetched_twice(hub) <= 4 * 128  # the check that anything changes reads one norm, before and after


def test_neighbouring_tensors_share_a_request(hub, models):
    succeeds("calc", "2*a", "a=org/base", "--stream", "-o", "out")
    assert len(hub.ranges) < len(read_tensors("base")) / 4


def test_several_passes_spill_and_fetch_each_byte_once(hub, models, small_pieces, spills):
    def recipe(place):
        tuned = [
            {"model": f"{place}{name}", "parameters": {"density": 0.5, "weight": 1}} for name in ("chat", "subject")
        ]
        text = {"merge_method": "ties", "base_model": f"{place}base", "models": tuned}
        Path("recipe.yml").write_text(repr(text))
        return "merge", "recipe.yml"

    succeeds(*recipe("org/"), "--stream", "-o", "out")
    succeeds(*recipe(""), "-o", "plain")
    assert_same_tensors(read_tensors("out"), read_tensors("plain"))
    assert spills and not any(path.exists() for path in spills) and not cached_weights(hub.cache)
    assert fetched_twice(hub) <= 2048  # as above


def test_torch_files_with_transposed_views_stream_too(hub, models, small_pieces):
    expected = read_tensors("base")

    def save_transposed(tensors, path):
        torch.save({name: tensor.t().contiguous().t() for name, tensor in tensors.items()}, path)

    reshard("base", 2, "pytorch_model.bin", save_transposed)
    ws.open("org/base", stream=True).save("out")
    assert_same_tensors(read_tensors("out"), expected)


def test_a_dry_run_reads_only_headers(hub, models):
    assert "Would write" in succeeds(*job("org/"), "-o", "out", "--dry-run").out
    assert len(hub.ranges) == 6 and {(start, stop) for _, start, stop in hub.ranges} == {(0, OPENING)}
    assert not cached_weights(hub.cache)


def test_cached_weights_are_not_fetched_again(hub, models):
    succeeds(*job("org/"), "-o", "downloaded")
    hub.ranges.clear()
    succeeds(*STREAM)
    assert not hub.ranges and read_files("out") == read_files("downloaded")


def test_a_streamed_run_resumes_without_fetching_finished_files(hub, models):
    with ws.streaming(), pytest.raises(KeyboardInterrupt):
        save("out", interrupted_at(0.8), "org/", resume=True)
    hub.ranges.clear()
    assert "resuming" in succeeds(*STREAM, "--resume").err
    assert without_record(read_files("out")) == without_record(plain_result())
    assert sum(stop - start for _, start, stop in hub.ranges if start) < Path("base/model.safetensors").stat().st_size


def test_the_token_stays_with_the_hub_which_is_asked_once_per_file(hub, models, small_pieces):
    with serving(hub.root) as hub.store:
        succeeds(*STREAM)
        assert {token for _, token in hub.store.requests} == {None}
    assert [token for path, token in hub.requests if path.endswith(".safetensors")] == ["Bearer dummy"] * 6


def test_a_server_that_fails_now_and_then_gives_the_right_result(hub, models, small_pieces):
    seeded, faults = random.Random(0), [429, 500, 503, "drop", "hang up", "wrong range", "short range"]
    hub.faults = (seeded.choice(faults) if turn % 4 == 0 else None for turn in itertools.count())
    succeeds(*STREAM)
    assert without_record(read_files("out")) == without_record(plain_result())


def test_an_expired_redirect_is_renewed(hub, models):
    model = ws.open("org/base", stream=True)
    hub.faults = iter([403])
    assert model[QUERY].read().tobytes() == ws.open("base")[QUERY].read().tobytes()
    assert next(hub.faults, None) is None


@pytest.mark.parametrize("good_requests", [0, 20])
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (500, "status 500"),
        (429, "status 429"),
        (403, "hf auth login"),
        ("hang up", "the connection failed"),
        ("ignore range", "ignores requests for a range"),
        ("wrong range", "when asked for byte"),
        ("wrong size", ""),
        ("compress", "compresses"),
    ],
)
def test_a_server_that_keeps_failing_gives_a_clear_error(hub, models, fault, message, good_requests):
    hub.faults = itertools.chain([None] * good_requests, itertools.repeat(fault))
    error = refused(*STREAM)
    assert message in error and "org/" in error and ".safetensors" in error


@pytest.mark.parametrize("style", ["seconds", "date", "RateLimit"])
def test_the_pause_that_the_server_asks_for_is_kept(hub, models, style):
    file = ws.open("org/base", stream=True)[QUERY].source
    hub.faults = iter([429])
    hub.fault_headers = {
        "seconds": {"Retry-After": 120},
        "date": {"Retry-After": formatdate(time.time() + 120, usegmt=True)},
        "RateLimit": {"RateLimit": '"resolvers";r=0;t=120'},
    }[style]
    pauses, cancelled = [], threading.Event()
    cancelled.wait = pauses.append
    assert file.download(9, 99, cancelled).tobytes() == Path("base/model.safetensors").read_bytes()[9:108]
    assert pauses == [pytest.approx(120, abs=60)]


def test_ctrl_c_does_not_wait_for_the_server(hub, models, small_pieces, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (3600,))
    model = ws.open("org/base", stream=True)
    hub.faults = itertools.chain([None] * 12, itertools.repeat(503))

    def progress(done, total):
        if done > 10_000:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model.save("out", progress=progress, threads=1)
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("weightsmith")]


DATA = memory_file("data", random.Random(0).randbytes(1000))


class Remote(RemoteFile):
    def download(self, offset, size, cancelled):
        return DATA.read(offset, size)


def read_through(prefetcher, file, offset, size):
    return Stored(np.dtype(np.uint8), (size,), file, offset).read(evaluator=Evaluator(prefetcher=prefetcher))


spans = st.tuples(st.integers(0, 900), st.integers(1, 100))


@settings(max_examples=30)
@given(st.lists(st.tuples(st.lists(st.tuples(spans, st.booleans())), st.lists(spans)), max_size=5))
def test_reads_are_right_whatever_was_foreseen(steps):
    file = Remote("data", DATA.size, "url", b"")
    needs = [[prefetch.ByteRange(file, at, at + size, once) for (at, size), once in foreseen] for foreseen, _ in steps]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefetch, "PIECE", 16)
        patch.setattr(prefetch, "HELD", 2)
        with closing(prefetch.Prefetcher(needs)) as prefetcher:
            prefetcher.start()
            for step, (foreseen, others) in enumerate(steps):
                for span in [span for span, _ in foreseen] * 2 + others:
                    assert read_through(prefetcher, file, *span).tobytes() == DATA.read(*span).tobytes()
                prefetcher.finish(step)


def test_one_pass_over_large_tensors_needs_no_disk(spills, monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE", 10)
    files = [Remote(name, DATA.size, name, b"") for name in "abc"]
    with closing(prefetch.Prefetcher([[prefetch.ByteRange(f, 0, f.size, True) for f in files]])) as prefetcher:
        prefetcher.start()
        for offset, file in itertools.product(range(0, DATA.size, 4), files):
            assert read_through(prefetcher, file, offset, 4).tobytes() == DATA.read(offset, 4).tobytes()
    assert not spills


@pytest.mark.hub
@pytest.mark.usefixtures("chat_model_is_served")
def test_real_models_stream_from_the_hub(monkeypatch, tmp_path):
    average = "calc", "0.5*a + 0.5*b", f"a={SMOL_BASE}", f"b={SMOL_CHAT}", "--no-sync"
    succeeds(*average, "-o", "downloaded")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    succeeds(*average, "-o", "streamed", "--stream")
    assert read_files("streamed") == read_files("downloaded")
    assert sum(map(len, read_files("cache").values())) < 30e6 and not cached_weights(tmp_path / "cache")


def test_connections_are_reused_and_go_through_the_proxy(hub, models, small_pieces, monkeypatch):
    model = ws.open("org/base", stream=True)
    with serving(hub.root) as proxy:  # it answers in the Hub's stead, as a cache would
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "other")
        monkeypatch.setattr(ranges, "_open_pool", functools.cache(ranges._open_pool.__wrapped__))
        hub.ranges.clear()
        model.save("out")
        assert not hub.ranges and len(proxy.ranges) > 3 * len(proxy.clients)
    assert_same_tensors(read_tensors("out"), read_tensors("base"))


def test_one_expert_of_a_fused_layer_needs_only_its_own_bytes(hub, models):
    model = ws.open("org/base", stream=True)
    experts = [model[f"model.layers.{layer}.mlp.up_proj.weight"] for layer in range(4)]
    fused = sum_weighted([(2, concatenate([reshape(expert, (1, 512, 64)) for expert in experts]))], experts[0].dtype)
    half = reshape(narrow(narrow(fused, 0, 2, 3), 1, 256, 512), (256, 64))
    hub.ranges.clear()
    list(SERIAL.map_tiles(lambda _, box, evaluator: half.read(box, evaluator=evaluator), {"half": [half]}, 1000))
    assert [(start, stop) for _, start, stop in hub.ranges] == [(experts[2].offset + 32768, experts[2].offset + 65536)]
