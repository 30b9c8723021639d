"""Common slips on the command line, and the command that was meant."""

import os
import re
import shlex
from collections.abc import Sequence
from typing import Any

import weightsmith as ws

_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?"
_PAIR = re.compile(r"[^-=/][^=/]*=.*", re.DOTALL)
# Flags that are given once for each value, with what such a value looks like.
_REPEATED = {
    "--weight": re.compile(rf"{_NUMBER}(,{_NUMBER})*,?"),
    "--layers": re.compile(r"\d[-\d,]*"),
    **dict.fromkeys(("--param", "--set", "--rename"), _PAIR),
}


def check_repeated_flags(arguments: Sequence[str]) -> None:
    """Refuse `--weight 0.5 0.5` and the like, whose second value would be taken for a model."""
    words: list[str] = []
    flag, slipped = None, None  # the flag whose values may go on, and the first that did
    for word in arguments:
        name, equals, value = word.partition("=")
        if name in _REPEATED:
            flag, word = name, value
            words.append(flag)
            if not equals:
                continue
        is_first = words[-1:] == [flag]
        if flag and _REPEATED[flag].fullmatch(word) and (is_first or not os.path.exists(word)):
            first, *more = filter(None, word.split(",")) if flag == "--weight" else [word]
            words += [*([] if is_first else [flag]), first, *(item for extra in more for item in (flag, extra))]
            slipped = slipped or (flag if more or not is_first else None)
        else:
            words.append(word)
            flag = flag if is_first else None
    if slipped:
        raise ws.WeightsmithError(f"{slipped} takes one value, and is given again for each. {_offer(words)}")


def correct_refused(arguments: Sequence[str], program: Any) -> str | None:
    """Explain a refusal whose cause is a base among the adapters of merge-adapter."""
    if list(arguments[:1]) != ["merge-adapter"] or any(word.partition("=")[0] == "--base" for word in arguments):
        return None
    parameters = program.commands["merge-adapter"].params
    with_value = {flag for one in parameters if not getattr(one, "is_flag", True) for flag in one.opts}
    places = [
        place
        for place, word in enumerate(arguments)
        if place and word[:1] != "-" and arguments[place - 1] not in with_value
    ]
    kinds = [_find_kind(arguments[place]) for place in places] if len(places) > 1 else []
    words = list(arguments)
    if kinds[-1:] == [None] and not {"-o", "--output"} & set(words) and not os.path.exists(words[places[-1]]):
        words.insert(places.pop(), "-o")  # BASE ADAPTER OUT
        kinds.pop()
    if kinds.count("weights") != 1 or kinds.count("adapter") != max(1, len(kinds) - 1):
        return None
    base = words.pop(places[kinds.index("weights")])
    words[places[-1] : places[-1]] = ["--base", base]
    return f"{base} is a model, and merge-adapter takes its base with --base. {_offer(words)}"


def _find_kind(location: str) -> str | None:
    try:
        return ws.open(location, stream=True).kind
    except (ws.WeightsmithError, OSError):
        return None


def _offer(words: Sequence[str]) -> str:
    return f"Run:\n  {shlex.join(['weightsmith', *words])}"
