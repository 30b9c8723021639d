from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import weightsmith as ws
from weightsmith.cli.scoring import RunDtype
from weightsmith.cli.terminal import say, show, show_json, show_table
from weightsmith.errors import abridge, escape, pluralise
from weightsmith.reports.folding import fold_names
from weightsmith.reports.wording import figure, percent, setting

if TYPE_CHECKING:
    from weightsmith.reports.verify.result import Comparison, Verification


def command(
    model: Annotated[str, Argument(help="The model to check.")],
    base: Annotated[str | None, Option(metavar="MODEL", help="The model that it was made from.")] = None,
    adapter: Annotated[
        str | None, Option("--adapter", metavar="ADAPTER", help="Compare with PEFT's unmerged base and adapter.")
    ] = None,
    against: Annotated[str | None, Option(metavar="MODEL", help="Compare with this model.")] = None,
    dtype: RunDtype = "float32",
    json: Annotated[bool, Option("--json", help="Print the results as JSON.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only the verdict and its reasons.")] = False,
) -> None:
    """Run a model in transformers and check it. Exit status 1 if it fails, and 2 if it could not be run."""
    found = ws.verify(model, base=base, adapter=adapter, against=against, dtype=dtype, progress=None if quiet else say)
    if json:
        show_json(found.to_dict())
    else:
        if not quiet:
            show_table(_list_checks(found))
            if found.comparison:
                show_table(_list_scores(found.comparison), numbers_from=1)
        for label, texts in (("warning", found.warnings), ("problem", found.problems)):
            for text in texts:
                show(f"{label}: {escape(text)}")
        if found.not_run:
            show(escape(found.not_run))
        show("Passed." if found.passed else "Failed." if found.problems else "Not tested.")
    raise Exit(0 if found.passed else 1 if found.problems else 2)


def _list_checks(found: "Verification") -> Iterator[tuple[str, str]]:
    yield "loads as", found.architecture
    misshapen = f", {len(found.misshapen):,} of another shape" if found.misshapen else ""
    yield "keys", f"{len(found.missing):,} missing, {len(found.unexpected):,} unexpected{misshapen}"
    yield "logits", {True: "finite", False: "not finite", None: "not computed"}[found.finite]
    if found.unreached:
        check = "compared by value" if found.comparison else "only checked for NaN"
        yield (
            "not run",
            f"{pluralise(len(found.unreached), 'tensor')}, {check}: {abridge(fold_names(found.unreached), 2)}",
        )
    if chat := found.chat:
        ending = "stops after" if chat.stopped else "does not stop at" if chat.ignored_end else "still going after"
        yield "chat turn", f"{ending} {pluralise(chat.tokens, 'token')}: {setting(chat.reply, 80)}"
    elif found.finite:
        yield "chat turn", "not tried: no chat template, or not a chat model"
    if found.comparison and (present := found.comparison.effect_present) is not None:
        yield "effect present", f"{present:.3f} (1 is all of it, 0 is the base)"


def _list_scores(found: "Comparison") -> Iterator[tuple[str, ...]]:
    yield f"against {found.reference}", "mean KL", "median KL", "same top token", "largest logit error"
    rows = {"this model": found.model, "rounding alone": found.rounding, "the base (the whole effect)": found.base}
    for label, score in rows.items():
        if score:
            yield label, figure(score.kl), figure(score.median_kl), percent(score.top1), figure(score.largest_error)
