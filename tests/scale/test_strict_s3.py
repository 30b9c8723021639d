"""Against a store that lacks features, has bad spells, and outlives the runs that write to it."""

import itertools
import os
from pathlib import Path

import numpy as np
import pytest

import weightsmith as ws
from support.arrays import QUERY, read_folder, write_folder, write_model
from support.cli import cli, refused, succeeds
from weightsmith.storage import s3, s3_lock

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def models(bucket):
    write_model("old", 1)
    write_model("new", 2)


@pytest.fixture
def large(monkeypatch):
    """The new model then takes three parts, of the smallest size that S3 allows."""
    for name in ("PART", "COPY_PART"):
        monkeypatch.setattr(s3, name, 5 << 20)
    write_folder("new", "model", {"large": np.random.default_rng(0).random(2_700_000, np.float32)})


def convert(bucket, model, *options):
    return "convert", model, "-o", f"{bucket.url}/out", *options


def plain_result(model, *options):
    succeeds("convert", model, "-o", "plain", "--overwrite", *options)
    return read_folder("plain")


def put_result(bucket, model, *options):
    files = plain_result(model, *options)
    for name, data in files.items():
        bucket.put(f"out/{name}", data)
    return files


def published(bucket):
    return {name: data for name, data in bucket.files("out").items() if not name.startswith(".weightsmith/")}


def kill_at(store, monkeypatch, is_fatal, *command):
    """To a store, a killed run is one from which nothing more gets through. Its lock is left to expire."""
    deaths = []

    def rule(request):
        if deaths or is_fatal(request):
            deaths.append(request)
            return 403
        return None

    store.rule = rule
    cli(*command)
    store.rule = None
    monkeypatch.setattr(s3_lock, "EXPIRY", 0)
    return bool(deaths)


def at_nth(number, condition):
    count = itertools.count(1)
    return lambda request: condition(request) and next(count) == number


def test_the_old_model_stays_whole_until_every_byte_of_the_new_one_is_in_place(bucket, store, large):
    put_result(bucket, "old")
    changes = []

    def watch(request):
        if request.method in ("PUT", "POST", "DELETE") and not request.is_staging:
            changes.append("part" if "partNumber" in request.query or "uploads" in request.query else "visible")

    store.rule = watch
    succeeds(*convert(bucket, "new", "--overwrite"))
    assert "part" in changes and changes == sorted(changes)
    assert bucket.files("out") == plain_result("new")


def test_killed_while_copying_into_place(bucket, store, monkeypatch, large):
    put_result(bucket, "old")
    command = convert(bucket, "new", "--overwrite")
    assert kill_at(store, monkeypatch, at_nth(2, lambda request: request.is_copy), *command)
    assert published(bucket) == plain_result("old") and "out/model.safetensors" in bucket.list_uploads()
    for key in ("out/video.mp4", "out-2/model.safetensors"):
        bucket.client.create_multipart_upload(Bucket=bucket.name, Key=key)
    succeeds(*command)
    assert bucket.files("out") == plain_result("new")
    assert sorted(bucket.list_uploads()) == ["out-2/model.safetensors", "out/video.mp4"]


@pytest.mark.parametrize("step", [2, 5, 10])
def test_killed_during_the_switch_it_never_loads_as_a_mixture_and_the_next_run_finishes(
    bucket, store, monkeypatch, step
):
    shards = "--max-shard-size", "10kB"
    old, new = put_result(bucket, "old", *shards), plain_result("new", *shards)

    def is_visible(request):
        return not request.is_staging and (request.method == "DELETE" or request.completes_upload)

    assert kill_at(store, monkeypatch, at_nth(step, is_visible), *convert(bucket, "new", *shards, "--overwrite"))
    left = published(bucket)
    shards_left = {name: data for name, data in left.items() if name.endswith(".safetensors")}
    is_unmixed = any(shards_left.items() <= model.items() for model in (old, new))
    assert is_unmixed or not {"config.json", "model.safetensors.index.json"} & left.keys()
    succeeds(*convert(bucket, "new", *shards, "--resume"))
    assert bucket.files("out") == new and not bucket.list_uploads()


@pytest.mark.parametrize("answer", [501, "ignore copy"])
def test_a_store_without_upload_part_copy(bucket, store, large, answer):
    put_result(bucket, "old")
    copies = []
    store.rule = lambda request: copies.append(request) or answer if request.is_copy else None
    succeeds(*convert(bucket, "new", "--overwrite"))
    assert copies and bucket.files("out") == plain_result("new") and not bucket.list_uploads()


