"""Timing whole processes. This one stays small, since a child's peak memory starts at its parent's."""

import os
import shutil
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


@dataclass
class Job:
    name: str
    command: list[object]
    role: str = "ours"  # or "floor", "peer", or "baseline" for another version of ours
    once: bool = False  # too slow to repeat
    statuses: tuple[int, ...] = (0,)
    environment: dict[str, str] = field(default_factory=dict)
    times_itself: bool = False  # its last line gives the seconds and CPU seconds of the part that counts


@dataclass
class Comparison:
    """Every job of ours is compared with every floor and peer."""

    title: str
    jobs: list[Job]
    inputs: list[Path] = field(default_factory=list)  # put into the page cache before each run
    is_cold: bool = False  # take them out of it instead


@dataclass
class Bench:
    folder: Path
    shape: str
    mergekit: str | None
    axolotl: Path | None = None
    converter: Path | None = None

    @property
    def out(self) -> Path:
        """Removed before each run."""
        return self.folder / "out"

    def model(self, name: str) -> Path:
        """One of base, chat and subject, or an adapter such as lora-16 or dora-16."""
        return self.made(name, lambda path: self.module("models", self.shape, name, path))

    def made(self, name: str, command) -> Path:
        """An input that `command(path)` writes on first use."""
        path = self.folder / self.shape / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            subprocess.run(list(map(str, command(path))), check=True, cwd=ROOT, stdout=subprocess.DEVNULL)
        return path

    def weightsmith(self, *arguments: object) -> list[object]:
        return [sys.executable, "-m", "weightsmith", *arguments]

    def module(self, name: str, *arguments: object) -> list[object]:
        return [sys.executable, "-m", f"benchmarks.{name}", *arguments]

    def floor(self, *inputs: Path, write: bool = True, direct: bool = False) -> Job:
        options = [*(["--output", self.out] if write else []), *(["--direct"] if direct else [])]
        name = f"floor: read {len(inputs)}" + ", write 1" * write + ", direct" * direct
        return Job(name, self.module("peers.floor", *inputs, *options), "floor")


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak: int  # bytes
    read: int  # bytes from the disk


def measure(comparison: Comparison, bench: Bench, repeats: int) -> list[dict]:
    """Jobs take turns, so that drift in the machine's speed falls on all alike."""
    runs: dict[str, list[Run]] = {job.name: [] for job in comparison.jobs}
    for repeat in range(repeats):
        for job in comparison.jobs:
            if not (job.once and repeat):
                runs[job.name].append(_run_as_stated(job, bench, comparison))
    shutil.rmtree(bench.out, ignore_errors=True)
    return [
        {
            "job": job.name,
            "role": job.role,
            "seconds": statistics.median(run.seconds for run in runs[job.name]),
            "all_seconds": [round(run.seconds, 2) for run in runs[job.name]],
            "cpu_seconds": statistics.median(run.cpu_seconds for run in runs[job.name]),
            "peak_mb": max(run.peak for run in runs[job.name]) / 1e6,
        }
        for job in comparison.jobs
    ]


def compile_kernels(comparison: Comparison, bench: Bench) -> None:
    """Run our jobs once, so that no timed run has to compile."""
    for job in comparison.jobs:
        if job.role in ("ours", "baseline") and not job.once:
            run_once(job, bench, [], warm=True)


def _run_as_stated(job: Job, bench: Bench, comparison: Comparison) -> Run:
    """Some virtual machines empty the page cache by themselves, so repeat a short run that lost its cached inputs."""
    for _ in range(3):
        run = run_once(job, bench, comparison.inputs, warm=not comparison.is_cold)
        if comparison.is_cold or job.once or job.role == "peer" or run.read < 500e6:
            break
    return run


def _evict(inputs: list[Path]) -> None:
    """Otherwise a job would find whatever the one before it left in the cache. Linux only."""
    for path in (path for folder in inputs for path in (folder, *folder.rglob("*")) if path.is_file()):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def run_once(job: Job, bench: Bench, inputs: list[Path], warm: bool) -> Run:
    if warm and inputs:
        subprocess.run(list(map(str, bench.floor(*inputs, write=False).command)), check=True, cwd=ROOT)
    shutil.rmtree(bench.out, ignore_errors=True)
    os.sync()
    if not warm:
        _evict(inputs)
    log = bench.folder / "last.log"
    environment = os.environ | {"HF_HUB_OFFLINE": "1"} | job.environment
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    with log.open("wb") as output:
        started = time.perf_counter()
        process = subprocess.Popen(list(map(str, job.command)), stdout=output, stderr=output, cwd=ROOT, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in job.statuses:
        sys.exit(f"{job.name} ended with status {process.returncode}:\n{log.read_text()[-3000:]}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    cpu_seconds = usage.ru_utime + usage.ru_stime
    if job.times_itself:
        seconds, cpu_seconds = map(float, log.read_text().splitlines()[-1].split())
    return Run(seconds, cpu_seconds, peak, usage.ru_inblock * 512)
