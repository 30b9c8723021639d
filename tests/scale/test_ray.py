"""Every node listens on loopback, with no dashboard, no usage statistics and no look-up of cloud metadata."""

import ipaddress
import itertools
import os
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest

import weightsmith as ws
from support.cli import PROGRAM, refused, succeeds
from support.jobs import interrupted_at, job, plain_result, save, without_record
from support.models import read_files
from weightsmith.engine import cluster as engine
from weightsmith.engine.cluster import keep_to_this_machine

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="Ray supports clusters on Linux only"),
    pytest.mark.usefixtures("models"),
]


def own_processes():
    return psutil.Process().children(recursive=True)


def busy_workers():
    busy = []
    for process in own_processes():
        with suppress(psutil.NoSuchProcess):
            title = " ".join(process.cmdline())
            busy += [process] if title.startswith("ray::") and "_task" in title else []
    return busy


@pytest.fixture(scope="module")
def nodes(tmp_path_factory, s3_settings):
    from ray.cluster_utils import Cluster

    settings = s3_settings | {"HF_TOKEN": "dummy"}
    with keep_to_this_machine(tmp_path_factory.mktemp("home")), mock.patch.dict(os.environ, settings):
        nodes = Cluster(initialize_head=True, head_node_args={"include_dashboard": False})
        try:
            nodes.add_node()
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture
def cluster(nodes):
    return nodes.address


def test_two_nodes_give_the_same_bytes_also_after_an_interruption(cluster):
    with pytest.raises(KeyboardInterrupt):
        save("out", interrupted_at(0.3), ray=cluster, resume=True)
    assert "resuming" in succeeds(*job(), "-o", "out", "--ray", cluster, "--resume").err
    assert read_files("out") == plain_result()
    own = {process.pid for process in own_processes()}
    sockets = [socket for socket in psutil.net_connections() if socket.pid in own]
    addresses = [ipaddress.ip_address(socket.laddr.ip) for socket in sockets]
    assert addresses and all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


def test_the_users_function_travels_to_the_workers(cluster):
    share = 0.25
    model = ws.map(lambda _, a, b: a + share * (b - a), "base", "chat")
    model.save("here", sync=False), model.save("there", ray=cluster, sync=False)
    assert without_record(read_files("there")) == without_record(read_files("here"))


def test_from_the_hub_to_a_bucket_while_a_worker_is_killed(cluster, hub, bucket):
    killed, nodes = [], set()

    def faults():
        """A worker that asks for weights is in the middle of a file."""
        for request in itertools.count():
            busy = busy_workers() if len(nodes) < 2 or not killed else []
            nodes.update(process.ppid() for process in busy)
            if request >= 20 and busy and not killed:
                for process in busy:
                    process.kill()
                killed.extend(busy)
            yield None

    hub.faults, larger = faults(), ("--max-shard-size", "300kB")
    succeeds(*job("org/"), *larger, "-o", f"{bucket.url}/out", "--ray", cluster)
    assert killed and len(nodes) == 2
    assert without_record(bucket.files("out")) == without_record(plain_result(*larger))


def test_failures_on_a_worker_are_told_as_they_would_be_here(cluster, monkeypatch):
    import ray

    def with_another_copy(*arguments, write_on_cluster=engine.write_on_cluster):
        os.utime("base/model.safetensors", (0, 0))  # as a copy on a worker's own disk would be
        return write_on_cluster(*arguments)

    monkeypatch.setattr(engine, "GPU_WAIT", 0.1)
    model = ws.chat_vector("subject", chat="chat", base="base")
    ray.init(cluster, log_to_driver=False)
    try:
        with pytest.raises(ws.WeightsmithError, match=r"^\S+weight: the result holds NaN, or a value too large"):
            (ws.open("base") * 1e9).save("out", dtype="float16", ray="auto")
        with pytest.raises(ws.WeightsmithError, match="no CUDA GPU"):
            model.save("out", ray="auto", device="cuda")
        with pytest.raises(ws.WeightsmithError, match="already connected"):
            model.save("out", ray="local")
        monkeypatch.setattr(engine, "write_on_cluster", with_another_copy)
        with pytest.raises(ws.WeightsmithError, match="does not see the same"):
            model.save("out", ray="auto")
        assert ray.is_initialized() and sorted(os.listdir()) == ["base", "chat", "subject"]
    finally:
        ray.shutdown()


