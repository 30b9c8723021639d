"""Low-rank updates that PEFT has no keys for: to one projection of all experts, or to some rows of a fused layer."""

import re
from dataclasses import replace
from functools import cached_property

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.experts import find_orientations, interleave_rows, unstack
from weightsmith.naming.layers import find_position, split_indices
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.edits import Edit, Patch
from weightsmith.tensors.products import multiply_factors, swap_last_axes
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate

_STORED_AS = {"gate": "gate_proj|w1", "up": "up_proj|w3", "down": "down_proj|w2"}


class PartialUpdates:
    """Gathers the updates of one adapter. It finds a module by its layer's number in the base's language model."""

    def __init__(self, adapter: Checkpoint, base: Checkpoint) -> None:
        self.adapter, self.base, self.structure = adapter, base, Structure(base)
        self._updates: list[tuple[str, float, Tensor]] = []

    @cached_property
    def _stack(self) -> str | None:
        return self.structure.find_main_stack()

    @cached_property
    def _is_transposed(self) -> dict[str, bool]:
        return find_orientations(self.base.tensors)

    def name_in_base(self, name: str) -> str:
        position = find_position(name)
        return str(position._replace(stack=self._stack)) if position and self._stack else name

    def add_to_rows(self, module: str, start: int, scale: float, up: Tensor, down: Tensor) -> None:
        """Add `up @ down` to a linear layer's rows from `start` on."""
        name = self.name_in_base(f"{module}.weight")
        rows = self.base.tensors[name].shape[0] if name in self.base.tensors else 0
        if len(up.shape) != 2 or up.shape[1:] != down.shape[:-1] or start + up.shape[0] > rows:
            raise self._make_misfit_error(module, up, down)
        above, below = (zeros(up.dtype, (count, up.shape[1])) for count in (start, rows - start - up.shape[0]))
        self._add(module, {name: multiply_factors(concatenate([above, up, below]), down)}, scale, up, down)

    def add_to_experts(self, module: str, projection: str, scale: float, up: Tensor, down: Tensor) -> None:
        """Add `up[e] @ down[e]` to each expert's gate, up or down projection. A single factor serves them all."""
        if {len(up.shape), len(down.shape)} != {3} or up.shape[2] != down.shape[1]:
            raise self._make_misfit_error(module, up, down)
        count = max(up.shape[0], down.shape[0])
        if not count or {up.shape[0], down.shape[0]} - {1, count}:
            raise self._make_misfit_error(module, up, down)
        separate = self._find_in_layer(module, rf"experts\.\d+\.({_STORED_AS[projection]})\.weight")
        fused = self._find_in_layer(module, rf"experts\.{'down' if projection == 'down' else 'gate_up'}_proj")
        # A base that mlx-lm converted has each projection of all experts in one tensor.
        stacked = self._find_in_layer(module, rf"(switch_mlp|experts)\.{re.escape(module.rpartition('.')[2])}\.weight")
        updates = {}
        if len(separate) == count:
            ups, downs = (unstack(factor) * (count // factor.shape[0]) for factor in (up, down))
            updates = dict(zip(separate, map(multiply_factors, ups, downs), strict=True))
        elif len(names := fused + stacked) == 1:
            left, right = (concatenate([factor] * (count // factor.shape[0])) for factor in (up, down))
            update = multiply_factors(self._fuse(left, projection) if fused else left, right)
            updates = {names[0]: swap_last_axes(update) if self._is_transposed.get(names[0]) else update}
        self._add(module, updates, scale, up, down)

    def _fuse(self, up: Tensor, projection: str) -> Tensor:
        """Give the factor rows of zeros for the other half of `gate_up_proj`."""
        if projection == "down":
            return up
        halves = [up if half == projection else zeros(up.dtype, up.shape) for half in ("gate", "up")]
        is_interleaved = self.base.files.setting("model_type") == "gpt_oss"
        return interleave_rows(*halves) if is_interleaved else concatenate(halves, 1)

    def _find_in_layer(self, module: str, ending: str) -> list[str]:
        if not (self._stack and (position := find_position(module))):
            return []
        pattern, rests = re.compile(rf"(.*\.)?{ending}"), self.structure.stacks[self._stack].get(position.layer, ())
        names = (f"{self._stack}.{position.layer}.{rest}" for rest in rests if pattern.fullmatch(rest))
        return sorted(names, key=split_indices)

    def _add(self, module: str, updates: dict[str, Tensor], scale: float, up: Tensor, down: Tensor) -> None:
        tensors = self.base.tensors
        if not updates or any(tensors[n].shape != u.shape or not tensors[n].is_float for n, u in updates.items()):
            raise self._make_misfit_error(module, up, down)
        self._updates += [(name, scale, update) for name, update in updates.items()]

    def _make_misfit_error(self, module: str, up: Tensor, down: Tensor) -> WeightsmithError:
        return WeightsmithError(
            f"{self.adapter.label} has factors of {list(down.shape)} and {list(up.shape)} for {module}, which fit "
            f"nothing in {self.base.label}. Was the adapter trained on another model? If not, merge it with the "
            "library that trained it."
        )

    def add_to(self, patch: Patch) -> Patch:
        edits = dict(patch.edits)
        for name, scale, update in self._updates:
            edits[name] = edits.get(name, Edit(self.base.tensors[name])).add(scale, update)
        return replace(patch, edits=edits)
