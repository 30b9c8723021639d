from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Output, Saver, add_save_options

_METHODS = "affine, omp, common_interpolation, landmark_pca, subword, mean, john_hewitt, randn or zero."


@add_save_options
def command(
    saver: Saver,
    model: Annotated[str, Argument(help="The model that gets a new tokenizer.")],
    donor: Annotated[str, Option(metavar="MODEL", help="The model whose tokenizer it gets.")],
    output: Output,
    method: Annotated[str, Option(metavar="NAME", help=f"How to make new tokens' rows: {_METHODS}")] = "affine",
    k: Annotated[
        int | None,
        Option("--k", "-k", metavar="N", help="Shared tokens per new row, for omp and common_interpolation; 8."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="For the random methods, john_hewitt and randn.")] = 0,
) -> None:
    """Give a model another model's tokenizer, without training."""
    saver.save(ws.transplant_tokenizer(model, donor, method=method, k=k, seed=seed), output)
