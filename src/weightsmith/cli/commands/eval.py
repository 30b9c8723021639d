from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli import scoring
from weightsmith.cli.saving import Config, Device, Stream, Threads
from weightsmith.cli.terminal import say, show, show_json, show_table
from weightsmith.errors import escape

if TYPE_CHECKING:
    from weightsmith.reports.evaluation.result import Evaluation


def command(
    models: Annotated[list[str], Argument(metavar="MODEL...", help="The models to score, in any format.")],
    text: scoring.Text = None,
    chat: scoring.Chat = None,
    task: scoring.Task = None,
    against: Annotated[
        str | None, Option(metavar="MODEL", help="Also measure how far the predictions are from this model's.")
    ] = None,
    limit: scoring.Limit = None,
    max_length: scoring.MaxLength = 2048,
    include_path: scoring.IncludePath = None,
    num_fewshot: scoring.NumFewshot = None,
    apply_chat_template: scoring.ApplyChatTemplate = False,
    batch_size: scoring.BatchSize = 1,
    config: Config = None,
    dtype: scoring.RunDtype = "float32",
    device: Device = "cpu",
    threads: Threads = None,
    stream: Stream = False,
    json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only the results and warnings.")] = False,
) -> None:
    """Score models on text, chats and lm-eval's tasks."""
    from weightsmith.formats.registry import lending_config

    with ws.streaming(stream), lending_config(config):
        found = ws.evaluate(
            *models,
            text=scoring.take_one(text, "--text"),
            chat=scoring.take_one(chat, "--chat"),
            tasks=scoring.split_tasks(task),
            against=against,
            limit=limit,
            max_length=max_length,
            include_path=include_path,
            num_fewshot=num_fewshot,
            apply_chat_template=apply_chat_template,
            batch_size=batch_size,
            dtype=dtype,
            device=device,
            threads=threads,
            progress=None if quiet else say,
        )
    if json:
        show_json(found.to_dict())
    else:
        _show_scores(found)
    for warning in found.warnings:
        say(f"warning: {escape(warning)}")


def _show_scores(found: "Evaluation") -> None:
    columns = found.scores.values()
    names = max(columns, key=len)  # the reference has fewer
    show_table([("", *found.scores), *((n, *(str(c.get(n, "-")) for c in columns)) for n in names)], numbers_from=1)
    counts = ", ".join(f"{name} {count:,}" for name, count in found.examples.items())
    show(escape(f"± is one standard error. Examples: {counts}."))
