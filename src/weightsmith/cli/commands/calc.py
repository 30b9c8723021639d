from collections.abc import Sequence
from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options
from weightsmith.operations.arithmetic.expression import NAME


@add_save_options
def command(
    saver: Saver,
    expression: Annotated[
        str, Argument(help='For example "bio + 0.8*(chat - base)". Bracket one that starts with a minus.')
    ],
    models: Annotated[list[str], Argument(metavar="NAME=MODEL...", help="The model for each name.")],
    output: Output,
    files_from: Annotated[
        str | None, Option(metavar="NAME", help="Whose config and tokenizer to take. By default the first named.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep that model's values for these tensors. Repeatable.")
    ] = None,
) -> None:
    """Compute a linear expression over models.

    When the models' coefficients sum to 0, the result is a delta that can be added to a model later.
    """
    saver.save(ws.calc(expression, parse_bindings(models), files_from=files_from, exclude=exclude or ()), output)


def parse_bindings(bindings: Sequence[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for binding in bindings:
        name, equals, value = binding.partition("=")
        if not equals or not NAME.fullmatch(name):
            raise ws.WeightsmithError(f"Expected NAME=MODEL, not {binding}. Is the expression in quotes?")
        if name in values:
            raise ws.WeightsmithError(f"{name} is given twice.")
        values[name] = value
    return values
