"""The one error that users see, and the wording that all messages share."""

from collections.abc import Iterable, Sequence


class WeightsmithError(Exception):
    """A refusal or a failure. The message says what is wrong, where, and what to do."""


def refuse(problems: Iterable[str]) -> None:
    """Raise every problem at once, so that the user needs only one more try."""
    if message := "\n".join(problems):
        raise WeightsmithError(message)


def abridge(names: Iterable[str], most: int = 4) -> str:
    names = list(names)
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def make_choice_error(label: str, kind: str, names: Sequence[str]) -> WeightsmithError:
    return WeightsmithError(
        f"{label} holds several {kind}: {abridge(names, 8)}. Pick one by adding its name to the path, as in "
        f"PATH#{names[0]}."
    )


def pluralise(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(size: float) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} bytes"


def escape(text: str) -> str:
    """Spell out control characters, so that a tensor's or a token's name cannot drive the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
