from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    model: Annotated[str, Argument(help="The model to convert.")],
    output: Output,
    to: Annotated[str, Option(metavar="FORMAT", help="hf, deepspeed or paddle.")] = "hf",
    pp: Annotated[int, Option(metavar="N", help="The number of pipeline stages to write for.")] = 1,
    tp: Annotated[int, Option(metavar="N", help="Split the tensors over N tensor-parallel ranks.")] = 1,
    layout: Annotated[
        str | None, Option(metavar="NAME|FILE", help="mpt, llama, gpt-neox or a file. By default the config decides.")
    ] = None,
    config: Annotated[
        str | None, Option(metavar="MODEL", help="Take the config and tokenizer from this model.")
    ] = None,
) -> None:
    """Write a model in another format or dtype, or for other parallel degrees."""
    from weightsmith.api.model import to_stored_checkpoint
    from weightsmith.history import list_origins

    source = ws.open(model, config=config, layout=layout)
    if layout and to != "deepspeed" and list_origins(to_stored_checkpoint(source).history)[0].format == "deepspeed":
        layout = None  # it described the input
    saver.save(ws.convert(source, to=to, pp=pp, tp=tp, layout=layout), output)
