"""LoRA on bare parameters (`target_parameters`), above all on fused experts. The keys do not name the parameter."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations

from weightsmith.operations.adapters.edits import Edit
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.tuners import compute_lora_scale
from weightsmith.tensors.products import multiply_factors, swap_last_axes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import permute, reshape

Parts = Mapping[str, Tensor]
MOST_PER_MODULE = 6


def list_target_parameters(config: PeftConfig, module: str) -> list[str]:
    """List the names under this module that the config would target, if the module has them."""
    targets = config.names("target_parameters")
    names = {f"{module}.{target.rpartition('.')[2]}" for target in targets}
    return sorted(name for name in names if any(f".{name}".endswith(f".{target}") for target in targets))


def edit_parameters(
    config: PeftConfig,
    wrappers: Sequence[Parts],
    edits: Mapping[str, Edit],
    transposes_experts: bool,
    grouped: Collection[str],
) -> dict[str, Edit]:
    """Pair the factors with the parameters by shape, and refuse unless only one pairing fits.

    For the parameters in `grouped`, each expert's columns of lora_B lie together.
    """
    if len(wrappers) != len(edits) or len(edits) > MOST_PER_MODULE:
        raise MisfitError(f"it has {len(wrappers)} pairs of factors, and the config targets {len(edits)} parameters")
    if any(set(parts) != {"lora_A", "lora_B"} or {len(t.shape) for t in parts.values()} != {2} for parts in wrappers):
        raise MisfitError("a targeted parameter needs the matrices lora_A and lora_B, and nothing else")
    # Before 0.19 PEFT took every stack of experts to be [experts, inputs, outputs].
    has_experts = any(len(edit.start.shape) == 3 for edit in edits.values())
    is_certain = transposes_experts or config.version >= (0, 19, 0) or not has_experts
    tries = [[transposes_experts], [not transposes_experts]] if is_certain else [[False, True]]
    for orientations in tries:
        fitting = []
        for transposed in orientations:
            for order in permutations(wrappers):
                pairs = zip(order, edits, strict=True)
                found = [_build_update(parts, edits[name].start, transposed, name in grouped) for parts, name in pairs]
                if all(found):
                    fitting.append([update for update in found if update])
        if len(fitting) > 1:
            raise MisfitError(
                "the experts are square, so the shapes do not tell which way round the factors go; "
                "load the adapter with the PEFT that trained it and merge it there"
            )
        if fitting:
            return {
                name: edit.add(compute_lora_scale(config, name, rank), update)
                for (name, edit), (rank, update) in zip(edits.items(), fitting[0], strict=True)
            }
    shapes = ", ".join(str(list(edit.start.shape)) for edit in edits.values())
    raise MisfitError(f"the factors do not fit parameters of shapes {shapes}")


def _build_update(parts: Parts, parameter: Tensor, transposed: bool, grouped: bool) -> tuple[int, Tensor] | None:
    """Multiply A, which is [experts * rank, inputs], and B, which is [outputs, rank * experts], if they fit."""
    down, up = parts["lora_A"], parts["lora_B"]
    experts = parameter.shape[0] if len(parameter.shape) == 3 else 1
    rank, left_over = divmod(down.shape[0], experts)
    if left_over or up.shape[1] != down.shape[0]:
        return None
    if len(parameter.shape) == 3:
        down = reshape(down, (experts, rank, down.shape[1]))
        if grouped:
            up = permute(reshape(up, (up.shape[0], experts, rank)), (1, 0, 2))
        else:
            up = permute(reshape(up, (up.shape[0], rank, experts)), (2, 0, 1))
    update = multiply_factors(up, down)
    update = swap_last_axes(update) if transposed and len(parameter.shape) == 3 else update
    return (rank, update) if update.shape == parameter.shape else None