@pytest.mark.parametrize("device", ["cuda:1", "gpu"])
def test_a_cluster_without_gpu_workers_is_asked_for_one_and_tasks_use_the_gpu_they_get(nodes, device, monkeypatch):
    """The new node only claims to have a GPU, so each task checks what it was given and computes on the CPU."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_status

    def run_on_cpu(*arguments):
        from weightsmith.engine.cluster import _run_task

        assert arguments[-1] == "cuda" and len(ray.get_gpu_ids()) == 1
        return _run_task(*arguments[:-1], "cpu")

    def autoscale_and_get(reference, get=ray.get, **options):
        """Act as the autoscaler while the driver waits. Ray starts nodes only from the main thread."""
        for _ in range(0 if added else 300):
            demands = get_cluster_status(nodes.address).resource_demands.ray_task_actor_demand
            if any("GPU" in request.bundle for demand in demands for request in demand.bundles_by_count):
                added.append(nodes.add_node(num_gpus=1))
                break
            time.sleep(0.2)
        return get(reference, **options)

    added, options = [], ("--max-shard-size", "5GB")
    monkeypatch.setattr(engine, "_run_task", run_on_cpu)
    monkeypatch.setattr(engine, "GPU_WAIT", 90)
    monkeypatch.setattr(ray, "get", autoscale_and_get)
    try:
        outcome = succeeds(*job(), *options, "-o", "out", "--ray", nodes.address, "--device", device)
    finally:
        for node in added:
            nodes.remove_node(node)
    assert added and "asking for one" in outcome.err and "on the CPU" not in outcome.err
    assert read_files("out") == plain_result(*options)


def test_a_local_cluster_is_started_and_stopped():
    result = subprocess.run([*PROGRAM, *job(), "-o", "out", "--ray", "local", "-q"], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    assert read_files("out") == plain_result()


def test_a_node_finds_the_file_that_keeps_it_from_asking_for_cloud_metadata(tmp_path):
    from ray._common.usage import usage_lib

    with keep_to_this_machine(tmp_path), mock.patch.object(usage_lib, "get_cloud_from_metadata_requests") as ask:
        usage_lib.get_cluster_config_to_report(str(Path("~/ray_bootstrap_config.yaml").expanduser()))
        assert not usage_lib.usage_stats_enabled() and not usage_lib._usage_stats_report_url()
    ask.assert_not_called()


def test_a_local_cluster_is_kept_to_this_machine_by_its_own_settings(monkeypatch, tmp_path):
    """The real one above may inherit those of the `cluster` fixture. This one never starts."""
    import ray
    from ray._common.usage import usage_lib
    from ray._private import ray_constants

    def init(address, include_dashboard, **_):
        described = Path("~/ray_bootstrap_config.yaml").expanduser().exists()
        raise RuntimeError(
            [described, include_dashboard, usage_lib.usage_stats_enabled(), ray_constants.ENABLE_RAY_CLUSTER]
        )

    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    monkeypatch.setattr(ray, "init", init)
    assert "[True, False, False, False]" in refused(*job(), "-o", "out", "--ray", "local")


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("ray._private.ray_constants.ENABLE_RAY_CLUSTER", None),
        ("ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR", "RAY_RENAMED"),
        ("ray.util.get_node_ip_address", lambda: "192.0.2.1"),
        ("ray._common.usage.usage_lib.usage_stats_enabled", lambda: True),
        ("ray._common.usage.usage_lib._usage_stats_report_url", None),
    ],
)
def test_a_ray_that_no_longer_heeds_our_settings_is_not_started(monkeypatch, name, value):
    monkeypatch.setattr("ray.init", init := mock.Mock())
    if value is None:
        monkeypatch.delattr(name)
    else:
        monkeypatch.setattr(name, value)
    before = dict(os.environ)
    assert "cannot be kept to this machine" in refused(*job(), "-o", "out", "--ray", "local")
    assert not init.called and os.environ == before


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert 'pip install ".[ray]"' in refused(*job(), "-o", "out", "--ray", "local")
