"""Computing a checkpoint into torch tensors, where `save` would write files."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.extras import import_extra
from weightsmith.kernels.dtypes import Array
from weightsmith.kernels.torch_arrays import from_torch_dtype, to_torch, to_torch_dtype
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.matching import match_names, without_wrappers
from weightsmith.naming.structure import Structure
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.tensor import Tensor

TorchTensors = Mapping[str, Any]


def list_parameters(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """List the tensors as transformers holds them. Those that it converts in a way of its own stay as stored."""
    if checkpoint.kind is Kind.ADAPTER:
        return dict(checkpoint.tensors)
    structure = Structure(checkpoint)
    loaded, parameters = structure.loaded_tensors, dict[str, Tensor]()
    for name, view in structure.parameters.items():
        if view.unsupported or not view.fits(loaded):
            parameters |= {stored: loaded[stored] for stored in view.names}
        else:
            parameters[name] = view.gather(loaded)
    return {name: tensor for name, tensor in parameters.items() if not is_stale_buffer(name, tensor)}


def match_parameters(checkpoint: Checkpoint, module: Any, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Find the lazy tensor for each entry of the module's `state_dict`, or for those in `names`.

    Of the names that the module ties, only the first is returned. Anything that does not fit is refused.
    """
    if not isinstance(module, import_extra("torch", "torch", "load_into").nn.Module):
        raise WeightsmithError(f"load_into takes a torch.nn.Module, not a {type(module).__name__}.")
    targets = module.state_dict(keep_vars=True)
    wanted = set(targets if names is None else [names] if isinstance(names, str) else names)
    if unknown := sorted(wanted - targets.keys()):
        raise WeightsmithError(f"The module has no {abridge(unknown)}. Give `names` as its state_dict has them.")
    tensors = _name_like(checkpoint, targets)
    tied: dict[int, list[str]] = {}
    for name, target in targets.items():
        tied.setdefault(id(target), []).append(name)
    matched: dict[str, Tensor] = {}
    problems: dict[str, list[str]] = {}
    for group in (group for group in tied.values() if not wanted.isdisjoint(group)):
        found = [tensors[name] for name in group if name in tensors]
        if not found and _is_ignored(group[0], _make_blank(targets[group[0]]), module, "missing"):
            continue
        if problem := _find_problem(found, targets[group[0]]):
            problems.setdefault(problem, []).append(" = ".join(group))
        else:
            matched[group[0]] = found[0]
    if names is None and (extra := list(_list_unexpected(tensors, matched, targets, module))):
        problems["The module has no place for these, so choose the others with `names`"] = extra
    if problems:
        lines = (f"  {problem}: {abridge(listed)}." for problem, listed in problems.items())
        refuse([f"{checkpoint.label} does not fit this {type(module).__name__}. Build it from `model.config`.", *lines])
    return matched


def copy_tensors(tensors: Mapping[str, Tensor], targets: TorchTensors, evaluator: Evaluator) -> None:
    """Compute each tensor into the torch tensor of its name, tile by tile, rounding once to that one's dtype."""
    dtypes = {name: from_torch_dtype(targets[name].dtype) for name in tensors}

    def read(name: str, box: Box, worker: Evaluator) -> Array:
        return tensors[name].read(box, dtypes[name], worker)

    # The copies stay on this thread, to which torch's inference mode and CUDA's stream belong.
    for name, box, values in evaluator.map_tiles(read, {name: [tensor] for name, tensor in tensors.items()}):
        targets[name].detach()[box].copy_(to_torch(values))


def compute_state_dict(tensors: Mapping[str, Tensor], device: Any, evaluator: Evaluator) -> dict[str, Any]:
    """Compute new torch tensors. Names of one lazy tensor share one."""
    torch = import_extra("torch", "torch", "state_dict")
    first_names = {tensor.key: name for name, tensor in reversed(list(tensors.items()))}
    distinct = {name: tensor for name, tensor in tensors.items() if first_names[tensor.key] == name}
    made = {name: torch.empty(t.shape, dtype=to_torch_dtype(t.dtype), device=device) for name, t in distinct.items()}
    copy_tensors(distinct, made, evaluator)
    return {name: made[first_names[tensor.key]] for name, tensor in tensors.items()}


def _name_like(checkpoint: Checkpoint, targets: TorchTensors) -> Mapping[str, Tensor]:
    """Give the tensors the module's names, which may have other prefixes or be those of an older transformers."""
    blanks = {name: _make_blank(target) for name, target in targets.items()}
    reference = without_wrappers(replace(checkpoint, tensors=blanks, label="The module"))
    wrapped = dict(zip(reference.tensors, targets, strict=True))
    spellings = list_parameters(checkpoint), Structure(checkpoint).loaded_tensors
    matches = [match_names(replace(checkpoint, tensors=tensors), reference).tensors for tensors in spellings]
    best = max(matches, key=lambda tensors: len(tensors.keys() & wrapped.keys()))
    return {wrapped.get(name, name): tensor for name, tensor in best.items()}


def _make_blank(target: Any) -> Tensor:
    return zeros(from_torch_dtype(target.dtype), tuple(target.shape))


def _find_problem(found: list[Tensor], target: Any) -> str | None:
    """Tell why the tensors of one or more tied names cannot go into a parameter."""
    if not found:
        return "The model lacks these"
    if found[0].shape != target.shape:
        return f"The model has {list(found[0].shape)} where the module has {list(target.shape)}"
    if target.is_meta or hasattr(target, "placements"):
        return "The module has offloaded or sharded these, or left them on the meta device"
    is_quantised = not target.is_floating_point() or target.element_size() == 1
    if is_quantised and found[0].is_float and found[0].dtype != from_torch_dtype(target.dtype):
        return f"The module has quantised these to {target.dtype}"
    if not all(are_equal(found[0], other) for other in found[1:]):
        return "The module ties these, and in the model they differ"
    return None


def _list_unexpected(
    tensors: Mapping[str, Tensor], matched: Mapping[str, Tensor], targets: TorchTensors, module: Any
) -> Iterator[str]:
    """List the tensors that would be lost. A second name of one that is loaded, such as a tied head, is not."""
    loaded = {tensor.key for tensor in matched.values()}
    for name, tensor in tensors.items():
        if not (name in targets or tensor.key in loaded or _is_ignored(name, tensor, module, "unexpected")):
            yield name


def _is_ignored(name: str, tensor: Tensor, module: Any, fault: str) -> bool:
    """Tell whether transformers, too, loads the module without a word when this tensor is missing or unexpected."""
    patterns = getattr(module, f"_keys_to_ignore_on_load_{fault}", None) or ()
    return is_stale_buffer(name, tensor) or any(re.search(pattern, name) for pattern in patterns)
