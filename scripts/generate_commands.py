"""Write docs/commands.md from the command line's own definitions. A test fails when it is stale.

usage: python scripts/generate_commands.py
"""

import inspect
import re
from pathlib import Path

import typer

from weightsmith.cli.app import build_app
from weightsmith.cli.overview import GROUPS
from weightsmith.cli.saving import Saver

PAGE = Path(__file__).parent.parent / "docs/commands.md"
SHARED = "Options of every writing command"
MANUAL = {  # where a command's page has another name
    "average": "averaging",
    "merge": "merging",
    "calc": "arithmetic",
    "chat-vector": "arithmetic",
    "moe": "experts",
    "merge-adapter": "adapters",
    "edit": "editing",
    "resize-vocab": "vocabulary",
    "convert": "output",
    "delta": "deltas",
}


def as_text(help):
    return re.sub(r"([|<*\[])", r"\\\1", " ".join((help or "").split()))


def spell(parameter):
    if parameter.param_type_name == "argument":
        name = re.sub(r"^\[(.*)\](\.\.\.)?$", r"\1", parameter.metavar or parameter.name.upper())
        name += "..." * (parameter.nargs < 0 and not name.endswith("..."))
        return name if parameter.required else f"[{name}]"
    flags = ", ".join([*sorted(parameter.opts, key=len), *parameter.secondary_opts])
    return flags if parameter.is_flag else f"{flags} {parameter.metavar or parameter.name.upper()}"


def describe(parameter):
    has_default = parameter.default not in (None, (), False, True) and not getattr(parameter, "is_flag", False)
    default = f" Default: {getattr(parameter.default, 'value', parameter.default)}." if has_default else ""
    needed = " Required." if parameter.required and parameter.param_type_name == "option" else ""
    return as_text(f"{parameter.help or ''}{default}{needed}")


def make_table(parameters):
    # Inside backticks, a table shows an escaped bar differently on GitHub and on the site.
    rows = (f"| `{spell(parameter).replace('|', ' or ')}` | {describe(parameter)} |" for parameter in parameters)
    return "\n".join(["| Argument or option | Meaning |", "|---|---|", *rows])


def list_commands(program):
    for group, names in GROUPS.items():
        for name in names.split():
            command = program.commands[name]
            inner = getattr(command, "commands", {"": command})
            yield from ((group, name, f"{name} {word}".strip(), command) for word, command in inner.items())


def generate():
    program = typer.main.get_command(build_app())
    shared = [p for p in program.commands["calc"].params if p.name in inspect.signature(Saver).parameters]
    shared_help = {p.help for p in shared}
    index, sections = ["| Purpose | Command | What it does |", "|---|---|---|"], []
    for group, name, words, command in list_commands(program):
        summary = as_text(command.help.partition("\n\n")[0])
        own = [p for p in command.params if p.help not in shared_help or not is_writing(command)]
        arguments = [spell(p) for p in own if p.param_type_name == "argument"]
        index.append(f"| {group} | [`{words}`](#{words.replace(' ', '-')}) | {summary} |")
        more = f" It also takes the [shared options](#{SHARED.lower().replace(' ', '-')})." * is_writing(command)
        sections += [
            f"## {words}",
            f"```text\n{' '.join(['weightsmith', words, *arguments, '[OPTIONS]'])}\n```",
            f"{summary} See [the manual]({MANUAL.get(name, name)}.md).{more}",
            make_table(own),
        ]
    head = ["# Commands", "<!-- Written by scripts/generate_commands.py. -->", "\n".join(index)]
    return "\n\n".join([*head, f"## {SHARED}", make_table(shared), *sections]) + "\n"


def is_writing(command):
    return any(parameter.name == "no_sync" for parameter in command.params)


if __name__ == "__main__":
    PAGE.write_text(generate(), encoding="utf-8")
