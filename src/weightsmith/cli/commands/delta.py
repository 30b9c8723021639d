from enum import Enum
from typing import Annotated

from typer import Argument, Option, Typer

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options

command = Typer(help="Ship a fine-tune as its difference from a base, or restore it.", no_args_is_help=True)


class DeltaFormat(str, Enum):
    EXACT = "exact"
    ADDITIVE = "additive"


@command.command()
@add_save_options
def make(
    saver: Saver,
    base: Annotated[str, Argument(help="The model that people already have.")],
    target: Annotated[str, Argument(help="The model that was tuned from it.")],
    output: Annotated[
        str,
        Option("--output", "-o", metavar="OUT", help="A folder. An additive delta can be one .safetensors file."),
    ],
    format: Annotated[
        DeltaFormat,
        Option(help="exact is compressed and restores every bit; additive is TARGET - BASE, as in FastChat."),
    ] = DeltaFormat.EXACT,
) -> None:
    """Write the delta that turns BASE into TARGET."""
    saver.save(ws.make_delta(ws.open(base), ws.open(target), format=format.value, dtype=saver.dtype), output)


@command.command()
@add_save_options
def apply(
    saver: Saver,
    base: Annotated[str, Argument(help="The model that the delta was made from.")],
    delta: Annotated[str, Argument(help="An exact delta, or an additive one such as Vicuna's.")],
    output: Output,
    subtracted_twice: Annotated[
        bool | None,
        Option(
            "--subtracted-twice/--subtracted-once",
            help="How often the base was subtracted from a tied embedding. FastChat's make_delta does it twice.",
            show_default=False,
        ),
    ] = None,
) -> None:
    """Restore a model from its base and its delta."""
    saver.save(ws.apply_delta(ws.open(base), ws.open(delta), subtracted_twice=subtracted_twice), output)
