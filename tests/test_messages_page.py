"""docs/messages.md quotes messages for people to search for, so each must still be in the code."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def list_strings(path):
    """List a module's string literals as Python joins them, without its docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text(encoding="utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    literals = (node for node in nodes if isinstance(node, ast.Constant) and node not in docstrings)
    return [node.value for node in literals if isinstance(node.value, str)]


def test_every_quoted_message_is_in_the_code():
    page = (ROOT / "docs/messages.md").read_text(encoding="utf-8")
    cells = re.findall(r"^\| (?!Message )(.*?) \|", page, re.MULTILINE)
    assert cells and all(re.fullmatch(r"(Warning: )?`[^`]+`", cell) for cell in cells)
    strings = "\0".join(text for path in (ROOT / "src/weightsmith").rglob("*.py") for text in list_strings(path))
    assert [fragment for fragment in (cell.split("`")[1] for cell in cells) if fragment not in strings] == []
