"""Inputs that are valid but probably not meant. They get a warning, and the job runs as given."""

from collections.abc import Iterable
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.ancestors import get_ancestors, list_entries
from weightsmith.formats.record import describe_history

LARGEST_USUAL_FACTOR = 5  # of a task vector or an adapter


def warn_of_large_values(result: Checkpoint, values: Iterable[tuple[str, float, float]]) -> Checkpoint:
    """Warn of each value whose size is past its limit. Each comes after its name and before its limit."""
    large = (f"{name} {value:g}" for name, value, limit in values if abs(value) > limit)
    return result.with_warning("unusually large, and used as given (for 50%, write 0.5)", dict.fromkeys(large))


def is_made_from(model: Checkpoint, source: Checkpoint) -> bool:
    """Tell whether the model's record shows the source among the inputs of any step that led to it."""

    def identify(entry: Any) -> Any:
        return entry.get("fingerprint") or entry.get("commit") if isinstance(entry, dict) else None

    record = describe_history(model.history)
    entries = (
        entry for entry in list_entries(record["history"], get_ancestors(record)) if entry is not record["history"]
    )
    ancestors = [identity for identity in map(identify, entries) if identity]
    return bool(ancestors) and identify(describe_history(source.history)["history"]) in ancestors
