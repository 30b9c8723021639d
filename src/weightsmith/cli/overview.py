"""The commands by purpose, and the page of `weightsmith --help`, which has to fit 24 lines of 80 columns."""

from typing import Any

from typer.core import TyperGroup

GROUPS = {
    "Merge": "average merge calc chat-vector moe search",
    "Adapters": "merge-adapter combine-adapters extract-adapter",
    "Change": "edit resize-vocab transplant-tokenizer convert delta",
    "Check": "inspect diff verify eval",
}
COMMANDS = " ".join(GROUPS.values())

_SUMMARIES = {
    "average": "Average models, or a run's checkpoints",
    "merge": "SLERP, TIES, DARE and more, or a recipe",
    "calc": "Compute an expression such as a + 0.5*(b - c)",
    "chat-vector": "Give a model the chat ability of another",
    "moe": "Make a mixture of experts from dense models",
    "search": "Find the best weights for a merge",
    "merge-adapter": "Merge adapters into their base",
    "combine-adapters": "Add LoRAs up into one, or lower a rank",
    "extract-adapter": "Make a LoRA from a fine-tune",
    "edit": "Change layers, parts, names or settings",
    "resize-vocab": "Add tokens",
    "transplant-tokenizer": "Give a model another tokenizer",
    "convert": "Change the format or dtype, or quantise",
    "delta": "Ship a fine-tune as a difference, or restore it",
    "inspect": "Show what a model is, and what is wrong with it",
    "diff": "Show how two models differ",
    "verify": "Run a model in transformers and check it",
    "eval": "Score models on text, chats or tasks",
}
_HEAD = "Usage: weightsmith COMMAND [ARGS]...    Weight surgery for language models.\n"
_FOOT = """
MODEL is a folder, a weights file, a Hub id[@revision], or MODEL+ADAPTER.
weightsmith COMMAND --help lists a command's options; --version shows ours."""


class Overview(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS.split()))
        rows = (
            f"{'' if place else group:<10}{name:<{width}}  {_SUMMARIES[name]}"
            for group, names in GROUPS.items()
            for place, name in enumerate(names.split())
        )
        formatter.write("\n".join([_HEAD, *rows, _FOOT]))
