"""Fusing a layer's experts into the two tensors that transformers 5 makes of them, and splitting them again."""

import re
from collections import Counter
from collections.abc import Mapping

from weightsmith.naming.key_mapping import KeyMapping
from weightsmith.naming.layers import split_indices
from weightsmith.naming.parameter_views import ParameterView
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import concatenate, narrow, reshape

_PROJECTIONS = {"gate_proj": ("gate_proj", "up_proj", "down_proj"), "w1": ("w1", "w3", "w2")}
_GATE = re.compile(r"(.*\.experts)\.\d+\.(gate_proj|w1)\.weight")


def find_experts(tensors: Mapping[str, Tensor]) -> KeyMapping:
    """Find each complete set of separate experts. This goes by names alone, so it serves for any architecture."""
    views = {}
    for (module, style), count in Counter(match.groups() for match in map(_GATE.fullmatch, tensors) if match).items():
        gate, up, down = (tuple(f"{module}.{i}.{part}.weight" for i in range(count)) for part in _PROJECTIONS[style])
        if all(name in tensors and len(tensors[name].shape) == 2 for name in gate + up + down) and all(
            len({(tensors[name].dtype, tensors[name].shape) for name in alike}) == 1 for alike in (gate + up, down)
        ):
            views[f"{module}.gate_up_proj"] = ParameterView((gate, up), stacked=True, axis=1)
            views[f"{module}.down_proj"] = ParameterView((down,), stacked=True)
    return views


def find_orientations(tensors: Mapping[str, Tensor]) -> dict[str, bool]:
    """Tell for each fused tensor whether it is [experts, inputs, outputs]. One may be square, so the pair decides."""
    is_transposed = {}
    for gate_up in (name for name in tensors if name.endswith(".experts.gate_up_proj")):
        down = gate_up.removesuffix("gate_up_proj") + "down_proj"
        if down in tensors and len(tensors[down].shape) == 3:
            experts, rows, columns = tensors[down].shape
            usual, transposed = (experts, 2 * columns, rows), (experts, columns, 2 * rows)
            if tensors[gate_up].shape in (usual, transposed):
                is_transposed[gate_up] = is_transposed[down] = tensors[gate_up].shape == transposed
    return is_transposed


def unstack(tensor: Tensor) -> list[Tensor]:
    return [reshape(narrow(tensor, 0, expert, expert + 1), tensor.shape[1:]) for expert in range(tensor.shape[0])]


def interleave_rows(gate: Tensor, up: Tensor) -> Tensor:
    """Make each expert's even rows the gate's and its odd ones the up projection's, as gpt-oss has them."""
    experts, rows, *rest = gate.shape
    pairs = concatenate([reshape(half, (experts, rows, 1, *rest)) for half in (gate, up)], 2)
    return reshape(pairs, (experts, 2 * rows, *rest))


def fuse_experts(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    views = find_experts(tensors)
    separate = {name for view in views.values() for name in view.names}
    others = {name: tensor for name, tensor in tensors.items() if name not in separate}
    return others | {name: view.gather(tensors) for name, view in views.items()}


def split_experts(tensors: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Undo `fuse_experts` wherever `like` stores such experts separately, in whichever layer."""
    views = {(split_indices(n)[0], view.gather(like).shape): (n, view) for n, view in find_experts(like).items()}
    result = dict(tensors)
    for name, tensor in tensors.items():
        if views and (found := views.get((split_indices(name)[0], tensor.shape))):
            old, new = found[0].rpartition(".")[0], name.rpartition(".")[0]
            result |= {new + stored.removeprefix(old): share(tensor) for stored, share in found[1].scatter(like)}
            del result[name]
    return result
