"""The flags of the scripts that we replace, translated here so that `--help` stays clean."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple


class OldFlag(NamedTuple):
    """What an old flag becomes: another flag, the positional argument at `place`, or nothing."""

    flag: str | None = None
    place: int | None = None
    takes_value: bool = True
    implies: tuple[str, ...] = ()
    rewrite: Callable[[str], str] = str


_IGNORED_SWITCH, _IGNORED_OPTION = OldFlag(takes_value=False), OldFlag()
_MERGEKIT_SWITCHES = (
    "allow-crimes async-write clone-tensors gpu-rich lazy lazy-unpickle low-cpu-memory multi-gpu read-to-gpu "
    "safe-serialization trust-remote-code"
)
_MERGEKIT_OPTIONS = "intermediate-dir lora-merge-cache lora-merge-dtype transformers-cache write-threads"
_MERGEKIT = {
    **dict.fromkeys(("-j", "--num-threads"), OldFlag("--threads")),
    "--cuda": OldFlag(takes_value=False, implies=("--device", "gpu")),
    "-vv": OldFlag(takes_value=False, implies=("--verbose",)),
    **dict.fromkeys(("--no-cuda", "--no-quiet"), _IGNORED_SWITCH),
    **{f"--{no}{name}": _IGNORED_SWITCH for name in _MERGEKIT_SWITCHES.split() for no in ("", "no-")},
    **{f"--{name}": _IGNORED_OPTION for name in _MERGEKIT_OPTIONS.split()},
}

_FLAGS: Mapping[tuple[str, ...], Mapping[str, OldFlag]] = {
    ("merge-adapter",): {
        "--base_model_path": OldFlag("--base"),
        "--peft_model_path": OldFlag(place=0),
        "--model_name_or_path": OldFlag("--base"),
        "--vera_path": OldFlag(place=0),
        "--merge_vera_model_path": OldFlag("--output"),
        "--low_gpu_mem": _IGNORED_OPTION,
    },
    ("delta", "apply"): {
        **dict.fromkeys(("--base-model-path", "--base"), OldFlag(place=0)),
        **dict.fromkeys(("--delta-path", "--delta"), OldFlag(place=1)),
        **dict.fromkeys(("--target-model-path", "--target"), OldFlag("--output")),
        "--low-cpu-mem": _IGNORED_SWITCH,
    },
    ("delta", "make"): {
        **dict.fromkeys(("--base-model-path", "--base"), OldFlag(place=0)),
        **dict.fromkeys(("--target-model-path", "--target"), OldFlag(place=1)),
        **dict.fromkeys(("--delta-path", "--delta"), OldFlag("--output", implies=("--format", "additive"))),
    },
    ("convert",): {
        "--model_name_or_path": OldFlag(place=0, implies=("--to", "deepspeed")),
        "--output_dir": OldFlag("--output", implies=("--to", "deepspeed")),
        "--mp_world_size": OldFlag("--pp", implies=("--to", "deepspeed")),
    },
    ("extract-adapter",): {
        "--model": OldFlag(place=0),
        "--base-model": OldFlag("--base"),
        "--out-path": OldFlag("--output"),
        "--max-rank": OldFlag("--rank"),
        **_MERGEKIT,
    },
    ("merge",): {
        # To mergekit, the B of 5B is a billion.
        "--out-shard-size": OldFlag("--max-shard-size", rewrite=lambda size: re.sub(r"(?i)(?<=\d)b$", "GB", size)),
        "--out-path": OldFlag("--output"),
        "--random-seed": OldFlag("--seed"),
        **_MERGEKIT,
    },
}


def translate_old_flags(arguments: Sequence[str]) -> list[str]:
    command = next((words for words in _FLAGS if tuple(arguments[: len(words)]) == words), None)
    if command is None:
        return list(arguments)
    pending = list(arguments[len(command) :])
    placed: list[tuple[int, str]] = []
    implied: tuple[str, ...] = ()
    rest: list[str] = []
    while pending:
        word = pending.pop(0)
        flag, equals, value = word.partition("=")
        if (old := _FLAGS[command].get(flag)) is None:
            rest.append(word)
            continue
        if old.takes_value and not equals and pending and not pending[0].startswith("--"):
            value = pending.pop(0)
        implied = old.implies or implied
        if old.flag:
            rest += [old.flag, old.rewrite(value)]
        elif old.place is not None:
            placed.append((old.place, value))
    first = [value for place, value in placed if place == 0]
    last = [value for place, value in placed if place > 0]
    return [*command, *first, *implied, *rest, *last]
