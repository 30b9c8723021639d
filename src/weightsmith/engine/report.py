"""What a save did, or would do."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from weightsmith.checkpoint import Kind
from weightsmith.engine.plan import Plan
from weightsmith.history import LedgerEntry, Note
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT32
from weightsmith.tensors.evaluator import Rounding

LOW_RETENTION = 0.9
NEGLIGIBLE = 1e-4  # the mean size of an update that is no loss, as a share of the weights' mean size
SAFE_IN_BFLOAT16 = 1e-2  # likewise, of one that survives rounding to bfloat16


@dataclass(frozen=True)
class Report:
    output: str
    kind: str
    dry_run: bool
    files: Mapping[str, int]  # sizes in bytes
    dtypes: Mapping[str, int]  # elements, the commonest first
    computed: int  # tensors
    copied: int
    retained: float | None  # the share of the update that survived rounding, if there was one
    notes: tuple[Note, ...]
    seconds: float
    ledger: tuple[LedgerEntry, ...] = ()

    @property
    def size(self) -> int:
        return sum(self.files.values())

    @property
    def warnings(self) -> tuple[Note, ...]:
        return tuple(note for note in self.notes if note.warning)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"size": self.size}


def make_report(plan: Plan, output: str, sizes: Mapping[str, int], rounding: Rounding, seconds: float) -> Report:
    checkpoint, dtypes = plan.checkpoint, dict(plan.dtypes.most_common())
    commonest = next(iter(dtypes), None)
    can_cast = plan.options.dtype is None and not plan.options.quantize and checkpoint.kind is not Kind.EXACT_DELTA
    needs_float32 = 0 < rounding.moved < SAFE_IN_BFLOAT16 * rounding.magnitude
    if commonest == FLOAT32.name and can_cast and not needs_float32:
        checkpoint = checkpoint.with_headline("the weights are float32; --dtype bfloat16 would halve their size")
    retained = rounding.retained
    if retained is not None and retained < LOW_RETENTION and rounding.moved >= NEGLIGIBLE * rounding.magnitude:
        finer = "float16 or float32" if commonest == BFLOAT16.name else "float32"
        text = f"only {retained:.0%} of the update survived rounding to {commonest}; --dtype {finer} keeps more"
        checkpoint = checkpoint.with_note(text, warning=True)
    computed = sum(tensor.computed for tensor in checkpoint.tensors.values())
    return Report(
        output=output,
        kind=checkpoint.kind.value,
        dry_run=plan.options.dry_run,
        files=sizes,
        dtypes=dtypes,
        computed=computed,
        copied=len(checkpoint.tensors) - computed,
        retained=retained,
        notes=tuple(Note(note.text, note.names, note.warning, headline=note.headline) for note in checkpoint.notes),
        seconds=round(seconds, 3),
        ledger=plan.ledger,
    )
