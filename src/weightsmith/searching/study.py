"""The trials of a search, which Optuna proposes and stores."""

import itertools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optuna
from filelock import FileLock, Timeout
from optuna.distributions import FloatDistribution, IntDistribution
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

from weightsmith.engine.guards import list_contents
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.searching.space import Point, Space
from weightsmith.searching.workers import Outcome

JOURNAL, LOCK = "trials.journal", "trials.lock"


class Record(NamedTuple):
    point: Point
    outcome: Outcome


class Proposal(NamedTuple):
    number: int
    point: Point
    trial: Any


@dataclass(frozen=True)
class Sampling:
    sampler: str
    trials: int
    seed: int
    grid: Sequence[Point] = ()


class Study:
    """Optuna minimises each trial's cost. `records` has the finished trials, by their numbers from 1."""

    def __init__(self, study: Any, space: Space) -> None:
        self._study, self._space = study, space
        self.records: dict[int, Record] = {}
        for trial in study.get_trials(deepcopy=False):
            if stored := trial.user_attrs.get("record"):
                self.records[stored["number"]] = Record(stored["point"], Outcome.from_json(stored["outcome"]))
            if trial.state is TrialState.RUNNING:  # when the search was killed
                state = TrialState.COMPLETE if stored else TrialState.FAIL
                study.tell(trial.number, stored["cost"] if stored else None, state)

    def recall(self, key: str) -> Outcome | None:
        """Return what was kept of a model that is no trial."""
        stored = self._study.user_attrs.get(key)
        return Outcome.from_json(stored) if stored else None

    def keep(self, key: str, outcome: Outcome) -> None:
        self._study.set_user_attr(key, outcome.to_json())

    def propose(self, sampling: Sampling) -> Iterator[Proposal]:
        """Yield the trials that are still to do."""
        numbers = (number for number in itertools.count(1) if number not in self.records)
        if sampling.grid:
            done = {tuple(record.point.values()) for record in self.records.values()}
            points: Sequence[Point | None] = [point for point in sampling.grid if tuple(point.values()) not in done]
        else:
            points = [None] * (sampling.trials - len(self.records))
        for point, number in zip(points, numbers, strict=False):
            yield self._ask(number, point or (self._space.start if number == 1 else None), sampling)

    def finish(self, proposal: Proposal, outcome: Outcome, cost: float) -> None:
        """Record a trial. A failed one costs infinity, since a sampler keeps returning to a place with no value."""
        number, point, trial = proposal
        trial.set_user_attr("record", {"number": number, "point": point, "outcome": outcome.to_json(), "cost": cost})
        self._study.tell(trial, cost)
        self.records[number] = Record(point, outcome)

    def _ask(self, number: int, fixed: Point | None, sampling: Sampling) -> Proposal:
        axes = self._space.axes
        # Listed values go by their place in the list, so that the samplers know which are neighbours.
        distributions = {
            axis: IntDistribution(0, len(v.choices) - 1) if v.choices else FloatDistribution(v.low, v.high)
            for axis, v in axes.items()
        }
        # With a seed for each trial, a search that is resumed goes on as if it had never stopped.
        seed = int(np.random.SeedSequence([sampling.seed % 2**64, number]).generate_state(1)[0])
        sampler = _make_sampler("random" if fixed else sampling.sampler, seed, len(axes), sampling.trials)
        if fixed:
            given = {axis: v.choices.index(fixed[axis]) if v.choices else fixed[axis] for axis, v in axes.items()}
            sampler = optuna.samplers.PartialFixedSampler(given, sampler)
        self._study.sampler = sampler
        drawn = (trial := self._study.ask(distributions)).params
        point = {axis: v.choices[drawn[axis]] if v.choices else v.round(drawn[axis]) for axis, v in axes.items()}
        return Proposal(number, point, trial)


@contextmanager
def open_study(
    folder: Path | None, space: Space, job: Mapping[str, str], resume: bool, overwrite: bool
) -> Iterator[Study]:
    """Open the study in a folder, or in memory. `job` has a digest of each thing that the scores depend on."""
    with _silence_optuna(), _open_storage(folder, resume, overwrite) as storage:
        study = optuna.create_study(storage=storage, study_name="weightsmith", load_if_exists=True)
        before = study.user_attrs.get("job", job)
        if changed := [name for name in job if before.get(name) != job[name]]:
            raise WeightsmithError(
                f"The trials in {folder} cannot be resumed, since these have changed: {abridge(changed)}. Choose "
                "another folder with `study`, or start afresh with `overwrite=True` in place of `resume=True`."
            )
        study.set_user_attr("job", dict(job))
        yield Study(study, space)


@contextmanager
def _open_storage(folder: Path | None, resume: bool, overwrite: bool) -> Iterator[Any]:
    if folder is None:
        yield optuna.storages.InMemoryStorage()
        return
    journal = folder / JOURNAL
    if folder.exists() and not journal.exists() and (folder.is_file() or set(list_contents(folder)) - {folder / LOCK}):
        raise WeightsmithError(f"{folder} holds something other than a search. Choose another folder with `study`.")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # Unlike Optuna's own lock files, this one is released when the process is killed.
        (lock := FileLock(folder / LOCK, timeout=0)).acquire()
    except Timeout:
        raise WeightsmithError(f"Another search is using {folder}. Wait for it, or choose another `study`.") from None
    try:
        yield _open_journal(journal, lock, resume, overwrite)
    finally:
        lock.release()


def _open_journal(path: Path, lock: Any, resume: bool, overwrite: bool) -> Any:
    kept = path.read_bytes() if path.exists() else b""
    has_trials = b'"record"' in kept  # a search that never finished one has nothing to lose, and starts afresh
    if has_trials and not (resume or overwrite):
        raise WeightsmithError(
            f"{path.parent} has the trials of an earlier search. Go on with them with `resume=True`, or start afresh "
            "with `overwrite=True`."
        )
    path.touch()
    os.truncate(path, kept.rfind(b"\n") + 1 if resume and has_trials else 0)  # a full disk may have left half a line
    try:
        return optuna.storages.JournalStorage(JournalFileBackend(str(path), lock))
    except (ValueError, LookupError, TypeError):
        raise WeightsmithError(f"{path} is damaged. Start afresh with `overwrite=True` alone.") from None


def _make_sampler(name: str, seed: int, axes: int, trials: int) -> Any:
    at_random = min(max(4, axes + 2, trials // 5), 20)  # trials before the sampler's model is used
    if name == "gp":
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=at_random)
    if name == "tpe":
        return optuna.samplers.TPESampler(seed=seed, n_startup_trials=at_random, constant_liar=True)
    return optuna.samplers.CmaEsSampler(seed=seed) if name == "cmaes" else optuna.samplers.RandomSampler(seed=seed)


@contextmanager
def _silence_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)
