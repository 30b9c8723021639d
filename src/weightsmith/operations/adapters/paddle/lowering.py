"""Finding each of the adapter's tensors its place in the base."""

import re
from collections.abc import Mapping
from dataclasses import replace

from weightsmith.alignment.line_up import Column
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.history import Note
from weightsmith.naming.matching import rename_tensors
from weightsmith.naming.paddle import fuse_like, is_tied, select_fused, with_fused
from weightsmith.naming.roles import find_roles
from weightsmith.operations.adapters.dialects import AdapterOptions
from weightsmith.operations.adapters.edits import Edit, Patch, make_zero_alpha_warning
from weightsmith.operations.adapters.paddle.adapted_layer import PaddleLayer, merge_layer
from weightsmith.operations.adapters.paddle.base import QUANTISATION, check_is_its_base, read_four_bit_type
from weightsmith.operations.adapters.paddle.config import read_config
from weightsmith.tensors.sums import Change
from weightsmith.tensors.tensor import Tensor

_FACTOR = re.compile(r"(?P<module>.+)\.(?P<method>lora|vera)_(?P<letters>[A-Za-z]+)")


def lower(adapter: Checkpoint, base: Checkpoint, options: AdapterOptions) -> Patch:
    check_is_its_base(base, adapter)
    config = read_config(adapter)
    for old, new in options.rename.items():
        adapter = rename_tensors(adapter, {name: name.replace(old, new) for name in adapter.tensors}, "renamed")
    factors: dict[str, dict[str, Tensor]] = {}
    trained: dict[str, Tensor] = {}
    for name, tensor in adapter.tensors.items():
        if (match := _FACTOR.fullmatch(name)) and match["method"] == config.method:
            factors.setdefault(f"{match['module']}.weight", {})[match["letters"]] = tensor
        else:
            trained[name] = tensor
    model = fuse_like(base, adapter.tensors)
    _check_places(adapter, model, factors, trained)
    kind = read_four_bit_type(base)
    if not kind and (trained_kind := read_four_bit_type(adapter)):
        raise WeightsmithError(
            f"{adapter.label} was trained on the base in {trained_kind}, and the first adapter was not. Give "
            f"`qlora={trained_kind!r}` to round the base for all of them, or remove {QUANTISATION} from its config."
        )
    layers = {
        name: PaddleLayer(name, adapter.label, base.label, model.tensors[name], parts, trained.get(name), config, kind)
        for name, parts in factors.items()
    }
    _check_layers(adapter, layers, trained)
    edits = {name: Edit(tensor) for name, tensor in trained.items()}
    edits |= {name: merge_layer(layer) for name, layer in layers.items()}
    notes = [Note(f"replaced by what {adapter.name} trained", tuple(trained))] if trained else []
    if config.pissa:
        notes.append(Note(f"PiSSA's start recomputed by SVD, at rank {config.rank}", tuple(layers)))
    if not config.scale:
        modules = (name.removesuffix(".weight") for name in layers)
        notes.append(make_zero_alpha_warning(adapter.name, f"{config.method}_alpha", modules))
    settings = {QUANTISATION: None} if kind else {}
    return Patch(_restore_layout(base, model, _with_tied_twin(base, edits)), settings=settings, notes=notes)


def _check_places(
    adapter: Checkpoint, model: Checkpoint, factors: Mapping[str, object], trained: Mapping[str, Tensor]
) -> None:
    token_axes = find_roles(model.tensors).token_axes

    def fits(name: str, tensor: Tensor) -> bool:
        return Column(name, [model.tensors[name], tensor], token_axes.get(name)).shapes_agree

    faults = {
        "match nothing in": [name for name in (*factors, *trained) if name not in model.tensors],
        "have other shapes in": [n for n, tensor in trained.items() if n in model.tensors and not fits(n, tensor)],
        "are not linear layers in": [n for n in factors if n in model.tensors and len(model.tensors[n].shape) != 2],
    }
    refuse(
        f"{adapter.label} has tensors that {fault} {model.label}: {abridge(names)}. Was it trained on another model?"
        for fault, names in faults.items()
        if names
    )


def _check_layers(adapter: Checkpoint, layers: Mapping[str, PaddleLayer], trained: Mapping[str, Tensor]) -> None:
    faults: dict[str, list[str]] = {}
    for name, layer in layers.items():
        if fault := layer.fault:
            faults.setdefault(fault, []).append(name.removesuffix(".weight"))
    refuse(f"{adapter.label}, at {abridge(names, 2)}: {fault}" for fault, names in faults.items())
    if not trained and all(layer.is_idle for layer in layers.values()):
        raise WeightsmithError(
            f"{adapter.label} changes nothing. Without pissa_init, vera_B starts at zero, and it was left frozen, "
            "so training had no effect. Train with pissa_init."
        )


def _with_tied_twin(base: Checkpoint, edits: dict[str, Edit]) -> dict[str, Edit]:
    """Apply an edit of the embedding or the head to both where they are tied."""
    roles = find_roles(base.tensors)
    if not (is_tied(base) and roles.embedding and roles.head):
        return edits
    edit = edits.get(roles.head) or edits.get(roles.embedding)
    return edits | {roles.embedding: edit, roles.head: edit} if edit else edits


def _restore_layout(base: Checkpoint, model: Checkpoint, edits: dict[str, Edit]) -> dict[str, Edit]:
    """Move the edits from `model`, which is the base fused as this adapter has it, back to the base's tensors."""
    regrouped = {name: edit.result for name, edit in edits.items() if name not in base.tensors}
    before = with_fused(model, select_fused(base.tensors)).tensors
    after = with_fused(replace(model, tensors={**model.tensors, **regrouped}), select_fused(base.tensors)).tensors
    moved = {
        name: Edit(original, (Change(1.0, after[name], original),))
        for name, original in base.tensors.items()
        if name not in model.tensors and after[name] != before[name]
    }
    return {name: edit for name, edit in edits.items() if name not in regrouped} | moved
