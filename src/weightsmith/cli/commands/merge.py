from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Saver, add_save_options


@add_save_options
def command(
    saver: Saver,
    recipe: Annotated[
        str, Argument(metavar="RECIPE.yml", help="A recipe as mergekit-yaml or mergekit-multi takes it.")
    ],
    out: Annotated[str | None, Argument(metavar="[OUT]", help="The same as -o OUT.")] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="A folder, or one file if it ends in .safetensors.")
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="For the random methods, DARE and DELLA.")] = 0,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep the base's values for these tensors. Repeatable.")
    ] = None,
    copy_tokenizer: Annotated[bool, Option(help="Save the tokenizer and the chat template.")] = True,
    write_model_card: Annotated[bool, Option(help="Save the recipe and a README.md.")] = True,
) -> None:
    """Merge models by a recipe: SLERP, TIES, DARE, layer stacking and more."""
    outputs = [path for path in (out, output) if path is not None]
    if len(outputs) != 1:
        raise ws.WeightsmithError("Give exactly one output: `weightsmith merge RECIPE.yml -o OUT`.")
    model = ws.merge_recipe(
        recipe, seed=seed, exclude=exclude or (), copy_tokenizer=copy_tokenizer, model_card=write_model_card
    )
    saver.save(model, outputs[0])
