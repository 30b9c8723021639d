from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    tuned: Annotated[str, Argument(help="The fine-tuned model.")],
    base: Annotated[str, Option(metavar="MODEL", help="The model that it was tuned from.")],
    rank: Annotated[int, Option(metavar="R", help="A higher rank captures more of the change.")],
    output: Annotated[str, Option("--output", "-o", metavar="OUT", help="A folder.")],
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Leave the changes to these tensors out. Repeatable.")
    ] = None,
) -> None:
    """Make a PEFT LoRA from the difference between a fine-tune and its base."""
    saver.save(ws.extract_adapter(tuned, base=base, rank=rank, exclude=exclude or ()), output)
