"""Refusing a result that equals the model it started from."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.tensors.evaluator import Evaluator, name_failures
from weightsmith.tensors.statistics import are_equal


def check_something_changes(checkpoint: Checkpoint, evaluator: Evaluator) -> None:
    """Refuse if no weight differs, which the first tile of the smallest changed tensor usually disproves."""
    baseline, label, *_ = checkpoint.history.checks
    if not baseline or checkpoint.tensors.keys() - baseline.keys():
        return
    for name, tensor in sorted(checkpoint.tensors.items(), key=lambda item: item[1].size):
        with name_failures(name):
            if not are_equal(tensor, baseline[name], evaluator=evaluator):
                return
    raise WeightsmithError(
        f"Nothing would change: every weight comes out as it is in {label}. Either the update "
        "is zero (are two of the inputs the same?), or it is too small for the dtype (try `dtype='float32'`)."
        + "".join(f"\nNote that {note.text}." for note in checkpoint.notes if note.warning)
    )
