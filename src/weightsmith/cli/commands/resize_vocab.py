from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    model: Annotated[str, Argument(help="The model to grow.")],
    output: Output,
    tokenizer: Annotated[
        str | None, Option(metavar="MODEL", help="Take this tokenizer, which must extend the model's.")
    ] = None,
    add_token: Annotated[list[str] | None, Option(metavar="TEXT", help="Add a token. Repeatable.")] = None,
    add_special_token: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Add a token that decoding can skip. Repeatable.")
    ] = None,
    pad_to_multiple: Annotated[int, Option(metavar="N", help="Pad the rows to a multiple of N.")] = 1,
    pad_token: Annotated[str | None, Option(metavar="TEXT", help="Set the pad token, and add it if new.")] = None,
) -> None:
    """Grow the embeddings for new tokens, which start at the mean row."""
    resized = ws.resize_vocab(
        model,
        tokenizer=tokenizer,
        add_tokens=add_token or (),
        add_special_tokens=add_special_token or (),
        pad_to_multiple=pad_to_multiple,
        pad_token=pad_token,
    )
    saver.save(resized, output)
