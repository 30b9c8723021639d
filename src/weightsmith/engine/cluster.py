"""Writing the files on a Ray cluster: one task for each. Ray does the scheduling and the retries."""

import importlib
import ipaddress
import logging
import os
import secrets
import signal
import site
import tempfile
import threading
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from weightsmith.engine.destination import Stage
from weightsmith.engine.plan import Plan
from weightsmith.engine.tasks import Count, Receipt, write_file
from weightsmith.errors import WeightsmithError
from weightsmith.extras import import_extra
from weightsmith.formats.output import CopiedFile, OutputFile
from weightsmith.kernels.backend import resolve_device
from weightsmith.notices import notify
from weightsmith.storage.local import LocalFile
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import SERIAL, open_evaluator
from weightsmith.version import __version__

RETRIES = 5  # of a task whose worker or machine died; an error in the work itself would only happen again
THREADS_PER_TASK = 8  # by default; a larger node runs several tasks
GPU_WAIT = 900  # seconds for a cluster to add a GPU worker; Ray does not tell whether it is able to
_HOME_VARIABLES = ("HOME", "USERPROFILE")
_TOKEN_FILE = ".ray/auth_token"
_SPARE_TOKEN = secrets.token_hex(32)  # one for the process, since Ray remembers the first that it reads


class Resources(NamedTuple):
    """What each task gets, and what the nodes that can run one have."""

    device: str
    threads: int
    gpus: int
    nodes: list[dict[str, float]]


def write_on_cluster(
    files: Sequence[OutputFile], plan: Plan, stage: Stage, count: Count
) -> Generator[Receipt, None, None]:
    options = plan.options
    with use_cluster(options.ray or "") as ray:
        device, threads, gpus, _ = plan_resources(ray, options.device, options.threads, options.ray != "local")
        task = ray.remote(num_cpus=threads, num_gpus=gpus, max_retries=RETRIES)(_run_task)
        inputs = ray.put([source for source in plan.sources if isinstance(source, LocalFile)])
        heavy = (file for file in files if not isinstance(file, CopiedFile))
        pending = [task.remote(__version__, file, stage, inputs, threads, options.memory, device) for file in heavy]
        try:
            yield from (write_file(file, stage, count, SERIAL) for file in files if isinstance(file, CopiedFile))
            while pending:
                (done,), pending = ray.wait(pending)
                receipt = ray.get(done)
                count(receipt.size)
                yield receipt
        except ray.exceptions.RayError as error:
            raise explain_ray_error(error) from None
        finally:
            for reference in pending:
                ray.cancel(reference, force=True)


def plan_resources(ray: Any, wanted_device: str, wanted_threads: int | None, can_grow: bool) -> Resources:
    device = _choose_device(ray, wanted_device, can_grow)
    gpus = 1 if device == "cuda" else 0
    alive = (node["Resources"] for node in ray.nodes() if node["Alive"])
    nodes = [node for node in alive if node.get("CPU", 0) >= 1 and node.get("GPU", 0) >= gpus]
    cores = [int(node["CPU"]) for node in nodes]
    return Resources(device, min(wanted_threads or min([THREADS_PER_TASK, *cores]), max(cores, default=1)), gpus, nodes)


def explain_ray_error(error: Exception) -> Exception:
    """Return a worker's own refusal as it would be raised here."""
    if isinstance(cause := getattr(error, "cause", None), WeightsmithError | OSError):
        return cause
    return WeightsmithError(f"A Ray task failed. Is weightsmith installed on every node?\n{error}")


def _choose_device(ray: Any, wanted: str, can_grow: bool) -> str:
    """Resolve a device for the tasks, each of which sees only the GPU that Ray gives it, as number 0."""

    def count_gpus() -> int:
        if gpus := int(ray.cluster_resources().get("GPU", 0)):
            return gpus
        return 1 if can_grow and _wait_for_gpu(ray) else 0

    if ":" in wanted:
        notify(f"Ray picks each task's GPU, so {wanted} means cuda")
    return resolve_device(wanted.partition(":")[0], count_gpus)


def _wait_for_gpu(ray: Any) -> bool:
    """Submit a task that needs a GPU, which makes an autoscaler add a worker, and return whether it ran in time."""
    notify(f"the cluster has no GPU worker; asking for one, and waiting up to {GPU_WAIT / 60:.0f} minutes")
    probe = ray.remote(num_gpus=1)(lambda: True).remote()
    try:
        return bool(ray.get(probe, timeout=GPU_WAIT))
    except (ray.exceptions.GetTimeoutError, ray.exceptions.TaskUnschedulableError):
        ray.cancel(probe)  # only now: cancelling a task just as it finishes can abort Ray's driver
        return False
    except ray.exceptions.RayError as error:
        raise WeightsmithError(f"A Ray task failed on the cluster's new GPU worker.\n{error}") from None


