"""A model as a notebook shows it: what `inspect` finds, and how it was made."""

from collections.abc import Iterable
from html import escape

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import abridge
from weightsmith.history import Step, list_origins, walk_history
from weightsmith.reports.inspect.survey import survey

MOST_ROWS = 200


def describe_in_html(model: Checkpoint) -> str:
    found = survey(model)
    steps = [step.operation for step in walk_history(model.history) if isinstance(step, Step)]
    inputs = dict.fromkeys(origin.name for origin in list_origins(model.history))
    facts = [
        ("kind", found.kind),
        ("architecture", found.architecture or found.adapter.get("peft_type")),
        ("parameters", f"{found.parameters:,} in {', '.join(found.dtypes)}"),
        ("tokens", found.tokens and f"{found.tokens:,}, with {'a' if found.chat_template else 'no'} chat template"),
        ("made by", steps and f"{abridge(dict.fromkeys(steps), 8)}, from {abridge(inputs, 8)}; not saved yet"),
        *(("problem", problem) for problem in found.problems),
        *(("warning", ": ".join(filter(None, (n.text, abridge(n.names))))) for n in model.notes if n.warning),
    ]
    groups = [(group.pattern, group.dtype, list(group.shape)) for group in found.tensors]
    hidden = [(f"and {len(groups) - MOST_ROWS:,} more",)] if len(groups) > MOST_ROWS else []
    return (
        f"<div><b>{escape(model.label)}</b>{_make_table(fact for fact in facts if fact[1])}<details><summary>"
        f"{len(model.tensors):,} tensors</summary>{_make_table([*groups[:MOST_ROWS], *hidden])}</details></div>"
    )


def _make_table(rows: Iterable[Iterable[object]]) -> str:
    lines = ("".join(f'<td style="text-align: left">{escape(str(cell))}</td>' for cell in row) for row in rows)
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"
