"""The options that say what a model is scored on, which `eval` and `search` share."""

import os
from typing import Annotated

from typer import Option

from weightsmith.errors import WeightsmithError

Text = Annotated[list[str] | None, Option(metavar="FILE", help='Plain text, or .jsonl with a "text" on each line.')]
Chat = Annotated[
    list[str] | None, Option(metavar="FILE.jsonl", help="Chats, of which the assistant's turns are scored.")
]
Task = Annotated[
    list[str] | None, Option(metavar="NAME|FILE", help="A task of lm-evaluation-harness, or its YAML. Repeatable.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Use only the first N passages, chats and examples of a task.")]
MaxLength = Annotated[int, Option(metavar="N", help="The most tokens to run at once, and characters in a passage.")]
IncludePath = Annotated[str | None, Option(metavar="FOLDER", help="Where to look for tasks of your own.")]
NumFewshot = Annotated[int | None, Option(metavar="N", help="Examples in a task's prompt. By default the task's own.")]
ApplyChatTemplate = Annotated[bool, Option("--apply-chat-template", help="Ask a task's questions as chats.")]
BatchSize = Annotated[int, Option(metavar="N", help="Of a task's requests.")]
RunDtype = Annotated[str, Option(metavar="NAME", help="To run in. bfloat16 halves the memory.")]


def take_one(files: list[str] | None, flag: str) -> str | None:
    """Refuse a second file, which would otherwise replace the first without a word."""
    if files and len(files) > 1:
        raise WeightsmithError(f"{flag} takes one file. Join them into one, or run the command for each.")
    return files[0] if files else None


def split_tasks(given: list[str] | None) -> list[str]:
    """Accept A,B too, as lm-eval's command line does."""
    lists = ([text] if os.path.isfile(text) else text.split(",") for text in given or ())
    return [name.strip() for names in lists for name in names if name.strip()]
