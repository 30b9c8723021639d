"""One search: the inputs are scored, then the trials, and then the best trial on the data that was held out."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

from weightsmith.checkpoint import Checkpoint
from weightsmith.engine.digest import digest
from weightsmith.engine.guards import check_apart, list_local_files
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.history import Origin, list_origins
from weightsmith.kernels.dtypes import NAMED_FLOATS, DType
from weightsmith.naming.buffers import cast_weights
from weightsmith.reports.evaluation.data import Split
from weightsmith.reports.evaluation.loading import LoadedModel
from weightsmith.reports.evaluation.metrics import list_incomparable
from weightsmith.reports.evaluation.scoring import Scoring, check_scorable
from weightsmith.reports.verify.memory import check_fits, estimate_memory
from weightsmith.searching.objective import Objective
from weightsmith.searching.result import Contender, Findings, Standing, Trial
from weightsmith.searching.space import Point, Space
from weightsmith.searching.study import Proposal, Sampling, Study, open_study
from weightsmith.searching.templates import Template
from weightsmith.searching.workers import Job, Outcome, Pool, Worker, open_cluster, run_here

TABLE, PAGE = "trials.csv", "search.html"


@dataclass
class Search:
    template: Template
    space: Space
    objective: Objective
    scoring: Scoring
    sampling: Sampling
    inputs: Mapping[str, Checkpoint]
    for_transformers: Callable[[Checkpoint], Checkpoint]
    dtype: DType | None  # that the result will be saved in
    loaded: LoadedModel
    ray: str | None
    folder: Path | None
    progress: Callable[[str], None]
    warnings: list[str]

    def build(self, point: Point) -> Checkpoint:
        """Build a candidate as it would be saved."""
        model = self.for_transformers(self.template.build(self.space.gather(point)))
        check_scorable(model := replace(model, label="the merged model"))
        return model if self.dtype is None else replace(model, tensors=cast_weights(model.tensors, self.dtype))

    @cached_property
    def _typical(self) -> Checkpoint:
        return self.build(self.space.typical)

    @cached_property
    def _rivals(self) -> dict[str, Checkpoint]:
        """The inputs that can be run, each once."""
        rivals = {}
        for model, name in {model: name for name, model in self.inputs.items()}.items():
            try:
                check_scorable(model)
                rivals[name] = replace(self.for_transformers(model), label=name)
            except WeightsmithError as error:
                self.warnings.append(f"the input {name} is not scored: {error}")
        return rivals

    @property
    def _models(self) -> list[Checkpoint]:
        return [self._typical, *self._rivals.values()]

    @property
    def _origins(self) -> list[Origin]:
        return list(dict.fromkeys(origin for model in self._models for origin in list_origins(model.history)))

    @property
    def _splits(self) -> tuple[Split, ...]:
        return ("search", "held_out") if self.scoring.holdout else ("search",)

    def check(self) -> None:
        self.objective.check(self.scoring.sources)
        self.loaded.template, notes = self.scoring.find_template(self._models)
        self.warnings += [*notes, *self.scoring.list_warnings()]
        if self.ray is None:
            for model in self._models:
                check_fits(model, NAMED_FLOATS[self.loaded.dtype], device=self.loaded.device, argument="run_dtype")
        if self.folder:
            check_apart(self.folder.resolve(), self._origins)

    def run(self, resume: bool, overwrite: bool) -> tuple[Findings, Checkpoint]:
        with open_study(self.folder, self.space, self._describe_job(), resume, overwrite) as study:
            if study.records:
                self.progress(f"Resuming after {pluralise(len(study.records), 'trial')}")
            with self._open_pool() as pool:
                pool(self._list_input_jobs(study))
                pool(self._list_trial_jobs(study))
                trials = [self._describe_trial(number, study) for number in sorted(study.records)]
                if not (best := min(trials, key=lambda trial: trial.standing.cost)).standing.score:
                    raise WeightsmithError(f"Every trial failed. In the first, {best.standing.failure}")
                key = f"trial {best.number}"
                if self.scoring.holdout and not study.recall(key):
                    pool(iter([Job(self.build(best.point), ("held_out",), partial(study.keep, key))]))
            findings = self._conclude(trials, best, study)
            self._write(findings)
        return findings, self._record(findings)

    def _describe_job(self) -> dict[str, str]:
        parts = {
            "the merge or its inputs": [(model.tensors, model.files) for model in self._models],
            "the ranges": self.space,
            "the objective": self.objective,
            "the data or the scorer": self.scoring.fingerprint(),
            "the dtype": self.loaded.dtype,
        }
        return {name: digest(part) for name, part in parts.items()}

    def _open_pool(self) -> AbstractContextManager[Pool]:
        worker = Worker(self.scoring, self.loaded)
        if self.ray is None:
            return nullcontext(partial(run_here, worker))
        memory = max(estimate_memory([model], NAMED_FLOATS[self.loaded.dtype].itemsize) for model in self._models)
        files = list_local_files(self._origins)
        return open_cluster(self.ray, worker, files, memory, self.sampling.trials, self.progress)

    def _list_input_jobs(self, study: Study) -> Iterator[Job]:
        def finish(name: str, outcome: Outcome) -> None:
            standing = self._judge(outcome, "search")
            study.keep(f"input {name}", outcome)
            self.progress(f"Input {name}: {standing.score or standing.failure}")

        waiting = [name for name in self._rivals if not study.recall(f"input {name}")]
        return (Job(self._rivals[name], self._splits, partial(finish, name)) for name in waiting)

    def _list_trial_jobs(self, study: Study) -> Iterator[Job]:
        def finish(proposal: Proposal, outcome: Outcome) -> None:
            standing = self._judge(outcome, "search")
            study.finish(proposal, outcome, standing.cost)
            values = abridge(self._describe_trial(proposal.number, study).describe_values())
            result = standing.score or f"failed, since {standing.failure}"
            self.progress(
                f"Trial {proposal.number} of {max(self.sampling.trials, proposal.number)}, {values}: {result}"
            )

        for proposal in study.propose(self.sampling):
            if known := next((outcome for point, outcome in study.records.values() if point == proposal.point), None):
                finish(proposal, Outcome(known.scores, known.failure))
                continue
            try:
                model = self.build(proposal.point)
            except WeightsmithError as error:  # such as weights that sum to 0
                finish(proposal, Outcome(failure=str(error)))
            else:
                yield Job(model, ("search",), partial(finish, proposal))

    def _judge(self, outcome: Outcome, split: Split) -> Standing:
        if outcome.failure:
            return Standing(None, {}, outcome.failure)
        score = self.objective.apply(metrics := outcome.scores[split])
        if not math.isfinite(score.value):
            return Standing(None, metrics, f"{self.objective.describe(metrics)} is {score.value}")
        return Standing(score, metrics)

    def _describe_trial(self, number: int, study: Study) -> Trial:
        point, outcome = study.records[number]
        costs = outcome.computed, outcome.merge_seconds, outcome.score_seconds
        return Trial(number, self.space.gather(point), point, self._judge(outcome, "search"), *costs)

    def _conclude(self, trials: list[Trial], best: Trial, study: Study) -> Findings:
        def judge(key: str, split: Split) -> Standing:
            return self._judge(study.recall(key) or Outcome(failure="it was not scored"), split)

        def describe(name: str, key: str, searched: Standing) -> Contender:
            return Contender(name, searched, judge(key, "held_out") if self.scoring.holdout else None)

        winner = describe(f"trial {best.number}", f"trial {best.number}", best.standing)
        inputs = [describe(name, f"input {name}", judge(f"input {name}", "search")) for name in self._rivals]
        rival = min((one for one in inputs if one.final.score), key=lambda one: one.final.cost, default=None)
        lead = (
            self.objective.measure_lead(winner.final.metrics, rival.final.metrics)
            if rival and winner.final.score
            else None
        )
        terms = list(self.objective.list_terms(best.standing.metrics)[0])
        outcomes = [*(r.outcome for r in study.records.values()), *(study.recall(f"input {n}") for n in self._rivals)]
        from_loading = dict.fromkeys(outcome.warning for outcome in outcomes if outcome and outcome.warning)
        return Findings(
            objective=self.objective.describe(best.standing.metrics),
            terms=terms,
            sampler=self.sampling.sampler,
            trials=trials,
            best=best,
            recipe=self.template.write(best.values),
            winner=winner,
            inputs=inputs,
            best_input=rival,
            lead=lead,
            examples={split: self.scoring.count_examples(split) for split in self._splits},
            warnings=(*self.warnings, *from_loading, *self._list_warnings(trials, inputs, terms)),
        )

    def _list_warnings(self, trials: list[Trial], inputs: list[Contender], terms: list[str]) -> Iterator[str]:
        if failed := [trial for trial in trials if not trial.standing.score]:
            yield f"{pluralise(len(failed), 'trial')} failed; in trial {failed[0].number}, {failed[0].standing.failure}"
        standings = [*(trial.standing for trial in trials), *(one.searched for one in inputs)]
        if names := [name for name in list_incomparable([one.metrics for one in standings]) if name in terms]:
            advice = "; --objective text.bits_per_byte can" if any(name.startswith("text.") for name in names) else ""
            yield f"the models split the data into different tokens, so {abridge(names)} cannot compare them{advice}"

    def _write(self, findings: Findings) -> None:
        if self.folder:
            recipe = findings.recipe.rstrip("\n") + "\n"
            for name, text in {
                self.template.file_name: recipe,
                TABLE: findings.to_csv(),
                PAGE: findings.to_html(),
            }.items():
                (self.folder / name).write_text(text, encoding="utf-8")

    def _record(self, findings: Findings) -> Checkpoint:
        """Return the best model, with the search in its history. That it may equal an input is no reason to refuse."""
        model = self.template.build(findings.best.values)
        parameters = {"values": findings.best.values, "objective": findings.objective, "trials": len(findings.trials)}
        return model.with_step("search", parameters, {"model": model}, model.history.checks._replace(baseline=None))
