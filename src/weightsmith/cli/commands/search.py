import os
import re
import runpy
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

import weightsmith as ws
from weightsmith.cli import scoring
from weightsmith.cli.commands.calc import parse_bindings
from weightsmith.cli.saving import Output, Saver, add_save_options
from weightsmith.cli.terminal import say, show, show_json, show_table
from weightsmith.cli.values import parse_pairs
from weightsmith.errors import abridge, escape

if TYPE_CHECKING:
    from weightsmith.searching.result import Findings

_RANGE = re.compile(r"\w+=[-\d.]+([:,][-\d.]+)+")


@add_save_options
def command(
    saver: Saver,
    merge: Annotated[
        str,
        Argument(
            metavar="EXPRESSION|RECIPE.yml", help='As in "bio + s*(chat - base)"; a recipe; or mergekit-evolve\'s YAML.'
        ),
    ],
    output: Output,
    models: Annotated[list[str] | None, Argument(metavar="[NAME=MODEL]...", help="The model for each name.")] = None,
    vary: Annotated[
        list[str] | None, Option(metavar="NAME=RANGE", help="As in s=0:1.5, s=0:1.5:0.25 or s=0,0.5,1. Repeatable.")
    ] = None,
    layer_groups: Annotated[
        list[str] | None, Option(metavar="[NAME=]N", help="Find a value for each of N groups of layers. Repeatable.")
    ] = None,
    text: scoring.Text = None,
    chat: scoring.Chat = None,
    task: scoring.Task = None,
    scorer: Annotated[
        str | None, Option(metavar="FILE.py:NAME", help="Your function of (model, tokenizer); higher is better.")
    ] = None,
    objective: Annotated[
        list[str] | None,
        Option(metavar="METRIC[=WEIGHT]", help="As in chat=2 or arc_easy.acc_norm. Repeatable. By default all count."),
    ] = None,
    trials: Annotated[int | None, Option(metavar="N", help="In all, also with --resume. By default 20.")] = None,
    sampler: Annotated[str | None, Option(metavar="NAME", help="grid, gp, tpe, cmaes or random.")] = None,
    seed: Annotated[int, Option(metavar="N", help="For the sampler, and for DARE and DELLA.")] = 0,
    holdout: Annotated[float, Option(metavar="SHARE", help="Of the data, kept back to judge the winner.")] = 0.25,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave these tensors unmerged. Repeatable.")
    ] = None,
    study: Annotated[
        str | None, Option(metavar="FOLDER", help="For the trials and the reports. By default OUT.search.")
    ] = None,
    limit: scoring.Limit = None,
    max_length: scoring.MaxLength = 2048,
    include_path: scoring.IncludePath = None,
    num_fewshot: scoring.NumFewshot = None,
    apply_chat_template: scoring.ApplyChatTemplate = False,
    batch_size: scoring.BatchSize = 1,
    run_dtype: scoring.RunDtype = "float32",
) -> None:
    """Find the numbers that give the best merge, and write that model.

    --resume also keeps the trials, and --ray and --device also apply to them.
    """
    if binding := next(filter(_RANGE.fullmatch, models or ()), None):
        raise ws.WeightsmithError(f"{binding} looks like a range. Give --vary before each range.")
    folder = _choose_study(study, output)
    is_remote = saver.ray not in (None, "local")

    def check_output(candidate: "ws.Model") -> None:
        (saver if saver.dry_run else replace(saver, dry_run=True, quiet=True, json=False)).save(candidate, output)
        if saver.dry_run:
            raise Exit

    with ws.streaming(saver.stream or saver.dry_run or is_remote):  # each trial reads the inputs again
        found = ws.search(
            merge,
            parse_bindings(models or ()),
            vary=parse_pairs("--vary", "NAME=RANGE", vary),
            layer_groups=_parse_layer_groups(layer_groups or ()),
            text=scoring.take_one(text, "--text"),
            chat=scoring.take_one(chat, "--chat"),
            tasks=scoring.split_tasks(task),
            scorer=None if scorer is None else _load_function(scorer),
            objective=_parse_objective(objective or ()),
            trials=trials,
            sampler=sampler,
            seed=seed,
            holdout=holdout,
            exclude=exclude or (),
            limit=limit,
            max_length=max_length,
            include_path=include_path,
            num_fewshot=num_fewshot,
            apply_chat_template=apply_chat_template,
            batch_size=batch_size,
            dtype=saver.dtype,
            run_dtype=run_dtype,
            device=saver.device,
            threads=saver.threads,
            memory=saver.memory,
            ray=saver.ray,
            study=folder,
            resume=saver.resume,
            overwrite=saver.overwrite,
            preflight=check_output,
            progress=None if saver.quiet else say,
        )
    if saver.json:
        show_json(found.to_dict() | {"output": output, "study": folder})
    elif not saver.quiet:
        _show_findings(found, folder)
    is_silent = saver.json or saver.quiet
    for warning in (*found.warnings, *([found.verdict] if is_silent and not found.beats_inputs else ())):
        say(f"warning: {escape(warning)}")
    replace(saver, ray=saver.ray if is_remote else None, json=False, quiet=is_silent).save(found.model, output)


