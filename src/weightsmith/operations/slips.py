"""Inputs that are valid but probably not meant. They get a warning, and the job runs as given."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.ancestors import get_ancestors, list_entries
from weightsmith.formats.record import fingerprint
from weightsmith.history import Origin, Step
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.graph import walk

LARGEST_USUAL_FACTOR = 5  # of a task vector or an adapter

_IDENTITIES = ("fingerprint", "commit")
# Remembered, so that a loop does not go over its whole history at each step.
_ancestors: WeakKeyDictionary[Step | Origin, frozenset[str]] = WeakKeyDictionary()


def warn_of_large_values(result: Checkpoint, values: Iterable[tuple[str, float, float]]) -> Checkpoint:
    """Warn of each value whose size is past its limit. Each comes after its name and before its limit."""
    large = (f"{name} {value:g}" for name, value, limit in values if abs(value) > limit)
    return result.with_warning("unusually large, and used as given (for 50%, write 0.5)", dict.fromkeys(large))


def is_made_from(model: Checkpoint, source: Checkpoint) -> bool:
    """Tell whether the model's record shows the source among the inputs of any step that led to it."""
    ancestors = _identify_ancestors(model.history)
    return isinstance(source.history, Origin) and bool(ancestors) and _identify(source.history) in ancestors


def _identify_ancestors(history: Step | Origin) -> frozenset[str]:
    def list_unknown_inputs(step: Step | Origin) -> Iterable[Step | Origin]:
        return step.inputs.values() if isinstance(step, Step) and step not in _ancestors else ()

    found: set[str] = set()
    for step in walk(history, list_unknown_inputs):
        found |= _ancestors.get(step, frozenset())
        if isinstance(step, Origin):
            entries = list_entries(step.record.get("history"), get_ancestors(step.record))
            found |= {str(e[key]) for e in entries if isinstance(e, dict) for key in _IDENTITIES if e.get(key)}
            found |= set() if step is history else {_identify(step)}
    _ancestors[history] = frozenset(found)
    return _ancestors[history]


def _identify(origin: Origin) -> str:
    return origin.commit or fingerprint(origin, SERIAL)
