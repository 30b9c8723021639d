"""Run the examples of Markdown pages, in order, in the working folder, with whichever `weightsmith` is on PATH.

Blocks marked `bash` and `python` must succeed. So must each `$ ` command of a block marked `console`, and what
weightsmith prints there must be what the page shows, but for the numbers. Other blocks, such as `sh`, are left alone.
A Python file that a page links to is copied into the working folder first, as a reader would save it.
"""

import argparse
import difflib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import weightsmith as ws

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from support import SMOL_BASE, SMOL_CHAT, is_served

BLOCK = re.compile(r"^```(bash|python|console)\n(.*?)^```", re.MULTILINE | re.DOTALL)
COMMAND_AND_OUTPUT = re.compile(r"^\$ ((?:.*\\\n)*.*\n)((?:(?!\$ ).*\n)*)", re.MULTILINE)
LINKED_SCRIPT = re.compile(r"\]\(([\w./-]+\.py)\)")
NUMBER = re.compile(r"[-+]?\d+(?:[.,]\d+)*(?:e[-+]?\d+)?")
PRELUDE = """
set -aeuo pipefail
source "$0"; trap 'export -p >"$0"' EXIT  # variables last from one example to the next
unset WEIGHTSMITH_VERBOSE
weightsmith() { command weightsmith "$@" || [ "$1 $?" = "diff 1" ]; }  # 1 means that the models differ
"""


def run(arguments: list[str], example: str) -> str:
    """Return the output and weightsmith's warnings. The rest of stderr is progress and other libraries' logs."""
    print(f"$ {example}", end="", flush=True)
    result = subprocess.run(
        arguments, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace"
    )
    if result.returncode:
        sys.exit(f"{result.stdout}{result.stderr}This example ended with status {result.returncode}:\n{example}")
    warnings = [line for line in result.stderr.splitlines() if line.startswith("warning: ")]
    lines = [*result.stdout.rstrip().splitlines(), *warnings]
    output = "".join(line.rstrip().replace(os.getcwd() + os.sep, "") + "\n" for line in lines)
    print(output, flush=True)
    return output


def mask_numbers(output: str) -> list[str]:
    """The width of a table's columns depends on the numbers too."""
    return [" ".join(NUMBER.sub("#", line).split()) for line in output.splitlines()]


def run_page(page: Path, variables: Path, update: bool) -> list[str]:
    """Return the differences between what the page shows and what was printed."""
    text, differences = page.read_text(encoding="utf-8"), []

    def run_shell(script: str) -> str:
        return run(["bash", "-c", PRELUDE + script, str(variables)], script)

    def run_command(match: re.Match[str]) -> str:
        command, shown = match.groups()
        printed = run_shell(command)
        if command.startswith("weightsmith "):  # other programs' output, such as generated text, may vary
            differences.extend(
                difflib.unified_diff(mask_numbers(shown), mask_numbers(printed), str(page), command, lineterm="")
            )
        return f"$ {command}{printed}"

    def run_block(match: re.Match[str]) -> str:
        language, code = match.groups()
        if language == "console":
            return f"```console\n{COMMAND_AND_OUTPUT.sub(run_command, code)}```"
        if language == "bash":
            run_shell(code)
        else:
            run([sys.executable, "-c", code], code)
        return match[0]

    if not BLOCK.search(text):
        sys.exit(f"{page} has no examples.")
    for script in LINKED_SCRIPT.findall(text):
        shutil.copy(page.parent / script, ".")
    updated = BLOCK.sub(run_block, text)
    if update:
        page.write_text(updated, encoding="utf-8")
        return []
    return differences


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="+", type=Path, metavar="PAGE")
    parser.add_argument("--update", action="store_true", help="write the real output into the pages")
    options = parser.parse_args()

    if any(SMOL_CHAT in page.read_text(encoding="utf-8") for page in options.pages) and not is_served(SMOL_CHAT):
        print(f"This Hub does not serve {SMOL_CHAT}, so a scaled copy of the base stands in for it.")
        (1.05 * ws.open(SMOL_BASE)).save(SMOL_CHAT)  # a local path wins over a Hub id

    with tempfile.NamedTemporaryFile() as variables:
        differences = [line for page in options.pages for line in run_page(page, Path(variables.name), options.update)]
    if differences:
        sys.exit("\n".join([*differences, "The output is not what the pages show. If it is right, run with --update."]))


if __name__ == "__main__":
    main()
