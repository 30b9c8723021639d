"""Scoring models on text, chats and tasks."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace

from weightsmith.api.arguments import as_list
from weightsmith.api.conversion import convert_if_needed
from weightsmith.api.model import Model, ModelLike, to_checkpoint
from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.engine.options import check_threads, parse_dtype
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.extras import check_extra
from weightsmith.formats.registry import Location
from weightsmith.history import Origin
from weightsmith.kernels.backend import resolve_device
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.reports.evaluation.data import Chat, read_chats, read_passages
from weightsmith.reports.evaluation.result import Evaluation
from weightsmith.reports.evaluation.scoring import Scoring, check_scorable
from weightsmith.reports.evaluation.tasks import Tasks


def evaluate(
    *models: ModelLike,
    text: Location | Sequence[str] | None = None,
    chat: Location | Sequence[Chat] | None = None,
    tasks: Sequence[str] = (),
    against: ModelLike | None = None,
    limit: int | None = None,
    max_length: int = 2048,
    include_path: Location | None = None,
    num_fewshot: int | None = None,
    apply_chat_template: bool = False,
    batch_size: int = 1,
    dtype: object = "float32",
    device: str = "cpu",
    threads: int | None = None,
    progress: Callable[[str], None] | None = None,
) -> Evaluation:
    """Score models side by side. Needs the `torch` extra, and for `tasks` the `search` extra.

    `text` and `chat` are files, or lists of documents and of chats. `against` adds how far each model's predictions
    are from that model's. A model that is not saved yet is scored as it would be written.
    """
    if not models:
        raise WeightsmithError("Give at least one model to score.")
    if text is None and chat is None and not tasks:
        raise WeightsmithError("Give `text`, `chat` or `tasks`, to score the models on.")
    if against is not None and text is None and chat is None:
        raise WeightsmithError("`against` compares predictions token by token, so it needs `text` or `chat`.")
    check_threads(threads)
    work = parse_dtype(dtype)
    harness = describe_tasks(tasks, include_path, num_fewshot, apply_chat_template, batch_size)
    harness = replace(harness, shows_progress=progress is not None and sys.stderr.isatty())
    scoring, device = read_scoring("eval", text, chat, harness, limit, max_length), resolve_device(device)
    opened = _open_all(models, against)
    reference = None if against is None else next(iter(opened.values()))

    from weightsmith.reports.verify.memory import check_fits  # psutil comes with the extra

    for model in opened.values():
        check_scorable(model)
        check_fits(model, work, None if model is reference else reference, device)

    from weightsmith.reports.evaluation.loading import LoadedModel  # imports torch
    from weightsmith.reports.evaluation.run import run

    label = reference.label if reference else None
    return run(opened, label, scoring, LoadedModel(work.name, device, threads), progress or (lambda _: None))


def describe_tasks(
    names: Sequence[str], include_path: Location | None, num_fewshot: int | None, apply_template: bool, batch_size: int
) -> Tasks:
    _check_at_least(num_fewshot=(num_fewshot, 0), batch_size=(batch_size, 1))
    folder = None if include_path is None else os.path.expanduser(include_path)
    listed = tuple(dict.fromkeys(map(os.path.expanduser, as_list(names))))
    return Tasks(listed, folder, num_fewshot, batch_size, apply_template)


def read_scoring(
    command: str,
    text: Location | Sequence[str] | None,
    chat: Location | Sequence[Chat] | None,
    tasks: Tasks,
    limit: int | None,
    max_length: int,
) -> Scoring:
    """Read the data, and check that the libraries are there to score it."""
    _check_at_least(limit=(limit, 1), max_length=(max_length, 2))
    if not tasks.names and replace(tasks, shows_progress=False) != Tasks():
        raise WeightsmithError("`include_path`, `num_fewshot`, `apply_chat_template` and `batch_size` need `tasks`.")
    passages, chats = () if text is None else read_passages(text, max_length), () if chat is None else read_chats(chat)
    if tasks.names:
        check_extra(("lm_eval", "accelerate"), "search", "`tasks`")
    check_extra(("torch", "transformers", "psutil"), "torch", command)
    return Scoring(passages, chats, tasks, max_length=max_length, limit=limit)


def for_transformers(model: Checkpoint) -> Checkpoint:
    """Convert a model if need be, and tie or untie its head as saving would."""
    return resolve_weight_tying(convert_if_needed(model)) if model.kind is Kind.WEIGHTS else model


def _open_all(models: Sequence[ModelLike], against: ModelLike | None) -> dict[str, Checkpoint]:
    """Open the models by their labels, each once, and the reference first."""
    opened: dict[str, Checkpoint] = {}
    given = {} if against is None else {"the reference": against}
    given |= {f"model {number}": model for number, model in enumerate(models, 1) if model is not against}
    for place, model in given.items():
        checkpoint = to_checkpoint(model)
        is_computed = isinstance(model, Model) and not isinstance(checkpoint.history, Origin)
        label = place if is_computed else checkpoint.label
        opened.setdefault(label, replace(for_transformers(checkpoint), label=label))
    return opened


def _check_at_least(**arguments: tuple[int | None, int]) -> None:
    refuse(
        f"`{name}` must be at least {least}, not {value}."
        for name, (value, least) in arguments.items()
        if value is not None and value < least
    )
