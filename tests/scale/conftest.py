import os
import sys
import threading
import uuid
from pathlib import Path

import pytest
from huggingface_hub import constants, hf_api

from support.hub import serving
from support.s3 import serving_s3
from weightsmith.storage import retries

PAUSES, WAIT = retries.PAUSES, threading.Event.wait


@pytest.fixture
def models():
    """Three models in the working folder, each sharded differently."""
    import torch  # some of the tests here also run without it

    from support.models import TEMPLATE, reshard, write_llama

    sizes = {"dtype": torch.bfloat16, "hidden": 64, "inner": 512, "layers": 4}
    for seed, name in enumerate(("base", "chat", "subject")):
        write_llama(name, seed, template=TEMPLATE if name == "chat" else None, **sizes)
        if seed:
            reshard(name, seed + 1)


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(retries, "PAUSES", (0,) * len(retries.PAUSES))


@pytest.fixture
def pauses(no_pauses, monkeypatch):
    """The seconds that are waited between tries, on the usual schedule but without the waiting."""
    seen = []

    def wait(event, timeout=None):
        return seen.append(timeout) if sys._getframe(1).f_code is retries.retry.__code__ else WAIT(event, timeout)

    monkeypatch.setattr(retries, "PAUSES", PAUSES)
    monkeypatch.setattr(threading.Event, "wait", wait)
    return seen


@pytest.fixture
def hub(offline_unless_marked, no_pauses, monkeypatch, tmp_path, tmp_path_factory):
    """Serves the working folder as `org/`, to a client whose cache is empty."""
    with serving(tmp_path) as server:
        server.cache = tmp_path_factory.mktemp("cache")
        monkeypatch.setenv("HF_TOKEN", "dummy")
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(server.cache))
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(hf_api.api, "endpoint", server.url)
        yield server


@pytest.fixture(scope="session")
def store():
    with serving_s3() as server:
        yield server


@pytest.fixture(scope="session")
def s3_settings(store):
    """A server on loopback, and all that keeps a client from looking anywhere else."""
    return {
        "AWS_ENDPOINT_URL": store.url,
        "AWS_MAX_ATTEMPTS": "1",  # the SDK's own retries would sleep
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    }


class Bucket:
    """Seen through boto3, which the code under test does not use."""

    def __init__(self):
        import boto3

        self.name, self.client = uuid.uuid4().hex, boto3.Session().client("s3")
        self.url = f"s3://{self.name}"
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def upload(self, *folders):
        for file in (file for folder in folders for file in Path(folder).iterdir()):
            self.put(file.as_posix(), file.read_bytes())

    def files(self, folder):
        listed = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{folder}/").get("Contents", ())
        return {entry["Key"].removeprefix(f"{folder}/"): self.read(entry["Key"]) for entry in listed}

    def list_uploads(self):
        return [upload["Key"] for upload in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()


@pytest.fixture
def bucket(store, s3_settings, no_pauses, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in s3_settings.items():
        monkeypatch.setenv(name, value)
    yield Bucket()
    store.rule = None
