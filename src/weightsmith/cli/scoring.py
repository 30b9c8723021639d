"""The options that say what a model is scored on, which `eval` and `search` share."""

from typing import Annotated

from typer import Option

Text = Annotated[str | None, Option(metavar="FILE", help='Plain text, or .jsonl with a "text" on each line.')]
Chat = Annotated[str | None, Option(metavar="FILE.jsonl", help="Chats, of which the assistant's turns are scored.")]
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
