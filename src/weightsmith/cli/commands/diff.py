from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

import weightsmith as ws
from weightsmith.cli.saving import Memory, Stream, Threads
from weightsmith.cli.summary import format_note
from weightsmith.cli.terminal import say, show, show_json, show_progress, show_table
from weightsmith.errors import abridge, escape
from weightsmith.reports.folding import fold_names
from weightsmith.reports.wording import cosine, figure, percent, setting

if TYPE_CHECKING:
    from weightsmith.reports.diff.result import Diff


def command(
    a: Annotated[str, Argument(help="The model to measure from.")],
    b: Annotated[str, Argument(help="The model to compare with it, in any format.")],
    tolerance: Annotated[float, Option(metavar="X", help="Values that differ by at most X count as the same.")] = 0.0,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write a page with a heat map to FILE.html.")] = None,
    config: Annotated[
        str | None, Option(metavar="MODEL", help="Take A's config and tokenizer from this model.")
    ] = None,
    layout: Annotated[str | None, Option(metavar="NAME|FILE", help="Of a DeepSpeed pipeline checkpoint.")] = None,
    stream: Stream = False,
    json: Annotated[bool, Option("--json", help="Print every figure as JSON.")] = False,
    quiet: Annotated[bool, Option("--quiet", "-q", help="Print only the verdict.")] = False,
    threads: Threads = None,
    memory: Memory = None,
) -> None:
    """Show how two models differ. Exit status 1 if they do."""
    page = None if html is None else _check_page_path(html)
    sides = ws.open(a, config=config, layout=layout, stream=stream), ws.open(b, layout=layout, stream=stream)
    with show_progress("Comparing", quiet) as progress:
        result = ws.diff(*sides, tolerance=tolerance, threads=threads, memory=memory, progress=progress)
    if json:
        show_json(result.to_dict())
    else:
        if not quiet:
            _show_details(result)
        show(result.verdict)
    if page:
        page.parent.mkdir(parents=True, exist_ok=True)
        page.write_text(result.to_html(), encoding="utf-8")
        if not quiet:
            say(f"Wrote {page}")
    raise Exit(0 if result.same else 1)


def _check_page_path(text: str) -> Path:
    path = Path(text).expanduser()
    if path.resolve().suffix.lower() not in (".html", ".htm") or path.is_dir():  # or a slip could replace weights
        raise ws.WeightsmithError(f"--html needs the name of a file that ends in .html, not '{text}'.")
    return path


def _show_details(result: "Diff") -> None:
    groups = {pattern: result.distance_of(names) for pattern, names in fold_names(result.changed).items()}
    rows = [
        (pattern, percent(d.share_changed), percent(d.relative_norm), cosine(d.cosine), figure(d.largest_error))
        for pattern, d in groups.items()
    ]
    if rows:
        show_table([("tensors", "changed", "|B-A|/|A|", "cosine", "largest error"), *rows], numbers_from=1)
    if result.settings:
        show_table([("setting", "A", "B"), *((key, setting(a, 40), setting(b, 40)) for key, a, b in result.settings)])
    for tensor in dict.fromkeys(token.tensor for token in result.moved_tokens if token.tensor in result.changed):
        texts = (token.text or f"row {token.id}" for token in result.moved_tokens if token.tensor == tensor)
        show(escape(f"tokens that moved most in {tensor}: {abridge(list(texts)[:6], 6)}"))
    for note in result.findings:
        show(format_note(note))
