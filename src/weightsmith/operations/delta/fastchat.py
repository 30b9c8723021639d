"""FastChat's make_delta subtracts name by name, in place, so a tied matrix loses the base's embedding and its head.

That leaves about the negative of the base's matrix. So does the right delta of a small matrix that was trained anew.
Nothing in the files tells the two apart, so the user has to.
"""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import may_tie
from weightsmith.operations.delta.plausibility import cancels
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.sums import Change, add_changes
from weightsmith.tensors.tensor import Tensor


def undo_double_subtraction(base: Checkpoint, delta: Checkpoint, subtracted_twice: bool | None) -> Checkpoint:
    """Return the delta as it should have been made."""
    surplus = _find_surplus(base, delta)
    if subtracted_twice:
        if not surplus:
            raise WeightsmithError(
                f"{delta.label} has no tied embedding of the base's shape, so nothing was subtracted twice. "
                "Leave out `subtracted_twice=True`."
            )
        mended = {name: add_changes(delta.tensors[name], [Change(1.0, tensor)]) for name, tensor in surplus.items()}
        delta = replace(delta, tensors={**delta.tensors, **mended})
        return delta.with_note("the base was subtracted twice, so it is added twice", mended)
    if subtracted_twice is None and any(cancels(delta.tensors[name], tensor) for name, tensor in surplus.items()):
        raise WeightsmithError(
            f"The tied embedding in {delta.label} cancels most of the one in {base.label}. If FastChat's make_delta "
            "made it, the base was subtracted twice: give `subtracted_twice=True`. If the embedding was trained anew "
            "and the delta is right as it is, give `subtracted_twice=False`."
        )
    return delta


def _find_surplus(base: Checkpoint, delta: Checkpoint) -> dict[str, Tensor]:
    """Find what FastChat subtracts too much: the base's head from the embedding, and the other way round."""
    of_delta, of_base = _list_embedding_and_head(delta), _list_embedding_and_head(base)
    if not (of_delta and of_base and may_tie(delta)):
        return {}
    changes, originals = [delta.tensors[name] for name in of_delta], [base.tensors[name] for name in of_base]
    is_tied = len({tensor.shape for tensor in changes + originals}) == 1 and are_equal(changes[0], changes[-1])
    return {of_delta[-1]: originals[0], of_delta[0]: originals[-1]} if is_tied else {}


def _list_embedding_and_head(checkpoint: Checkpoint) -> list[str]:
    roles = find_roles(checkpoint.tensors)
    return [name for name in (roles.embedding, roles.head) if name]
