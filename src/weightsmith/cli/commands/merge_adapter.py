import os
from typing import Annotated

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.saving import Saver, add_save_options
from weightsmith.cli.values import split_pairs


@add_save_options
def command(
    saver: Saver,
    adapters: Annotated[list[str], Argument(metavar="ADAPTER...", help="Adapters, or checkpoints with one inside.")],
    base: Annotated[str | None, Option(metavar="MODEL", help="By default the one that the adapter names.")] = None,
    weight: Annotated[
        list[float] | None, Option(metavar="W", help="One for each adapter, in order. By default 1.")
    ] = None,
    output: Annotated[
        str | None, Option("--output", "-o", metavar="OUT", help="By default ADAPTER_merged, for one local adapter.")
    ] = None,
    alpha: Annotated[float | None, Option(metavar="X", help="LoRA's alpha, where no file stores it.")] = None,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Replace OLD in the adapter's names to give the base's. Repeatable."),
    ] = None,
    qlora: Annotated[
        str | None,
        Option(metavar="TYPE", help="First round the base as training did: nf4, fp4, nf4-double or fp4-double."),
    ] = None,
    ignore_option: Annotated[
        list[str] | None,
        Option(metavar="KEY", help="Go on although the adapter's config sets this unknown option. Repeatable."),
    ] = None,
    expert_layout: Annotated[
        str | None,
        Option(metavar="LAYOUT", help="For Unsloth's LoRA on fused experts: rank_major or grouped_by_expert."),
    ] = None,
    to: Annotated[str | None, Option(metavar="FORMAT", help="hf or paddle. By default the base's format.")] = None,
) -> None:
    """Merge adapters into their base model."""
    output = _name_output(adapters) if output is None else output
    model = ws.merge_adapter(
        base,
        *adapters,
        weights=weight or None,
        rename=dict(split_pairs("--rename", "OLD=NEW", rename)),
        qlora=qlora,
        ignore_options=ignore_option or (),
        expert_layout=expert_layout,
        alpha=alpha,
    )
    saver.save(model if to is None else ws.convert(model, to=to), output)


def _name_output(adapters: list[str]) -> str:
    path = os.path.expanduser(adapters[0])
    if len(adapters) > 1 or not os.path.exists(path):
        reason = "There are several adapters" if len(adapters) > 1 else f"{adapters[0]} is not a path on this machine"
        raise ws.WeightsmithError(f"{reason}, so the output has no default. Give it with -o.")
    folder = os.path.normpath(path if os.path.isdir(path) else os.path.dirname(path))
    return (os.path.abspath(folder) if os.path.basename(folder) in (os.curdir, os.pardir) else folder) + "_merged"
