"""Lining up the tensors of any number of models."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.naming.experts import find_experts, fuse_experts
from weightsmith.naming.layers import find_position
from weightsmith.naming.matching import match_names
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import USUAL_HEAD, without_shared_head
from weightsmith.tensors.tensor import Tensor


class Column(NamedTuple):
    """What each of several models has for one name."""

    name: str
    tensors: Sequence[Tensor | None]
    token_axis: int | None = None  # along which the lengths may differ

    @property
    def present(self) -> list[Tensor]:
        return [tensor for tensor in self.tensors if tensor]

    @property
    def shapes_agree(self) -> bool:
        axis, shapes = self.token_axis, [tensor.shape for tensor in self.present]
        return len({(len(s), s if axis is None else s[:axis] + s[axis + 1 :]) for s in shapes}) == 1


class LineUp:
    """Several models in columns, under the names of the first, which is called the primary model.

    A tied tensor stands in for a name that a model does not store. Such a name gets a column if the primary model
    stores it, if it is an embedding or a head, or with `keep_aliases`. `fuse` makes a layer's experts two tensors.
    Models in different bases are refused, unless they are `only_compared`.
    """

    def __init__(
        self,
        models: Sequence[Checkpoint],
        *,
        fuse: bool = False,
        keep_aliases: bool = False,
        only_compared: bool = False,
    ) -> None:
        if not only_compared:
            _check_same_basis(models)
        self._stored = models[0]
        matched = [models[0], *(match_names(model, models[0]) for model in models[1:])]
        self.models = [Structure(replace(m, tensors=fuse_experts(m.tensors)) if fuse else m) for m in matched]
        self.primary = self.models[0]
        axes = {name: axis for model in reversed(self.models) for name, axis in model.roles.token_axes.items()}
        head = next((model.ties.head for model in self.models if model.ties.head), None)
        self.columns: dict[str, Column] = {}
        for holder in self.models:
            for name in (name for name in holder.tensors if name not in self.columns):
                tensors = [model.ties.look_up(name, holder.ties) for model in self.models]
                is_alias = tensors[0] and holder is not self.primary
                if keep_aliases or not is_alias or name in (head, holder.roles.embedding):
                    self.columns[name] = Column(name, tensors, axes.get(name))
        self.token_axes = {name: axis for name, axis in axes.items() if name in self.columns}

    def fill_in(self, index: int) -> Structure:
        """Describe one model as if it stored what it has in the columns."""
        tensors = {name: tensor for name, column in self.columns.items() if (tensor := column.tensors[index])}
        return Structure(replace(self.models[index].checkpoint, tensors=tensors))

    def select(self, globs: Sequence[str], names: Collection[str] | None = None) -> set[str]:
        """Find the columns (or the given names) that the globs match, and all that the primary model ties to them."""
        matches = {glob: self._match(glob, self.columns if names is None else set(names)) for glob in globs}
        selected = {name for found in matches.values() for name in found}
        for glob in (glob for glob, found in matches.items() if not found):
            if not (self.primary.ties.implied_head and fnmatchcase(USUAL_HEAD, glob)):
                example = "as '*embed_tokens*' matches model.embed_tokens.weight"
                refuse([f"`exclude={glob!r}` matches no tensor. It must match a whole name, {example}."])
            if (embedding := self.primary.roles.embedding) not in selected:
                refuse([f"`exclude={glob!r}`: the head is tied to {embedding}, so exclude that too, or neither."])
        return selected | self._find_tied(selected)

    def _find_tied(self, names: set[str]) -> set[str]:
        """Find what the primary model ties to the names. A head that it does not store takes nothing with it."""
        if heads := names & {model.roles.head for model in self.models}:
            names = names - (heads - without_shared_head(self.primary.checkpoint).tensors.keys())
        names = names.union(*map(self.primary.ties.find_partners, names))
        # Within layers equal nodes are no sign of a tie: the repeats in an unsaved stack have them too.
        comparable = (name for name in self.columns if names and (name in self.token_axes or not find_position(name)))
        nodes = {name: tensor for name in comparable if (tensor := self.columns[name].tensors[0])}
        tied = {tensor for name, tensor in nodes.items() if name in names}
        return names | {name for name, tensor in nodes.items() if tensor in tied}

    def _match(self, glob: str, names: Collection[str]) -> list[str]:
        """Match the names, or failing that the names that the same values have when experts are fused or separate."""
        if found := [name for name in names if fnmatchcase(name, glob)]:
            return found
        for fused, view in (*find_experts(self._stored.tensors).items(), *self.primary.parameters.items()):
            if fnmatchcase(fused, glob) or all(fnmatchcase(name, glob) for name in view.names):
                found += [name for name in (fused, *view.names) if name in names]
        return found


def _check_same_basis(models: Sequence[Checkpoint]) -> None:
    folded = next((model for model in models if model.basis), None)
    if folded and (other := next((model for model in models if model.basis != folded.basis), None)):
        raise WeightsmithError(
            f"{folded.label} was quantised with {min(folded.basis).rpartition(', ')[0]}, which folds scales or "
            f"rotations into neighbouring weights. Its difference from {other.label} is mostly that, so arithmetic "
            "between the two gives a wrong model. Use its 16-bit original. An adapter that was trained on it can be "
            "merged into it."
        )
