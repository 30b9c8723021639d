"""Lining up several models' tensors by name."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from weightsmith.errors import refuse
from weightsmith.naming.tying import USUAL_HEAD, Ties
from weightsmith.tensors.tensor import Tensor

Column = list[Tensor | None]  # what each model has for one name


def columns_of(models: Sequence[Ties]) -> dict[str, Column]:
    """A tie stands in for a name that a model does not store. The first model decides which aliases stay."""
    lead, columns = models[0], {}
    for holder in models:
        for name in holder.checkpoint.tensors:
            if name in columns:
                continue
            column = [model.checkpoint.tensors.get(name) or model.stand_in(name, holder) for model in models]
            if holder is lead or not column[0] or name in (holder.roles.head, holder.roles.embedding):
                columns[name] = column
    return columns


def matching(names: Collection[str], globs: Sequence[str]) -> set[str]:
    """A glob that matches nothing is a typo, and would let through what the user meant to keep out."""
    found = {glob: [name for name in names if fnmatchcase(name, glob)] for glob in globs}
    refuse(
        f"`exclude={glob!r}` matches no tensor. It must match a whole name, as '*embed_tokens*' matches "
        "model.embed_tokens.weight."
        for glob, matches in found.items()
        if not matches
    )
    return {name for matches in found.values() for name in matches}


def excluded_names(columns: Collection[str], globs: Sequence[str], lead: Ties) -> set[str]:
    """Tied tensors are excluded together or not at all."""
    tensors, roles = lead.checkpoint.tensors, lead.roles
    for_head = [glob for glob in globs if lead.implied_head and is_matched(USUAL_HEAD, [glob])]
    for_head = [glob for glob in for_head if not any(fnmatchcase(name, glob) for name in columns)]
    excluded = matching(columns, [glob for glob in globs if glob not in for_head])
    refuse(
        f"`exclude={glob!r}`: the head is tied to {roles.embedding}, so exclude that too, or neither."
        for glob in for_head
        if roles.embedding not in excluded
    )
    shared = {tensors[name] for name in excluded if name in tensors}
    return excluded | {name for name, tensor in tensors.items() if shared and tensor in shared}


def is_matched(name: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)
