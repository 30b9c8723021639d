import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import weightsmith as ws
from weightsmith.cli.summary import format_note
from weightsmith.cli.terminal import show, show_json, show_table
from weightsmith.errors import abridge, escape, format_size, pluralise
from weightsmith.reports.wording import amount, percent, setting

if TYPE_CHECKING:
    from weightsmith.reports.inspect.result import Inspection

DEEPEST_HISTORY = 6


def command(
    model: Annotated[str, Argument(help="A model, an adapter, a delta or a training checkpoint.")],
    config: Annotated[
        str | None, Option(metavar="MODEL", help="Take the config and tokenizer from this model.")
    ] = None,
    layout: Annotated[str | None, Option(metavar="NAME|FILE", help="Of a DeepSpeed pipeline checkpoint.")] = None,
    json: Annotated[bool, Option("--json", help="Print the facts as JSON.")] = False,
) -> None:
    """Show what a model is, and anything wrong with it. Reads no weights, and downloads none."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    found = ws.inspect(ws.open(model, config=config, layout=layout, stream=True))
    if json:
        return show_json(found.to_dict())
    show_table(_list_facts(found))
    groups = ((group.pattern, group.dtype, str(list(group.shape))) for group in found.tensors)
    show_table([(pluralise(sum(group.count for group in found.tensors), "tensor"), "dtype", "shape"), *groups])
    for note in found.notes:
        show(f"{'warning' if note.warning else 'note'}: {format_note(note)}")
    for problem in found.problems:
        show(f"problem: {escape(problem)}")
    return show(f"{pluralise(len(found.problems), 'problem')} found." if found.problems else "No problem found.")


def _list_facts(found: "Inspection") -> Iterator[tuple[str, str]]:
    yield "name", f"{found.name}@{found.commit[:8]}" if found.commit else found.name
    yield "kind", f"{found.kind}, in {found.format} format"
    if found.architecture:
        yield "architecture", found.architecture
    if found.base:
        yield "base", found.base
    for key, value in found.adapter.items():
        yield key, value if isinstance(value, str) else setting(value, 100)
    yield "parameters", f"{found.parameters:,}" + f" ({amount(found.parameters)})" * (found.parameters >= 10**6)
    elements = sum(found.dtypes.values()) or 1
    shares = [f"{dtype} ({percent(count / elements)})" for dtype, count in found.dtypes.items()]
    yield "dtypes", ", ".join(shares if len(shares) > 1 else found.dtypes)
    if found.quantisation:
        yield "quantised", found.quantisation
    if found.files:
        yield "size", f"{format_size(sum(found.files.values()))} in {pluralise(len(found.files), 'file')}"
    if found.ties or found.rows:
        yield "ties", abridge(" = ".join(names) for names in found.ties) or "none"
    if found.rows or found.tokens:
        yield "vocabulary", _describe_vocabulary(found)
    if found.tokens or found.chat_template:
        yield "chat template", pluralise(len(found.chat_template), "character") if found.chat_template else "none"
    if found.stop_tokens:
        yield "stop tokens", abridge((f"{s.text} ({s.id})" if s.text else str(s.id) for s in found.stop_tokens), 8)
    if history := found.record.get("history"):
        yield "made by", f"weightsmith {found.record.get('weightsmith_version')}"
        yield from (
            ("", line) for line in _describe_history(history, dict(_list_items(found.record, "ancestors")), "", 0)
        )


def _describe_vocabulary(found: "Inspection") -> str:
    if found.tokens is None:
        return f"{found.rows:,} rows, and no tokenizer"
    tokens = f"{pluralise(found.tokens, 'token')} ({found.added_tokens:,} added)"
    if found.rows is None:
        return tokens
    padding = f", of which {found.rows - found.tokens:,} are padding" if found.rows > found.tokens else ""
    return f"{tokens}; {found.rows:,} rows{padding}"


def _describe_history(step: Any, unshown: dict[str, Any], role: str, depth: int) -> Iterator[str]:
    """List the steps of a record, which came with the model and so may have any shape."""
    if isinstance(step, dict) and depth <= DEEPEST_HISTORY:
        step = unshown.pop(str(step.get("ancestor")), step)  # each in full only once
    if not isinstance(step, dict) or depth > DEEPEST_HISTORY:
        return
    indent = "  " * depth
    if "operation" not in step:
        commit = f"@{str(step['commit'])[:8]}" if "commit" in step else ""
        yield f"{indent}{role}{step.get('name')}{commit}"
        yield from _describe_history(step.get("history"), unshown, "from ", depth + 1)
        return
    given = (f"{k}={setting(value)}" for k, value in _list_items(step, "parameters") if value or type(value) is float)
    yield " ".join([f"{indent}{role}{step['operation']}", *given])
    for name, source in _list_items(step, "inputs"):
        yield from _describe_history(source, unshown, f"{name}: ", depth + 1)


def _list_items(step: Mapping[str, Any], key: str) -> list[tuple[str, Any]]:
    return list(step[key].items()) if isinstance(step.get(key), dict) else []
