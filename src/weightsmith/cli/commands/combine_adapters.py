from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    adapters: Annotated[list[str], Argument(metavar="ADAPTER...", help="PEFT LoRAs of one base.")],
    output: Annotated[str, Option("--output", "-o", metavar="ADAPTER", help="A folder, or a file in .gguf.")],
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="One for each adapter, in order. By default 1.")
    ] = None,
    rank: Annotated[
        int | None, Option(metavar="R", help="Shrink the result to this rank. By default the ranks add up.")
    ] = None,
) -> None:
    """Add LoRAs up into one, or lower the rank of one. Needs no base."""
    saver.save(ws.combine_adapters(*adapters, weights=weight or None, rank=rank), output)
