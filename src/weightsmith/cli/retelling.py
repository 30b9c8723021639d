"""The command line as a model card shows it: without local paths, and without the options that only say how to run."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

_HOW_TO_RUN = "dry_run overwrite threads memory no_sync device resume ray stream json quiet verbose"
_OUTPUTS = ("output", "out")


def retell_command(context: Any, output: str) -> str:
    words = context.command_path.split()
    for parameter in sorted(context.command.params, key=lambda parameter: parameter.param_type_name != "argument"):
        source = context.get_parameter_source(parameter.name)
        if source and source.name == "COMMANDLINE" and parameter.name not in _HOW_TO_RUN.split():
            value = context.params[parameter.name]
            if not (parameter.name in _OUTPUTS and value == output):
                words += _spell(parameter, value)
    return shlex.join([*words, "-o", "OUT"])


def _spell(parameter: Any, value: Any) -> Iterator[str]:
    if isinstance(value, bool):
        yield (parameter.opts if value else parameter.secondary_opts)[0]
        return
    for item in value if isinstance(value, list | tuple) else [value]:
        yield from parameter.opts[:1] if parameter.param_type_name == "option" else ()
        yield _without_folders(str(item))


def _without_folders(text: str) -> str:
    """Shorten each path in a value to its last part.

    A value may be PATH, NAME=PATH, PATH+PATH, PATH,PATH, PATH#NAME or PATH:NAME.
    """
    if _is_private(text):
        return os.path.basename(os.path.abspath(os.path.expanduser(text)))
    for mark in re.finditer(r"[=+#,]|:(?!/)", text):
        before, after = text[: mark.start()], text[mark.end() :]
        if _is_private(before) or mark[0] in "+," or (mark[0] == "=" and before.isidentifier()):
            return _without_folders(before) + mark[0] + _without_folders(after)
    return text


def _is_private(text: str) -> bool:
    is_in_bucket = text.startswith("s3://") and not re.search(r"[+#]", text)
    return is_in_bucket or os.path.exists(os.path.expanduser(text))
