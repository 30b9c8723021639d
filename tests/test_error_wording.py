"""The Python API's errors name arguments, and the command line's name flags."""

import ast
import inspect
import re
from pathlib import Path

import pytest
import typer

import weightsmith as ws
from support.cli import refused
from support.models import write_llama
from weightsmith.cli.app import build_app
from weightsmith.cli.flags import list_flags, name_flags

FLAGS = list_flags(typer.main.get_command(build_app()))
PACKAGE = Path(ws.__file__).parent


@pytest.mark.parametrize(
    "call, command, argument, flag",
    [
        (lambda: ws.open("a").save("b"), "convert a -o b", "`overwrite=True`", "--overwrite"),
        (
            lambda: ws.open("a").save("c", resume=True, sync=False),
            "convert a -o c --resume --no-sync",
            "`resume=True` cannot go with `sync=False`",
            "--resume cannot go with --no-sync",
        ),
        (
            lambda: ws.calc("a - b", {"a": "a", "b": "b"}, exclude=["x*"]),
            "calc a-b a=a b=b --exclude x* -o c",
            "`exclude='x*'`",
            "--exclude 'x*'",
        ),
        (lambda: ws.convert("a", tp=2), "convert a --tp 2 -o c", "`to='deepspeed'`", "--to deepspeed"),
        (lambda: ws.resize_vocab("a"), "resize-vocab a -o c", "`add_tokens`", "--add-token,"),
    ],
)
def test_each_interface_speaks_of_its_own_options(call, command, argument, flag):
    write_llama("a"), write_llama("b", 1)
    with pytest.raises(ws.WeightsmithError) as error:
        call()
    assert argument in str(error.value) and "--" not in str(error.value)
    message = refused(*command.split())
    assert flag in message and "`" not in message


def test_other_quoted_words_stay_as_they_are():
    message = "no `latest`; run `weightsmith convert --to hf`, or use `exclude=['a', 'b']` and `config=MODEL`"
    expected = "no `latest`; run `weightsmith convert --to hf`, or use --exclude a --exclude b and --config MODEL"
    assert name_flags(message, FLAGS) == expected


def test_values_are_quoted_for_the_shell():
    assert name_flags("`exclude=['*no such*', 'a;b']`", FLAGS) == "--exclude '*no such*' --exclude 'a;b'"


def list_error_texts():
    """The literal text inside each statement of the library that raises, returns or collects an error."""
    for path in PACKAGE.rglob("*.py"):
        if "cli" not in path.relative_to(PACKAGE).parts:
            for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
                if isinstance(node, ast.Call) and getattr(node.func, "id", "").endswith(("Error", "refuse")):
                    constants = (inner.value for inner in ast.walk(node) if isinstance(inner, ast.Constant))
                    yield from (text for text in constants if isinstance(text, str))


def test_no_error_of_the_library_names_a_flag_or_an_argument_that_does_not_exist():
    functions = [getattr(ws, name) for name in ws.__all__ if inspect.isfunction(getattr(ws, name))]
    arguments = {name for function in (*functions, ws.Model.save) for name in inspect.signature(function).parameters}
    texts = list(list_error_texts())
    assert len(texts) > 300
    assert not [text for text in texts if re.search(r"(?<!\w)--[a-z]", re.sub(r"`weightsmith [^`]*`?", "", text))]
    named = {name for text in texts for name in re.findall(r"`([a-z_]+)=", text)}
    assert named - arguments == {"merge_tensor_parallel"}  # an argument of PaddleNLP's
