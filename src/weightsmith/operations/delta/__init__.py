"""A fine-tune as its difference from a base: exact (bit patterns) or additive (values, as FastChat has them)."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.history import Origin, SaveChecks

_UNUSED = {"base": "a delta stands for its target, which does not need these"}
OF_A_DELTA = SaveChecks(unused_tensors=_UNUSED, unused_files=_UNUSED)


def name_base(base: Checkpoint) -> str:
    """Name a delta's base so that others can find it."""
    if not isinstance(base.history, Origin):
        return f"a model computed from {base.name}"
    return f"{base.name}@{base.history.commit}" if base.history.commit else base.name


def describe_wrong_base(base: Checkpoint, delta: Checkpoint, wanted: str, problem: str) -> str:
    return f'{base.label} is not the base of {delta.label}: {problem}. The delta was made from "{wanted}".'