def test_if_publishing_is_denied_both_models_are_kept_and_no_upload_is_left(bucket, store):
    put_result(bucket, "old")
    store.rule = lambda request: 403 if request.method == "PUT" and request.key == "out/tokenizer.json" else None
    message = refused(*convert(bucket, "new", "--overwrite"))
    kept = message.partition(f"kept in {bucket.url}/")[2].partition(". ")[0]
    assert bucket.files(kept) == plain_result("new") and published(bucket) == plain_result("old")
    assert not bucket.list_uploads()
    store.rule = None
    assert "resuming" in succeeds(*convert(bucket, "new", "--overwrite", "--resume")).err
    assert bucket.files("out") == plain_result("new")


def test_an_empty_file_and_an_interrupted_resumable_upload(bucket, large):
    def interrupt(done, total):
        if done > 6 << 20:
            raise KeyboardInterrupt

    Path("new/NOTICE").touch()
    with pytest.raises(KeyboardInterrupt):
        ws.convert("new").save(f"{bucket.url}/out", resume=True, progress=interrupt)
    assert not bucket.list_uploads()
    succeeds(*convert(bucket, "new", "--resume"))
    assert bucket.files("out") == plain_result("new")


def test_the_users_own_files_are_safe_as_on_a_disk(bucket):
    put_result(bucket, "old")
    for name in ("ds_config.json", "tokenizer_config.json"):
        bucket.put(f"out/{name}", b"{}")
        assert name in refused(*convert(bucket, "new", "--overwrite")) and bucket.read(f"out/{name}") == b"{}"
        bucket.client.delete_object(Bucket=bucket.name, Key=f"out/{name}")
    bucket.put("out/._model.safetensors", b"\0")
    succeeds(*convert(bucket, "new", "--overwrite"))


@pytest.mark.parametrize("method", ["PUT", "GET"])
def test_a_minute_of_503_is_waited_out(bucket, store, large, pauses, method):
    bucket.upload("new")
    has_begun = []

    def rule(request):  # time passes only in the client's pauses
        if request.method == method and request.key.endswith(".safetensors"):
            has_begun.append(request)
        return 503 if has_begun and max(pauses, default=0) < 60 else None

    store.rule = rule
    assert "status 503" in succeeds(*convert(bucket, f"{bucket.url}/new")).err
    assert bucket.files("out") == plain_result("new")


def test_a_store_that_stays_down_is_not_blamed_on_the_keys(bucket, store):
    store.rule = lambda request: 503
    message = refused(*convert(bucket, "new"))
    assert "status 503. Try again later" in message and "keys" not in message
    store.rule = None
    succeeds(*convert(bucket, "new"))


def test_a_download_that_breaks_off_is_tried_again(bucket, store):
    bucket.upload("new")
    cuts = ["cut"]
    store.rule = lambda request: cuts.pop() if cuts and request.key.endswith(".safetensors") else None
    succeeds("convert", f"{bucket.url}/new", "-o", "out")
    assert not cuts and read_folder("out") == plain_result("new")


def test_an_object_that_is_replaced_after_it_is_opened_is_not_read(bucket):
    for seed, name in enumerate(("old", "new")):
        write_model(name, seed, inner=1024)
    bucket.upload("old")
    model = ws.open(f"{bucket.url}/old")
    for data in (Path("new/model.safetensors").read_bytes(), b"short"):
        bucket.put("old/model.safetensors", data)
        with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
            model[QUERY].read()


@pytest.mark.parametrize("second", ["old", "new"])
def test_a_second_run_is_refused_and_the_first_finishes(bucket, monkeypatch, second):
    monkeypatch.setattr(s3_lock, "RENEWAL", 0.1)
    monkeypatch.setattr(s3_lock, "POLL", 0.05)
    messages = []

    def meanwhile(done, total):
        if done > total / 2 and not messages:
            messages.append(refused(*convert(bucket, second, "--overwrite", "--resume")))

    ws.convert("new").save(f"{bucket.url}/out", progress=meanwhile, command="weightsmith convert new -o OUT")
    assert "Another run is writing" in messages[0] and bucket.files("out") == plain_result("new")


def test_a_run_that_slept_until_its_lock_expired_publishes_nothing_and_leaves_nothing(bucket, monkeypatch):
    monkeypatch.setattr(s3_lock, "EXPIRY", 0)
    monkeypatch.setattr(s3_lock, "RENEWAL", 3600)

    def meanwhile(done, total):
        if done > total / 2 and not os.path.exists("taken"):
            Path("taken").touch()
            succeeds(*convert(bucket, "old"))

    with pytest.raises(ws.WeightsmithError, match="Another run has taken over"):
        ws.convert("new").save(f"{bucket.url}/out", progress=meanwhile, overwrite=True)
    assert bucket.files("out") == plain_result("old")
