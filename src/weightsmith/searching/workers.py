"""Scoring checkpoints, in this process or on a Ray cluster. A worker keeps its model from one to the next."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.cluster import RETRIES, check_worker, explain_ray_error, plan_resources, use_cluster
from weightsmith.errors import WeightsmithError, format_size, pluralise
from weightsmith.kernels.backend import resolve_device
from weightsmith.kernels.dtypes import NAMED_FLOATS
from weightsmith.reports.evaluation.data import Split
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import Metric, Scores
from weightsmith.reports.evaluation.run import run_repeatably
from weightsmith.reports.evaluation.scoring import Scoring
from weightsmith.reports.verify.memory import check_fits
from weightsmith.storage.source import Source
from weightsmith.tensors.evaluator import NotFiniteError
from weightsmith.version import __version__


@dataclass(frozen=True)
class Outcome:
    scores: Mapping[Split, Scores] = field(default_factory=dict)
    failure: str | None = None
    computed: int = 0  # tensors
    merge_seconds: float = 0.0
    score_seconds: float = 0.0
    warning: str | None = None

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @staticmethod
    def from_json(stored: Mapping[str, Any]) -> "Outcome":
        scores = {split: {n: Metric(**m) for n, m in metrics.items()} for split, metrics in stored["scores"].items()}
        return Outcome(**{**stored, "scores": scores})


class Job(NamedTuple):
    model: Checkpoint
    splits: tuple[Split, ...]
    finish: Callable[[Outcome], None]  # called in the driver


# Runs the jobs. It asks for the next only when a worker is free, so that each trial can learn from those before.
Pool = Callable[[Iterator[Job]], None]


@dataclass
class Worker:
    scoring: Scoring
    loaded: LoadedModel

    def score(self, model: Checkpoint, splits: Sequence[Split]) -> Outcome:
        if self.loaded.module is None:
            check_fits(model, NAMED_FLOATS[self.loaded.dtype], device=self.loaded.device, argument="run_dtype")
        with run_repeatably(self.loaded.threads):
            started = time.perf_counter()
            try:
                computed = self.loaded.load(model)
            except WeightsmithError as error:
                if not isinstance(error.__context__, NotFiniteError):
                    raise
                return Outcome(failure=str(error))
            merged = time.perf_counter()
            scores = {split: self.scoring.score(self.loaded, split) for split in splits}
        return Outcome(scores, None, computed, merged - started, time.perf_counter() - merged, self.loaded.warning)


class _RemoteWorker:
    def __init__(self, worker: Worker) -> None:
        self.worker = worker

    def score(self, version: str, inputs: Sequence[Source], model: Checkpoint, splits: Sequence[Split]) -> Outcome:
        check_worker(version, inputs)
        resolve_device(self.worker.loaded.device)
        return self.worker.score(model, splits)


def run_here(worker: Worker, jobs: Iterator[Job]) -> None:
    for model, splits, finish in jobs:
        finish(worker.score(model, splits))


@contextmanager
def open_cluster(
    address: str, worker: Worker, inputs: Sequence[Source], memory: float, most: int, progress: Callable[[str], None]
) -> Iterator[Pool]:
    """Start as many workers as the cores, the GPUs and the `memory` that each needs allow, up to `most`."""
    with use_cluster(address) as ray:
        loaded = worker.loaded
        device, threads, gpus, nodes = plan_resources(ray, loaded.device, loaded.threads, address != "local")
        if gpus:  # or else the first worker of a node could take the cores of them all
            threads = min([threads, *(max(1, int(node["CPU"] // node["GPU"])) for node in nodes)])
        needs = {"CPU": threads, "GPU": gpus, "memory": 0 if gpus else memory}
        count = sum(min(int(node.get(name, 0) // need) for name, need in needs.items() if need) for node in nodes)
        if nodes and not count:
            raise WeightsmithError(
                f"A trial needs about {format_size(memory)} of memory, and no node of the cluster offers that much. "
                "`run_dtype='bfloat16'` needs about half of what float32 does."
            )
        options = {"num_cpus": threads, "num_gpus": gpus, "memory": int(needs["memory"])}
        remote = ray.remote(**options, max_restarts=RETRIES, max_task_retries=RETRIES)(_RemoteWorker)
        shared = ray.put(replace(worker, loaded=replace(loaded, device=device, threads=threads)))
        actors = [remote.remote(shared) for _ in range(min(max(count, 1), most))]
        progress(f"Running on {pluralise(len(actors), 'worker')} with {pluralise(threads, 'thread')} each")
        try:
            yield partial(_run_on_actors, ray, actors, ray.put(inputs))
        except ray.exceptions.RayError as error:
            raise explain_ray_error(error) from None
        finally:
            for actor in actors:
                ray.kill(actor)


def _run_on_actors(ray: Any, actors: Sequence[Any], inputs: Any, jobs: Iterator[Job]) -> None:
    idle, running = list(actors), {}
    while True:
        while idle and (job := next(jobs, None)):
            actor = idle.pop()
            running[actor.score.remote(__version__, inputs, job.model, job.splits)] = actor, job.finish
        if not running:
            return
        (done,), _ = ray.wait(list(running))
        actor, finish = running.pop(done)
        finish(ray.get(done))
        idle.append(actor)
