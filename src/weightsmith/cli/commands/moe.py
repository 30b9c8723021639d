from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    config: Annotated[str, Argument(metavar="CONFIG.yml", help="A config as mergekit-moe takes it.")],
    output: Output,
    seed: Annotated[int, Option(metavar="N", help="For random gates and for noise.")] = 0,
) -> None:
    """Build a mixture of experts from the MLPs of dense models."""
    saver.save(ws.moe(config, seed=seed), output)