def _run_task(
    version: str, file: OutputFile, stage: Stage, inputs: list[Source], threads: int, memory: int | None, device: str
) -> Receipt:
    check_worker(version, inputs)
    with open_evaluator(threads, resolve_device(device), memory) as evaluator:
        return write_file(file, stage, lambda _: None, evaluator)


def check_worker(version: str, inputs: Sequence[Source]) -> None:
    """On a worker, refuse to work with another weightsmith or other inputs than the driver's."""
    if version != __version__:
        raise WeightsmithError(f"A Ray worker has weightsmith {__version__}, not {version}. Install the same one.")
    for source in inputs:  # another file under the same path would give a wrong model
        try:
            source.check_unchanged()
        except (OSError, WeightsmithError):
            raise WeightsmithError(
                f"A Ray worker does not see the same {source.label} as this machine. "
                "Inputs must be on shared storage under one path, in S3, or on the Hub."
            ) from None


@contextmanager
def use_cluster(address: str) -> Iterator[Any]:
    ray = import_extra("ray", "ray", "`ray`")
    if ray.is_initialized():
        if address != "auto":
            raise WeightsmithError('This program is already connected to Ray. To use that cluster, give ray="auto".')
        yield ray
        return
    with tempfile.TemporaryDirectory(prefix="weightsmith-", ignore_cleanup_errors=True) as home:
        try:
            _connect(ray, address, Path(home))
            yield ray
        finally:
            ray.shutdown()


def _connect(ray: Any, address: str, spare_home: Path) -> None:
    quiet = {"logging_level": logging.ERROR, "log_to_driver": False}
    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        if address == "local":
            real_home = dict.fromkeys(_HOME_VARIABLES, str(Path.home()))  # where tasks find their keys and tokens
            environment = {"worker_process_setup_hook": lambda: os.environ.update(real_home)}
            with keep_to_this_machine(spare_home):
                ray.init("local", include_dashboard=False, runtime_env=environment, **quiet)
        else:
            ray.init(address, **quiet)
    except Exception as error:
        raise WeightsmithError(f"Cannot use Ray at {address}: {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():  # Ray puts in a handler of its own
            signal.signal(signal.SIGTERM, on_termination)


@contextmanager
def keep_to_this_machine(home: Path) -> Iterator[None]:
    """Make a Ray node that starts within this block listen on loopback only, and contact nothing outside.

    Even with usage statistics off, Ray asks the clouds' metadata addresses which cloud it is on, unless a file in
    the home folder describes the cluster. So it gets a home of its own, which must last as long as the node.
    """
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    user_token = Path.home() / _TOKEN_FILE
    (home / _TOKEN_FILE).parent.mkdir(0o700, exist_ok=True)
    (home / _TOKEN_FILE).touch(0o600)
    (home / _TOKEN_FILE).write_text(user_token.read_text() if user_token.exists() else _SPARE_TOKEN)
    settings = {
        **dict.fromkeys(_HOME_VARIABLES, str(home)),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",  # or else some heads report that statistics are off
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this is what chooses loopback
    }
    with ExitStack() as undo:
        for name, value in settings.items():
            undo.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        if not _apply_private_settings(undo):
            raise WeightsmithError(
                "this version of Ray cannot be kept to this machine, so no cluster was started. Install the version "
                'that weightsmith knows (pip install ".[ray]"), or start a cluster yourself and give its address.'
            )
        yield


def _apply_private_settings(undo: ExitStack) -> bool:
    """Choose loopback in a Ray that is already imported, and return whether all our settings have taken effect."""
    try:
        constants: Any = importlib.import_module("ray._private.ray_constants")
        usage = importlib.import_module("ray._common.usage.usage_lib")
        undo.callback(setattr, constants, "ENABLE_RAY_CLUSTER", constants.ENABLE_RAY_CLUSTER)
        constants.ENABLE_RAY_CLUSTER = False
        return (
            os.environ.get(constants.ENABLE_RAY_CLUSTERS_ENV_VAR) == "0"  # which the node's other processes read
            and ipaddress.ip_address(importlib.import_module("ray.util").get_node_ip_address()).is_loopback
            and not usage.usage_stats_enabled()
            and not usage._usage_stats_report_url()
        )
    except (ImportError, AttributeError, TypeError, ValueError):
        return False


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
