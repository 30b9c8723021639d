"""The fate of each tensor in an operation: computed, copied or left out by a named rule, or a reason to refuse."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from weightsmith.alignment.line_up import Column
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import abridge, refuse
from weightsmith.naming.buffers import STALE_BUFFERS, is_stale_buffer
from weightsmith.naming.layers import TEXT, find_part, find_position
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor


class Fates:
    """Collects the rules that applied and the problems that arose, so that one refusal can name them all."""

    def __init__(self) -> None:
        self._rules: dict[tuple[str, bool], list[str]] = defaultdict(list)
        self.problems: dict[str, list[str]] = defaultdict(list)
        self.computed: list[str] = []
        self.unmatched: list[str] = []  # copied from the only model that has them

    def record(self, rule: str, name: str, *, warning: bool = False) -> None:
        self._rules[rule, warning].append(name)

    def reject(self, problem: str, name: str) -> None:
        self.problems[problem].append(name)

    def check_shapes(self, column: Column) -> bool:
        if not column.shapes_agree:
            shapes = " / ".join(str(list(tensor.shape)) for tensor in column.present)
            self.reject("Shapes differ", f"{column.name} {shapes}")
        return column.shapes_agree

    def decide(
        self,
        column: Column,
        models: Sequence[Checkpoint],
        compute: Callable[[], Tensor | None],
        copy: Callable[[Tensor], Tensor | None],
        *,
        fallback: int = 0,
        excluded: bool = False,
    ) -> Tensor | None:
        """Apply the rules that all merges share. What is not computed is copied from the model number `fallback`."""
        name, present, kept, source = column.name, column.present, column.tensors[fallback], models[fallback].name
        if is_stale_buffer(name, present[0]):
            self.record(f"{STALE_BUFFERS}, {'copied' if kept else 'left out'}", name)
            return kept
        if excluded:
            self.record(f"excluded, so as in {source}" if kept else "excluded, so left out", name)
        elif kept and len(present) == 1 < len(models):
            # A vision tower or a head is often in one model only. A language model's layers should be in all.
            is_layer = find_position(name) is not None and find_part(name) == TEXT
            self.record(f"not in the other models, so as in {source}", name, warning=is_layer)
            self.unmatched.append(name)
        elif len(present) < len(models):
            held = {model.label: tensor for model, tensor in zip(models, column.tensors, strict=True)}
            lacking = abridge(label for label, tensor in held.items() if not tensor)
            self.reject(f"In {models[column.tensors.index(present[0])].label} but not in {lacking}", name)
            return None
        elif not self.check_shapes(column):
            return None
        elif all(tensor.is_float and tensor.size for tensor in present):
            self.computed.append(name)
            return compute()
        elif all(not t.size or (t.dtype == present[0].dtype and are_equal(present[0], t)) for t in present):
            self.record("not floating-point and equal in all inputs, so copied", name)
        else:
            self.reject("Not floating-point, so never averaged, yet different between the inputs", name)
        return kept and copy(kept)

    def close(self, result: Checkpoint, advice: str) -> Checkpoint:
        """Refuse with the advice if there was a problem, and otherwise add the rules to the result's notes."""
        lines = [f"{problem}: {abridge(names)}" for problem, names in self.problems.items()]
        refuse([*lines, advice] if lines and advice else lines)
        for (rule, warning), names in self._rules.items():
            result = result.with_note(rule, names, warning=warning)
        return result
