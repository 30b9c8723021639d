"""The public API, the flags and the JSON. A change may add to them, but must keep all that interface.json pins."""

import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import weightsmith as ws
from support.cli import PROGRAM, cli
from support.interface import (
    INTERFACE,
    RUNS,
    describe_declarations,
    describe_flags,
    describe_members,
    describe_parameters,
    describe_results,
    find_interface_breaks,
    list_commands,
    list_functions,
    write_inputs,
)
from support.models import read_json

ROOT = Path(__file__).parent.parent
COMMANDS = [words for words, command in list_commands().items() if not hasattr(command, "commands")]


def signature(function):
    plain = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in plain.parameters.values()]
    return str(plain.replace(parameters=parameters, return_annotation=plain.empty))


def test_nothing_pinned_is_gone_or_changed():
    assert not find_interface_breaks(read_json(INTERFACE), describe_declarations() | describe_results())


@pytest.mark.parametrize(
    ("replacement", "finding"),
    [
        (lambda tuned, *, base, rank, exclude=(), more=None: None, None),
        (lambda tuned, more=None, *, rank, base, exclude=(): None, None),
        (lambda tuned, *, base, rank, exclude=(), more: None, "more is new and required"),
        (lambda tuned, *, base, rank: None, "exclude is gone"),
        (lambda tuned, *, base, rank, exclude=None: None, "exclude/default was"),
        (lambda more=None, tuned=None, *, base, rank, exclude=(): None, "tuned/place was"),
        (lambda *, tuned, base, rank, exclude=(): None, "tuned/kind was"),
    ],
)
def test_the_guard_judges_signatures(replacement, finding):
    check_finding("function extract_adapter", describe_parameters(replacement), finding)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda flags: flags["--json"].opts.append("-J"), None),
        (lambda flags: flags["--quiet"].opts.remove("-q"), "-q is gone"),
        (lambda flags: setattr(flags["--tolerance"], "default", 0.1), "--tolerance/default was"),
        (lambda flags: flags["--threads"].opts.append("--tolerance"), "--tolerance/type/float is gone"),
        (lambda flags: vars(flags["--html"]).update(opts=["--html", "--page"], required=True), "--page is new and"),
    ],
)
def test_the_guard_judges_flags(change, finding):
    command = list_commands()["diff"]
    change({parameter.opts[0]: parameter for parameter in command.params})
    check_finding("command diff", describe_flags(command), finding)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda report: report.update(more=1), None),
        (lambda report: report.update(size=str(report["size"])), ".size/int is gone"),
        (lambda report: [note.pop("warning") for note in report["notes"]], ".notes[].warning is gone"),
    ],
)
def test_the_guard_judges_json(change, finding):
    write_inputs()
    change(report := cli(*RUNS["calc"][0].split(), "--json").json)
    check_finding("JSON of calc", describe_members(report), finding)


def check_finding(section, actual, finding):
    breaks = find_interface_breaks({section: read_json(INTERFACE)[section]}, {section: actual})
    assert any(finding in text for text in breaks) if finding else not breaks, breaks


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("--version", 0),
        ("-h", 0),
        ("convert base -o out", 0),
        ("inspect broken", 0),  # although it has problems
        ("diff base base", 0),
        ("verify base", 0),
        ("diff base chat", 1),
        ("verify other", 1),
        ("convert base -o chat", 2),
        ("convert base --no-such-flag", 2),
        ("inspect ./absent", 2),
        ("diff base ./absent", 2),
        ("verify ./absent", 2),
    ],
)
def test_the_exit_status(line, status):
    write_inputs()
    assert cli(*line.split()).status == status


def test_the_exit_status_after_ctrl_c(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    write_inputs()
    monkeypatch.setattr(ws.Model, "save", interrupt)
    assert cli("convert", "base", "-o", "out").status == 130


def test_the_process_ends_with_the_status():
    assert subprocess.run([*PROGRAM, "inspect", "./absent"], capture_output=True).returncode == 2


def test_the_manual_gives_every_signature():
    page = (ROOT / "docs/python-api.md").read_text(encoding="utf-8")
    for name, function in list_functions().items():
        assert name.removeprefix("Model.") + signature(function).replace("self, ", "").replace("'", '"') in page


@pytest.mark.parametrize("command", COMMANDS)
def test_help_shows_no_old_flag(command):
    outcome = cli(*command.split(), "--help")
    assert outcome.status == 0 and "--help" in outcome.out
    assert not re.search(r"--\w+_\w+", outcome.out)


def test_help_imports_nothing_heavy():
    program = "import sys; from weightsmith.cli.app import run; run(['--help']); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "typer" in loaded and not {"numpy", "numba", "torch", "huggingface_hub"} & set(loaded)


def test_the_table_of_commands_is_up_to_date():
    generate = runpy.run_path(str(ROOT / "scripts/generate_commands.py"))["generate"]
    assert (ROOT / "docs/commands.md").read_text("utf-8") == generate(), "run scripts/generate_commands.py"


@pytest.mark.parametrize("page", ROOT.glob("*.md"), ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    """Those inside docs/ are checked as the site is built."""
    for target, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text("utf-8"))
    ):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_program_starts_without_docstrings():
    subprocess.run([*PROGRAM, "--version"], env=os.environ | {"PYTHONOPTIMIZE": "2"}, check=True)
