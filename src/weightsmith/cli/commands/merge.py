import os
from typing import Annotated, Any

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Saver, add_save_options
from weightsmith.cli.values import parse_value, split_pairs

_RECIPE_HELP = "A recipe as mergekit-yaml or mergekit-multi takes it; or with --method, the first model."


@add_save_options
def command(
    saver: Saver,
    recipe: Annotated[str, Argument(metavar="RECIPE.yml|MODEL", help=_RECIPE_HELP)],
    out: Annotated[str | None, Argument(metavar="OUT|MODEL", help="After a recipe, the same as -o OUT.")] = None,
    more: Annotated[list[str] | None, Argument(metavar="MODEL", help="Further models.")] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="A folder, or a .safetensors or .gguf file.")
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Merge the models without a recipe: slerp, ties, dare_ties and so on.")
    ] = None,
    base: Annotated[str | None, Option(metavar="MODEL", help="The model that the others were tuned from.")] = None,
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="One for each model, in order, or one for all. By default 1.")
    ] = None,
    param: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Such as density=0.5. Give a key once, or once for each model."),
    ] = None,
    seed: Annotated[int, Option(metavar="N", help="For the random methods, DARE and DELLA.")] = 0,
    exclude: Annotated[
        list[str] | None, Option(metavar="GLOB", help="Keep the base's values for these tensors. Repeatable.")
    ] = None,
    copy_tokenizer: Annotated[bool, Option(help="Save the tokenizer and the chat template.")] = True,
    write_model_card: Annotated[bool, Option(help="Save the recipe and a README.md.")] = True,
) -> None:
    """Merge models by SLERP, TIES, DARE, layer stacking and more, with --method or a recipe."""
    others = [path for path in (out, *(more or ())) if path is not None]
    given: str | dict[str, Any] = recipe
    if method is not None:
        from weightsmith.cli.shorthand import write_recipe

        if recipe.endswith((".yml", ".yaml")):
            raise ws.WeightsmithError(f"{recipe} states its own method and models. Leave out --method.")
        values = [(key, parse_value(value)) for key, value in split_pairs("--param", "KEY=VALUE", param)]
        values += [("weight", value) for value in weight or ()]
        given, others = write_recipe(method, [recipe, *others], base, values, saver.dtype), []
    elif base or weight or param or more or (others and not os.path.isfile(recipe) and output):
        raise ws.WeightsmithError(
            "To merge without a recipe, name a method, as in `weightsmith merge MODEL MODEL --method linear -o OUT`. "
            "A recipe states its own models, base and parameters."
        )
    outputs = [path for path in (*others, output) if path is not None]
    if len(outputs) != 1:
        example = "MODEL... --method NAME" if method else "RECIPE.yml"
        raise ws.WeightsmithError(f"Give exactly one output: `weightsmith merge {example} -o OUT`.")
    model = ws.merge_recipe(
        given, seed=seed, exclude=exclude or (), copy_tokenizer=copy_tokenizer, model_card=write_model_card
    )
    saver.save(model, outputs[0])
