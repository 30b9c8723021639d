"""The few lines that tell what a command wrote."""

from typing import TYPE_CHECKING

from weightsmith.cli.terminal import say, show
from weightsmith.errors import abridge, escape, format_size, pluralise

if TYPE_CHECKING:
    from weightsmith.engine.report import Report
    from weightsmith.history import Note


def show_summary(report: "Report", verbose: bool, quantize: str | None) -> None:
    """Say what was made, and then what needs attention. Routine notes come last, and only on request."""
    verb, took = ("Would write", "") if report.dry_run else ("Wrote", f", in {report.seconds:.1f} s")
    kind = "" if report.kind == "weights" else f" ({report.kind})"
    size = f"{format_size(report.size)} in {pluralise(len(report.files), 'file')}"
    if report.dry_run and report.kind == "exact delta":
        size = f"at most {size}"
    dtypes, mix = abridge(report.dtypes, 6), (quantize or "").upper()
    if mix.startswith("Q") and mix != next(iter(report.dtypes)):  # a GGUF mix, which its types alone do not tell
        dtypes = f"{mix} ({dtypes})"
    show(f"{verb} {report.output}{kind}: {size}, {dtypes}{took}")
    show(f"  {_describe_tensors(report, verbose)}")
    notes = [note for note in report.notes if not note.warning]
    for note in (note for note in notes if note.headline):
        show(f"  {format_note(note)}")
    say_warnings(report)
    routine = [note for note in notes if not note.headline]
    if routine and not verbose:
        show(f"  --verbose shows {pluralise(len(routine), 'routine note')}")
    for note in routine if verbose else ():
        show(f"  {format_note(note)}")


def _describe_tensors(report: "Report", verbose: bool) -> str:
    tensors = pluralise(report.computed + report.copied, "tensor")
    if report.kind == "exact delta":
        return f"{tensors}, stored as differences from the base"
    counts = f"{tensors}: {report.computed:,} computed, {report.copied:,} copied"
    if report.retained is None or (round(report.retained, 3) == 1 and not verbose):
        return counts
    return f"{counts}; {report.retained:.1%} of the update survived rounding"


def say_warnings(report: "Report") -> None:
    for note in report.warnings:
        say(f"warning: {format_note(note)}")


def format_note(note: "Note") -> str:
    return escape(f"{note.text}: {abridge(note.names)}" if note.names else note.text)