def _choose_study(given: str | None, output: str) -> str:
    if "://" in output:
        return given or f"{os.path.basename(os.path.normpath(output))}.search"
    place = Path(output).expanduser()
    folder = given or f"{place if place.name not in ('', '..') else place.resolve()}.search"
    if Path(folder).expanduser().resolve().is_relative_to(place.resolve()):
        raise ws.WeightsmithError(f"--study must lie outside {output}, which will hold only the model.")
    return folder


def _parse_layer_groups(texts: Sequence[str]) -> int | dict[str, int]:
    try:
        if len(texts) == 1 and "=" not in texts[0]:
            return int(texts[0])
        return {name: int(count) for name, count in parse_pairs("--layer-groups", "NAME=N", texts).items()} or 1
    except ValueError:
        raise ws.WeightsmithError(f"--layer-groups takes a whole number, not {abridge(texts)}.") from None


def _parse_objective(texts: Sequence[str]) -> dict[str, float]:
    terms = parse_pairs("--objective", "NAME=WEIGHT", [text if "=" in text else f"{text}=1" for text in texts])
    try:
        return {name: float(weight) for name, weight in terms.items()}
    except ValueError:
        raise ws.WeightsmithError(
            f"Cannot read --objective {abridge(texts)}. Write each term as chat, or as chat=0.5."
        ) from None


def _load_function(location: str) -> Callable[[Any, Any], float]:
    path, _, name = location.rpartition(":")
    if not os.path.isfile(path := os.path.expanduser(path)):
        raise ws.WeightsmithError(f"--scorer takes a file and a function in it, as in score.py:score, not {location}.")
    try:
        function: Callable[[Any, Any], float] | None = runpy.run_path(path).get(name)
    except Exception as error:
        raise ws.WeightsmithError(f"{path} failed: {type(error).__name__}: {error}") from None
    if function is None or not callable(function):
        raise ws.WeightsmithError(f"{path} has no function called {name}.")
    return function


def _show_findings(found: "Findings", folder: str) -> None:
    direction = "higher" if found.higher_is_better else "lower"
    rows = [(f"{found.objective} ({direction} is better)", "searched", "held out")]
    for one in (found.winner, *found.inputs):
        name = f"{one.name}: {abridge(found.best.describe_values(), 3)}" if one is found.winner else one.name
        rows.append((name, str(one.searched.score or "failed"), str(one.final.score or "failed")))
        for term in found.terms if len(found.terms) > 1 else ():
            rows.append((f"  {term}", str(one.searched.metrics.get(term, "-")), str(one.final.metrics.get(term, "-"))))
    show_table([row if found.winner.held_out else row[:2] for row in rows], numbers_from=1)
    show(escape(found.verdict))
    if "\n" not in found.recipe:
        show(escape(f"The best expression is {found.recipe}"))
    show(escape(f"The plots are in {os.path.join(folder, 'search.html')}, beside the table of trials and the recipe."))
