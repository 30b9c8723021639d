from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    models: Annotated[
        list[str], Argument(metavar="MODEL...|RUN", help="Models or adapters, or a folder of checkpoint-N folders.")
    ],
    output: Output,
    last: Annotated[int | None, Option(metavar="N", help="Take only the latest N.")] = None,
    ema: Annotated[
        float | None, Option(metavar="DECAY", help="A moving average, which keeps this share at each checkpoint.")
    ] = None,
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="One for each model, in order. Only their ratios count.")
    ] = None,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Do not average these tensors. Repeatable.")
    ] = None,
) -> None:
    """Average models, or the checkpoints of a training run.

    Adapters give an adapter, with the mean of their updates.
    """
    saver.save(ws.average(*models, last=last, ema=ema, weights=weight or None, exclude=exclude or ()), output)
