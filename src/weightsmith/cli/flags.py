"""Rewriting the library's errors for the command line: they name Python's arguments, as in `dtype='float32'`."""

import ast
import re
import shlex
from collections.abc import Collection
from typing import Any

_ARGUMENT = re.compile(r"`(?P<name>[a-z_]+)(=(?P<value>[^`]+))?`")
_IRREGULAR = {
    "`rename={OLD: NEW}`": "--rename OLD=NEW",
    "`subtracted_twice=False`": "--subtracted-once",
    "`settings`": "--set",
    "`sync=False`": "--no-sync",
}


def list_flags(command: Any) -> set[str]:
    """Collect the flags of a command and of all its subcommands."""
    flags = {flag for parameter in command.params for flag in parameter.opts}
    return flags.union(*map(list_flags, getattr(command, "commands", {}).values()))


def name_flags(message: str, flags: Collection[str]) -> str:
    """Replace each argument that the message names with its flag."""

    def to_flag(argument: re.Match[str]) -> str:
        flag, text = "--" + argument["name"].replace("_", "-"), argument["value"]
        if flag not in flags:  # a list's flag is singular, and is given once for each item
            flag = flag.removesuffix("s")
        if argument[0] in _IRREGULAR or flag not in flags:
            return _IRREGULAR.get(argument[0], argument[0])
        if text in (None, "True"):
            return flag
        try:
            value = ast.literal_eval(text)
        except (ValueError, SyntaxError):  # a placeholder, such as MODEL
            value = text
        return " ".join(f"{flag} {shlex.quote(str(item))}" for item in (value if isinstance(value, list) else [value]))

    return _ARGUMENT.sub(to_flag, message)
