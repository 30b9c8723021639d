from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options
from weightsmith.cli.values import parse_pairs, parse_value

_SET_HELP = "A key of the config with a value in JSON, stop_tokens=TOKEN, or chat_template=NAME|FILE. Repeatable."


@add_save_options
def command(
    saver: Saver,
    model: Annotated[str, Argument(help="The model to edit.")],
    output: Output,
    layers: Annotated[
        list[str] | None, Option(metavar="0,2-3", help="The result's layers, in order. Ranges include both ends.")
    ] = None,
    part: Annotated[str | None, Option(metavar="text", help="Take the text model out of a multimodal one.")] = None,
    drop: Annotated[list[str] | None, Option(metavar="GLOB", help="Leave these tensors out. Repeatable.")] = None,
    rename: Annotated[
        list[str] | None, Option(metavar="OLD=NEW", help="Replace OLD in the tensors' names. Repeatable.")
    ] = None,
    settings: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help=_SET_HELP)] = None,
) -> None:
    """Keep, reorder or repeat layers, take out the text model, drop or rename tensors, or change settings."""
    texts = parse_pairs("--set", "KEY=VALUE", settings, "Keep one; a list is written as '[1, 2]'.")
    values = {key: parse_value(text) for key, text in texts.items()}
    renames = parse_pairs("--rename", "OLD=NEW", rename)
    kept = ",".join(layers) if layers else None
    edited = ws.edit(model, layers=kept, part=part, drop=drop or (), rename=renames, settings=values)
    saver.save(edited, output)
