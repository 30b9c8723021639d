"""Finding the numbers that give the best merge."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from weightsmith.api.arguments import as_dict, as_list, to_integer
from weightsmith.api.evaluation import describe_tasks, for_transformers, read_scoring
from weightsmith.api.model import Model, ModelLike, to_checkpoint, to_model
from weightsmith.api.recipes import Document, RecipeInputs, read_yaml
from weightsmith.engine.options import check_threads, parse_dtype, parse_size
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.extras import check_extra
from weightsmith.formats.registry import Location
from weightsmith.kernels.backend import check_device_name, resolve_device
from weightsmith.operations.arithmetic.expression import check_names, list_names
from weightsmith.reports.evaluation.data import Chat
from weightsmith.reports.evaluation.scoring import Scorer
from weightsmith.reports.evaluation.tasks import Tasks
from weightsmith.searching import evolve
from weightsmith.searching.objective import Objective
from weightsmith.searching.result import Findings
from weightsmith.searching.space import Range, Space, parse_space
from weightsmith.searching.templates import ExpressionTemplate, RecipeTemplate, Template, make_recipe_template


@dataclass(frozen=True)
class SearchResult(Findings):
    model: Model


def search(
    merge: Location | Document | Sequence[Document],
    models: Mapping[str, ModelLike] | None = None,
    *,
    vary: Mapping[str, Range] | None = None,
    layer_groups: int | Mapping[str, int] = 1,
    text: Location | Sequence[str] | None = None,
    chat: Location | Sequence[Chat] | None = None,
    tasks: Sequence[str] = (),
    scorer: Scorer | None = None,
    objective: str | Mapping[str, float] | None = None,
    trials: int | None = None,
    sampler: str | None = None,
    seed: int = 0,
    holdout: float = 0.25,
    exclude: Sequence[str] = (),
    limit: int | None = None,
    max_length: int = 2048,
    include_path: Location | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    batch_size: int = 1,
    dtype: object = None,
    run_dtype: object = "float32",
    device: str = "cpu",
    threads: int | None = None,
    memory: int | str | None = None,
    ray: str | None = None,
    study: Location | None = None,
    resume: bool = False,
    overwrite: bool = False,
    preflight: Callable[[Model], object] | None = None,
    progress: Callable[[str], None] | None = None,
) -> SearchResult:
    """Vary numbers in an expression, a recipe or mergekit-evolve's genome, and find the best model.

    `vary` gives each name a `(low, high)` or a list of values. `scorer(model, tokenizer)` gets the transformers model
    and returns a number, of which higher is better. `dtype` is the one that the result will be saved in. `study` is a
    folder for the trials and the reports. `preflight` gets one candidate before any is scored, and may raise to stop
    the search. Needs the `search` extra.
    """
    check_threads(threads)
    check_device_name(device)
    if resume and study is None:
        raise WeightsmithError("`resume=True` needs `study`, the folder that has the trials.")
    work, saved = parse_dtype(run_dtype), None if dtype is None else parse_dtype(dtype)
    harness = describe_tasks(tasks, include_path, num_fewshot, apply_chat_template, batch_size)
    models, vary, seed, warnings = as_dict(models), as_dict(vary), to_integer(seed), list[str]()
    documents, label = (None, "The expression") if _is_expression(merge) else read_yaml(merge, "recipe", warnings)
    evolution = evolve.read_evolution(documents[0], label) if documents and evolve.is_evolution(documents) else None
    if evolution:
        harness, limit = _join_tasks(harness, evolution.tasks), evolution.limit if limit is None else limit
    if text is None and chat is None and not harness.names and scorer is None:
        raise WeightsmithError("Give `text`, `chat`, `tasks` or `scorer`, to score the candidates on.")
    check_extra(["optuna"], "search", "search")
    scoring = replace(read_scoring("search", text, chat, harness, limit, max_length), scorer=scorer)

    template: Template
    opener = RecipeInputs(models)
    blank = RecipeTemplate(lambda _: (), label, opener, seed, as_list(exclude), warnings)
    if evolution:
        if layer_groups != 1:
            raise WeightsmithError(f"`layer_groups` does not apply to a genome. Set layer_granularity in {label}.")
        inputs = {name: opener.model(name) for name in (*evolution.genome.models, evolution.genome.base) if name}
        genome = evolution.genome.fit_to(next(iter(inputs.values())))
        space, template = genome.describe_space(vary, not evolution.random_init), replace(blank, fill=genome.fill)
        scoring, sampler = replace(scoring, shuffle=evolution.shuffle), sampler or "cmaes"
        trials = evolve.TRIALS if trials is None else trials
    else:
        space = parse_space(vary, layer_groups)
        if documents is None:
            template = _make_expression_template(str(merge), models, space, as_list(exclude))
        else:
            template = make_recipe_template(documents, space, blank)
        inputs = dict(template.list_inputs(space.gather(space.typical)))
    if isinstance(template, RecipeTemplate):
        used = {*inputs, *template.list_locations(space.gather(space.typical))}
        refuse(f"{name} is given, but {label} does not use it." for name in models if name not in used)

    from weightsmith.reports.evaluation.loading import LoadedModel  # imports torch
    from weightsmith.searching.checks import check_each_varies, choose_sampling, hold_out
    from weightsmith.searching.run import Search

    sampling = choose_sampling(space, sampler, trials, seed)
    scoring, notes = hold_out(scoring, holdout)
    budget = None if memory is None else parse_size(memory)
    job = Search(
        template=template,
        space=space,
        objective=_choose_objective(objective, evolution, scoring.sources),
        scoring=scoring,
        sampling=sampling,
        inputs=inputs,
        for_transformers=for_transformers,
        dtype=saved,
        loaded=LoadedModel(work.name, resolve_device(device) if ray is None else device, threads, budget),
        ray=ray,
        folder=None if study is None else Path(study).expanduser(),
        progress=progress or (lambda _: None),
        warnings=notes,
    )
    job.check()
    if not evolution:  # a gene may count only together with others, as in slerp
        check_each_varies(space, job.build)
    if preflight:
        preflight(to_model(template.build(space.gather(space.typical))))
    findings, best = job.run(resume, overwrite)
    return SearchResult(**vars(findings), model=to_model(best))


def _is_expression(merge: object) -> bool:
    if not isinstance(merge, str):
        return False
    return not (os.path.isfile(os.path.expanduser(merge)) or merge.lower().endswith((".yml", ".yaml", ".json")))


def _make_expression_template(text: str, models: Mapping[str, ModelLike], space: Space, exclude: list[str]) -> Template:
    used, varied = list_names(text), [variable.name for variable in space.variables]
    refuse(f"{name} is a model, so it cannot be varied." for name in varied if name in models)
    refuse(f"{name} varies nothing, since the expression does not use it." for name in varied if name not in used)
    check_names([name for name in used if name not in varied], models)
    if len({variable.groups for variable in space.variables} - {1}) > 1:
        raise WeightsmithError("In an expression, `layer_groups` must be the same for all the names that have any.")
    return ExpressionTemplate(text, {name: to_checkpoint(model) for name, model in models.items()}, exclude)


def _join_tasks(given: Tasks, in_file: Tasks) -> Tasks:
    """Add the file's tasks and settings to those that were given, which take precedence."""
    changes: dict[str, Any] = {key: value for key, value in vars(given).items() if value != getattr(Tasks(), key)}
    changes["names"] = tuple(dict.fromkeys((*in_file.names, *given.names)))
    return replace(in_file, **changes)


def _choose_objective(
    given: str | Mapping[str, float] | None, evolution: evolve.Evolution | None, sources: Sequence[str]
) -> Objective:
    if given:
        return Objective({given: 1.0} if isinstance(given, str) else {n: float(w) for n, w in given.items()})
    if not (evolution and evolution.tasks.names):
        return Objective(dict.fromkeys(sources, 1.0))
    if others := [source for source in sources if source not in evolution.tasks.names]:
        raise WeightsmithError(f"The genome's file gives {others[0]} no weight. Name all that counts in `objective`.")
    return evolution.objective
