"""Saves without a pipeline. ZeRO spreads the float32 master weights over the ranks' optimizer files."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.formats.containers.contents import are_counts
from weightsmith.formats.containers.pickles import Opaque
from weightsmith.formats.deepspeed import saves
from weightsmith.formats.trainers import with_rows_stated
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.limits import RANKS
from weightsmith.naming.peft import holds_adapter, holds_base, is_adapter_tensor
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, concatenate, narrow, reshape

States = Mapping[Any, Any]
Named = Iterator[tuple[str, Tensor]]


def read(save: saves.Save) -> Checkpoint:
    try:
        return _read(save)
    except (LookupError, TypeError, ValueError, AttributeError):
        raise WeightsmithError(
            f"The files in {save.label} do not fit together as a ZeRO checkpoint. Are they from different saves?"
        ) from None


def _read(save: saves.Save) -> Checkpoint:
    is_stage_3 = any(match["data"] for match in save.match(saves.MODEL_STATES))
    (model,) = _load_all(save, [_name_stage_3_file(0) if is_stage_3 else saves.name_rank_file(0)])
    _check_whole_model(save, model)
    tensors = {name: tensor for name, tensor in model["module"].items() if isinstance(tensor, Tensor)}
    shared = dict(model.get("shared_params") or {})
    # Excluding a frozen tensor removes only its first name, so a tied embedding lives on in the head.
    tensors |= {twin: tensors[name] for name, twin in shared.items() if name in tensors and twin not in tensors}
    if not is_stage_3 and not save.match(saves.OPTIMIZER_STATES):
        text = "the save has no optimizer files, so these are the weights in the training dtype, not the masters"
        return _to_checkpoint(save, tensors, model, {}).with_warning(text, None if model.get("param_shapes") else [])
    optimizers = _load_optimizers(save, model)
    if is_stage_3:
        models = [model, *_load_all(save, [_name_stage_3_file(rank) for rank in range(1, len(optimizers))])]
        masters = dict(_join_stage_3_masters(model["param_shapes"], optimizers))
        frozen = dict(_join_stage_3_frozen(models))
        aliases = {}
    else:
        masters = dict(_join_stage_2_masters(model["param_shapes"], optimizers))
        frozen = dict(model.get("frozen_param_fragments") or {})
        sharers = {tensors[name]: name for name in masters if name in tensors}  # old releases list no shared ones
        aliases = {name: sharers[tensor] for name, tensor in tensors.items() if tensor in sharers}
    buffers = {name: tensors[name] for name in model.get("buffer_names") or () if name in tensors}
    tensors |= {name: cast(tensor, FLOAT32) for name, tensor in buffers.items() if tensor.is_float} | frozen | masters
    aliases |= shared
    tensors |= {name: tensors[twin] for name, twin in aliases.items() if twin in tensors and name not in masters}
    known = masters.keys() | frozen.keys() | buffers.keys()
    empty = [name for name, tensor in tensors.items() if not tensor.size and name not in known]
    if empty and (not _is_adapter(tensors) or any(map(is_adapter_tensor, empty))):
        raise WeightsmithError(
            f"{save.label} has only ZeRO-3's empty placeholders for {abridge(empty)}. "
            "Either they were left out by exclude_frozen_parameters, or the optimizer was not given them."
        )
    kept = [name for name in tensors if name not in masters and name not in buffers and name not in aliases]
    checkpoint = _to_checkpoint(save, tensors, model, optimizers[0])
    checkpoint = checkpoint.with_note(f"ZeRO master weights joined from {pluralise(len(optimizers), 'rank')}")
    return checkpoint.with_note("frozen, so kept as they were stored", (n for n in kept if n in checkpoint.tensors))


def _to_checkpoint(save: saves.Save, tensors: Mapping[str, Tensor], model: States, optimizer: States) -> Checkpoint:
    if not all(isinstance(name, str) and isinstance(tensor, Tensor) for name, tensor in tensors.items()):
        raise TypeError
    if _is_adapter(tensors):
        return _to_adapter(save, tensors, model)
    checkpoint = with_rows_stated(save.to_checkpoint(tensors))
    if _read_stage(model, optimizer) in (2, 3) and model.get("frozen_param_shapes", {}) is None:  # always so below 2
        text = "the save was made with exclude_frozen_parameters, so it lacks any tensor that was frozen"
        return checkpoint.with_warning(text)
    return checkpoint


def _is_adapter(tensors: Mapping[str, Tensor]) -> bool:
    return holds_adapter(tensors) and not holds_base(tensors)


def _to_adapter(save: saves.Save, tensors: Mapping[str, Tensor], model: States) -> Checkpoint:
    """Keep what was trained. Excluding the frozen tensors leaves those behind that had a second name."""
    trained = {name for shapes in model.get("param_shapes") or () for name in shapes}
    kept = {*trained, *(model.get("buffer_names") or ())}
    frozen = [name for name in tensors if trained and name not in kept and not is_adapter_tensor(name)]
    adapter = save.to_checkpoint(tensors)
    adapter = replace(adapter, tensors={name: t for name, t in adapter.tensors.items() if name not in frozen})
    return adapter.with_note("frozen, so no part of the adapter", frozen)


def _read_stage(model: States, optimizer: States) -> Any:
    """Read the ZeRO stage from the job's config, which may be a mere path, or else from the optimizer's state."""
    config, stage = model.get("ds_config"), optimizer.get("zero_stage")
    if isinstance(config, dict) and isinstance(settings := config.get("zero_optimization"), dict):
        stage = settings.get("stage", stage)
    return stage.arguments[0] if isinstance(stage, Opaque) else stage  # an enum


def _name_stage_3_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{saves.name_rank_file(0)}"


def _load_all(save: saves.Save, names: list[str]) -> list[dict[Any, Any]]:
    save.require(names)
    return [save.load(name) for name in names]


def _check_whole_model(save: saves.Save, model: States) -> None:
    if model.get("module") is None:
        raise WeightsmithError(f"{save.label} is a pipeline checkpoint without its layer_*-model_states.pt files.")
    degree = max(saves.read_count(model, "mp_world_size", save.label), saves.read_tp(model, save.label))
    has_other_ranks = any(int(match["rank"]) for match in save.match(saves.MODEL_STATES))
    if degree > 1 or has_other_ranks or model.get("ds_autoep_layers") or model.get("autoep_layers"):
        raise WeightsmithError(
            f"{save.label} was saved with tensor or expert parallelism and no pipeline, which weightsmith does not "
            "read. Use the trainer's own export."
        )


def _load_optimizers(save: saves.Save, model: States) -> list[States]:
    found = save.match(saves.OPTIMIZER_STATES)
    stated = save.load(found[0][0])["optimizer_state_dict"]["partition_count"] if found else model["dp_world_size"]
    ranks = max(stated) if isinstance(stated, list) else stated
    RANKS.check(ranks, save.label)
    prefix = (found and found[0]["prefix"]) or ""
    names = [f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(ranks)]
    if stale := sorted({match[0] for match in found} - set(names)):
        raise WeightsmithError(
            f"{save.label} was saved by {pluralise(ranks, 'rank')}, but also has {abridge(stale)}. "
            "Remove the files of the older save."
        )
    return [states["optimizer_state_dict"] for states in _load_all(save, names)]


def _join_stage_2_masters(groups: list[States], optimizers: list[States]) -> Named:
    """Join the masters of stages 1 and 2, which lay a group's tensors end to end and give each rank a stretch."""
    partitions = zip(*(states["single_partition_of_fp32_groups"] for states in optimizers), strict=True)
    paddings = optimizers[0].get("param_alignment_paddings") or [[0] * len(shapes) for shapes in groups]
    for shapes, stretches, gaps in zip(groups, partitions, paddings, strict=True):
        flat, offset = _join_flat(stretches), 0
        for (name, shape), gap in zip(shapes.items(), gaps, strict=True):
            yield name, _take_start(narrow(flat, 0, offset, flat.size), shape)
            offset += math.prod(shape) + gap
        if abs(flat.size - offset) >= 2 * len(optimizers):  # DeepSpeed aligns a group to twice the ranks
            raise ValueError


def _join_stage_3_masters(groups: list[States], optimizers: list[States]) -> Named:
    """Join the masters of stage 3, which gives each rank an equal share of every tensor."""
    flats, offset = [_join_flat(states["fp32_flat_groups"]) for states in optimizers], 0
    for name, shape in (item for shapes in groups for item in shapes.items()):
        share = -(-math.prod(shape) // len(flats))
        yield name, _take_start(_join_flat([narrow(flat, 0, offset, offset + share) for flat in flats]), shape)
        offset += share
    if any(flat.size != offset for flat in flats):
        raise ValueError


def _join_stage_3_frozen(models: list[dict[Any, Any]]) -> Named:
    for name, shape in (models[0].get("frozen_param_shapes") or {}).items():
        yield name, _take_start(_join_flat([model["frozen_param_fragments"][name] for model in models]), shape)


def _join_flat(parts: Any) -> Tensor:
    return concatenate([reshape(part, [part.size]) for part in parts])


def _take_start(flat: Tensor, shape: Shape) -> Tensor:
    """Take a tensor of this shape from the start of `flat`."""
    if not are_counts(shape) or math.prod(shape) > flat.size:
        raise ValueError
    return reshape(narrow(flat, 0, 0, math.prod(shape)), shape)
