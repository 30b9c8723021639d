"""Dropping and renaming tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.history import Origin
from weightsmith.naming.matching import rename_tensors


def drop(model: Checkpoint, globs: Sequence[str]) -> Checkpoint:
    dropped: set[str] = set()
    for glob in globs:
        if not (found := _match(model.tensors, glob)):
            advice = _advise(model, _match(model.history.first_origin.tensors, glob))
            advice = f"Did you mean `drop={f'*{glob}*'!r}`?" if _match(model.tensors, f"*{glob}*") else advice
            raise WeightsmithError(f"`drop={glob!r}` matches the whole name of no tensor in {model.label}. {advice}")
        dropped.update(found)
    if not (kept := {name: tensor for name, tensor in model.tensors.items() if name not in dropped}):
        raise WeightsmithError(f"`drop={list(globs)!r}` leaves nothing of {model.label}.")
    return replace(model, tensors=kept).with_note("dropped, as asked", (n for n in model.tensors if n in dropped))


def _match(names: Iterable[str], glob: str) -> list[str]:
    return [name for name in names if fnmatchcase(name, glob)]


def _advise(model: Checkpoint, stored: Sequence[str]) -> str:
    """`stored` has the names in the files that do match, which opening a model may have changed or left out."""
    example = f"The names are like {next(iter(model.tensors))}."
    if stored and isinstance(model.history, Origin):
        return f"Its files have {stored[0]}, which is renamed or left out already when they are read. {example}"
    return example


def rename(model: Checkpoint, replacements: Mapping[str, str]) -> Checkpoint:
    """Make each replacement in turn, at its first place in a name. So an empty text adds a prefix."""
    names = {name: name for name in model.tensors}
    for old, new in replacements.items():
        if not any(old in name for name in names.values()):
            advice = _advise(model, [name for name in model.history.first_origin.tensors if old in name])
            raise WeightsmithError(
                f"No name in {model.label} has {old!r} in it, which `rename` takes as plain text. {advice}"
            )
        names = {stored: name.replace(old, new, 1) for stored, name in names.items()}
    return rename_tensors(replace(model, label=f"After renaming, {model.label}"), names, "renamed, as asked")
