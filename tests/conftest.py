import os

import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run in parallel
os.environ.setdefault("WEIGHTSMITH_VERBOSE", "1")  # many tests look for a routine note
os.environ.setdefault("LLAMA_ARG_THREADS", "1")  # llama.cpp's threads spin while other tests hold the cores
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# No test may reach AWS or a metadata address. The endpoint is invalid on purpose; the S3 tests set their own.
os.environ.update(AWS_ACCESS_KEY_ID="dummy", AWS_SECRET_ACCESS_KEY="dummy")
os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_ENDPOINT_URL="s3-endpoint-not-set")
pytest.register_assert_rewrite("support")

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    # The walk-throughs take minutes in one piece, so they must not be what the other workers wait for.
    items.sort(key=lambda item: item.path.name != "test_guides.py")
    for item in items:
        if item.get_closest_marker("long") and not os.environ.get("WEIGHTSMITH_LONG_TESTS"):
            item.add_marker(pytest.mark.skip(reason="set WEIGHTSMITH_LONG_TESTS=1"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    """Tests name their files as users do, by relative paths."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def offline_unless_marked(request, monkeypatch):
    """A mistyped path looks like a Hub id; only tests marked `hub` may look one up."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", "HF_HUB_OFFLINE" in os.environ)


@pytest.fixture
def chat_model_is_served(offline_unless_marked):
    """A mirror of the Hub may hold the base model alone."""
    from support import SMOL_CHAT, is_served

    if not is_served(SMOL_CHAT):
        pytest.skip(f"this Hub does not serve {SMOL_CHAT}")
