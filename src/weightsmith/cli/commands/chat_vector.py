from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    subject: Annotated[str, Argument(help="The model that should learn to chat.")],
    chat: Annotated[str, Option(metavar="MODEL", help="A chat model that was tuned from the base.")],
    base: Annotated[str, Option(metavar="MODEL", help="The model that both descend from.")],
    output: Output,
    scale: Annotated[float, Option(metavar="X", help="How much of the difference to add.")] = 1.0,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep the subject's values for these tensors. Repeatable.")
    ] = None,
    chat_token_rows: Annotated[
        bool,
        Option("--chat-token-rows", help="In excluded embeddings, take the chat model's rows for its special tokens."),
    ] = False,
) -> None:
    """Give a model chat ability: SUBJECT + scale * (chat - base)."""
    model = ws.chat_vector(
        subject, chat=chat, base=base, scale=scale, exclude=exclude or (), chat_token_rows=chat_token_rows
    )
    saver.save(model, output)
