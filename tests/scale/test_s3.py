import sys
from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.cli import refused, succeeds
from support.jobs import interrupted_at, job, plain_result, save
from support.models import assert_same_tensors, read_files, read_tensors, write_tensors
from weightsmith.storage import s3

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("models")]


@pytest.fixture
def copies(bucket, monkeypatch):
    """The names that are copied into place. A name in `copies.failing` fails once."""

    class Copies(list):
        failing = None

    seen = Copies()
    complete = s3.Upload.complete

    def copy(upload):
        if ".weightsmith/" in upload._url:
            return complete(upload)
        if (name := upload._url.rpartition("/")[2]) == seen.failing:
            seen.failing = None
            raise KeyboardInterrupt
        complete(upload)
        return seen.append(name)

    monkeypatch.setattr(s3.Upload, "complete", copy)
    return seen


def test_from_a_bucket_to_a_bucket_with_the_index_and_config_last(bucket, copies):
    bucket.upload("base", "chat", "subject")
    bucket.put("base/", b"")  # as the web console makes folders
    succeeds(*job(f"{bucket.url}/"), "-o", f"{bucket.url}/my out [1]*/")
    assert bucket.files("my out [1]*") == plain_result()
    assert copies[-1] == "config.json" and "model.safetensors.index.json" in copies[-5:]


def test_one_large_file_goes_up_in_parts_and_comes_back(bucket, monkeypatch):
    monkeypatch.setattr(s3, "PART", 5 << 20)
    sizes, call = [], s3.Upload._call

    def counted(upload, method, **arguments):
        sizes.extend([len(arguments["Body"])] if "Body" in arguments else [])
        return call(upload, method, **arguments)

    monkeypatch.setattr(s3.Upload, "_call", counted)
    tensors = {"large": torch.randn(3000, 1000, generator=torch.Generator().manual_seed(0))}
    write_tensors(".", tensors, "large.safetensors")
    ws.open("large.safetensors").save(f"{bucket.url}/files/large.safetensors")
    assert list(bucket.files("files")) == ["large.safetensors"]
    assert sorted(sizes)[1:] == [5 << 20] * 2
    ws.open(f"{bucket.url}/files/large.safetensors").save("back.safetensors")
    assert_same_tensors(read_tensors("back.safetensors"), tensors)
    with pytest.raises(KeyboardInterrupt):
        ws.open("large.safetensors").save(f"{bucket.url}/cut/large.safetensors", progress=interrupted_at(0.9))
    assert not bucket.files("cut") and not bucket.client.list_multipart_uploads(Bucket=bucket.name).get("Uploads")


def test_overwriting_follows_the_rules_of_a_disk(bucket):
    bucket.upload("chat")
    output, old = f"{bucket.url}/chat", read_files("chat")
    assert "not empty" in refused(*job(), "-o", output)
    with pytest.raises(KeyboardInterrupt):
        save(output, interrupted_at(0.5), overwrite=True)
    assert bucket.files("chat") == old
    succeeds(*job(), "-o", output, "--overwrite")
    assert bucket.files("chat") == plain_result()
    bucket.put("chat/results/run.csv", b"mine")
    assert "results" in refused(*job(), "-o", output, "--overwrite")


def test_resuming_after_a_stop_while_writing_and_one_while_publishing(bucket, copies):
    output = f"{bucket.url}/out"
    with pytest.raises(KeyboardInterrupt):
        save(output, interrupted_at(0.5), resume=True)
    assert all(name.startswith(".weightsmith/") for name in bucket.files("out"))
    copies.failing, progress = "tokenizer.json", []
    with pytest.raises(KeyboardInterrupt):
        save(output, lambda done, total: progress.append(done / total), resume=True)
    assert progress[0] > 0.3 and "config.json" not in bucket.files("out")
    assert "that is now done" in succeeds(*job(), "-o", output, "--resume").err
    assert bucket.files("out") == plain_result()


def test_what_was_put_there_after_a_stop_while_publishing_is_not_replaced(bucket, copies):
    copies.failing = "tokenizer.json"
    with pytest.raises(KeyboardInterrupt):
        save(f"{bucket.url}/out", None)
    bucket.put("out/config.json", b"mine")
    assert "not empty" in refused(*job(), "-o", f"{bucket.url}/out", "--resume")
    assert bucket.read("out/config.json") == b"mine"


def test_an_input_that_is_replaced_during_the_run_is_noticed(bucket):
    bucket.upload("base")
    model = ws.open(f"{bucket.url}/base")
    bucket.put("base/model.safetensors", Path("base/model.safetensors").read_bytes()[:-2] + b"\1\1")
    with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
        model.save("out")
    assert not Path("out").exists()


def test_bad_locations(bucket):
    bucket.upload("base")
    double = "calc", "2*a", f"a={bucket.url}/base", "--overwrite", "-o"
    for output in ("", "/base", "/base/inner"):
        assert "overlaps the input" in refused(*double, bucket.url + output)
    assert "bucket does not exist" in refused(*double, "s3://no-such-bucket/out")
    assert "bucket does not exist" in refused("calc", "2*a", "a=s3://no-such-bucket/a", "-o", "out")
    assert "nothing at" in refused("calc", "2*a", f"a={bucket.url}/bas", "-o", "out")
    for output in ("gs://bucket/out", "s3://", Path("s3://bucket/out").as_posix()):
        assert "s3://bucket/folder" in refused(*double, output)


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "s3fs", None)
    s3._open_store.cache_clear()
    assert 'pip install ".[s3]"' in refused(*job(), "-o", "s3://bucket/out")
