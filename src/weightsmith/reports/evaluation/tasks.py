"""lm-evaluation-harness's tasks, run on a model that is already in memory."""

import io
import os
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, fields
from difflib import get_close_matches
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from weightsmith.engine.digest import digest
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.extras import import_extra
from weightsmith.reports.evaluation.metrics import Metric

BOOTSTRAP_DRAWS = 1000  # for the errors that have no formula
SEED = 1234  # that of lm-eval's command line, so that the few-shot examples are the same


@dataclass(frozen=True)
class Tasks:
    """`names` are those of tasks, groups or tags, or the paths of YAML files."""

    names: tuple[str, ...] = ()
    include_path: str | None = None
    num_fewshot: int | None = None
    batch_size: int = 1
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    shows_progress: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def _loaded(self) -> Any:
        """The tasks and groups with their data. They are kept, since a search runs them many times."""
        if not self.names:
            return {"tasks": {}, "groups": {}}
        if self.include_path is not None and not os.path.isdir(self.include_path):
            raise WeightsmithError(f"`include_path` needs a folder of tasks in YAML, and {self.include_path} is none.")
        with self._run_harness(f"lm-eval cannot load {abridge(self.names)}"):
            try:
                loaded = self._find_tasks().load(list(self.names))
            except StopIteration:  # which is all that `datasets` says of it
                raise WeightsmithError(f"A data file of {abridge(self.names)} is empty. Add examples to it.") from None
            for task in loaded["tasks"].values():
                if (own := task.get_config("num_fewshot")) != 0:  # a task's own 0 stands, as on lm-eval's command line
                    task.set_config("num_fewshot", (own or 0) if self.num_fewshot is None else self.num_fewshot)
        refuse(
            f"The task {name} runs code that the model writes, which weightsmith never does. Use lm-eval itself."
            for name, task in loaded["tasks"].items()
            if getattr(task, "UNSAFE_CODE", False)
        )
        return loaded

    def _find_tasks(self) -> Any:
        for include_defaults in (False, True):  # indexing lm-eval's own tasks takes many seconds
            manager = _import("tasks").TaskManager(include_path=self.include_path, include_defaults=include_defaults)
            if not (unknown := [n for n in self.names if n not in manager.all_tasks and not os.path.isfile(n)]):
                return manager
            if unknown[0].endswith((".yaml", ".yml")):
                raise WeightsmithError(f"{unknown[0]} is not a file. Give the path of a task in YAML, or its name.")
        close = "".join(f" Did you mean {name}?" for name in get_close_matches(unknown[0], manager.all_tasks, 1))
        raise WeightsmithError(f"lm-eval has no task {unknown[0]}.{close} Give a folder of your own as `include_path`.")

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(task.eval_docs) for name, task in self._loaded["tasks"].items()}

    @property
    def reported(self) -> list[str]:
        """The outermost groups that have figures of their own, and the tasks outside them."""
        groups = [group for group in self._loaded["groups"].values() if group.aggregate_metric_list]
        inner = {task.task_name for group in groups for task in group.get_all_tasks()}
        inner |= {subgroup.name for group in groups for subgroup in group.get_all_groups()}
        return [name for name in (*(group.name for group in groups), *self._loaded["tasks"]) if name not in inner]

    def fingerprint(self) -> str:
        """Hash what decides the scores: the settings, the prompts' templates and the examples."""
        settings = self.num_fewshot, self.apply_chat_template, self.fewshot_as_multiturn
        contents = [
            ({k: v for k, v in task.dump_config().items() if k != "fewshot_config"}, repr(list(task.eval_docs)))
            for task in self._loaded["tasks"].values()
        ]
        return digest((settings, [(_drop_functions(config), examples) for config, examples in contents]))

    def score(self, module: Any, tokenizer: Any, choose: Callable[[int], list[int]]) -> dict[str, Metric]:
        """Run the examples that `choose` picks out of each task's number of them."""
        if not self.names:
            return {}
        loaded, sizes = self._loaded, self.sizes
        with self._run_harness(f"lm-eval cannot run {abridge(self.names)}"):
            evaluate, wrap = _import("evaluator").evaluate, _import("models.huggingface").HFLM
            for task in loaded["tasks"].values():
                task.set_fewshot_seed(seed=SEED)
            # simple_evaluate would also ask the Hub about the model, and survey the machine, on every call.
            found = evaluate(
                lm=wrap(module, backend="causal", tokenizer=tokenizer, batch_size=self.batch_size),
                task_dict=loaded,
                samples={name: chosen for name, size in sizes.items() if len(chosen := choose(size)) < size},
                bootstrap_iters=BOOTSTRAP_DRAWS,
                log_samples=False,
                apply_chat_template=self.apply_chat_template and bool(tokenizer.chat_template),
                fewshot_as_multiturn=self.fewshot_as_multiturn,
            )
        return {key: metric for name in self.reported for key, metric in _list_metrics(name, found)}

    @contextmanager
    def _run_harness(self, action: str) -> Iterator[None]:
        """Keep lm-eval's prints out of our results, and its seeds out of the caller's generators."""
        from weightsmith.reports.verify.loading import explain_errors

        os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # `datasets` would report even a local file's use
        os.environ.setdefault("DISABLE_MULTIPROC", "1")  # the bootstrap would fork a process that holds a model
        with ExitStack() as stack:
            stack.enter_context(explain_errors(action))
            stack.enter_context(redirect_stdout(io.StringIO()))
            stack.enter_context(redirect_stderr(sys.stderr if self.shows_progress else io.StringIO()))
            stack.callback(random.setstate, random.getstate())
            stack.callback(np.random.set_state, np.random.get_state())
            random.seed(0)
            np.random.seed(SEED)
            yield


def _import(module: str) -> Any:
    return import_extra(f"lm_eval.{module}", "search", "`tasks`")


def _drop_functions(value: Any) -> Any:
    """A function prints as its address, which differs from run to run."""
    if isinstance(value, Mapping):
        return {key: _drop_functions(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(_drop_functions, value))
    return None if callable(value) else str(value)


def _list_metrics(task: str, found: Any) -> Iterator[tuple[str, Metric]]:
    """lm-eval's keys are METRIC,FILTER and METRIC_stderr,FILTER."""
    figures, directions = found["results"][task], found["higher_is_better"].get(task) or {}
    for key, value in figures.items():
        metric, comma, filter = key.partition(",")
        if comma and not metric.endswith("_stderr") and isinstance(value, Real):
            error = figures.get(f"{metric}_stderr,{filter}")
            stderr = float(error) if isinstance(error, Real) else None
            yield name_metric(task, key), Metric(float(value), stderr, directions.get(metric) is not False)


def name_metric(task: str, key: str) -> str:
    return f"{task}.{key.removesuffix(',none')}"
