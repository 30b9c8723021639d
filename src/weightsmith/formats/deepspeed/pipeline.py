"""From the layers of a pipeline save back to the model's own tensors."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, pluralise, refuse
from weightsmith.formats.deepspeed.layer_files import Layers, read_layers
from weightsmith.formats.deepspeed.saves import Save, name_rank_file
from weightsmith.formats.record import RECORD, check_record, read_metadata
from weightsmith.formats.trainers import with_rows_stated
from weightsmith.kernels.dtypes import have_same_bits
from weightsmith.naming.pipeline_layouts import schema
from weightsmith.naming.pipeline_layouts.entries import PipelineEntry, check_divisible, find_missing, list_entries
from weightsmith.naming.tying import TIE_SETTING, may_tie, untie
from weightsmith.sidefiles import CONFIG
from weightsmith.storage.local import LocalFile, open_local_file
from weightsmith.tensors.replicas import require_equal, require_replicas
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow
from weightsmith.tokenizer.vocabulary import read_vocabulary

Filled = Mapping[PipelineEntry, list[Tensor]]


def read(save: Save) -> Checkpoint:
    layers = read_layers(save)
    model = save.to_checkpoint({f"{layer}.{key}": shards[0] for (layer, key), shards in layers.shards.items()})
    layout, tp, has_config = _choose_layout(save, model, layers), len(layers.ranks), CONFIG in model.files
    entries = list_entries(layout, model, None if has_config else _count_blocks(layers, layout))
    filled = _fill_entries(save, model, layout, entries, layers)
    if has_config:
        check_divisible(filled, tp, model.label)
        _check_shapes(model, layout, filled, tp)
    tensors = {
        name: tensor
        for entry, shards in filled.items()
        for name, tensor in zip(entry.names, _join_shards(save, layers, entry, shards), strict=True)
    }
    model = schema.with_layout(replace(model, tensors=tensors), layout)
    model = (
        model.with_note(f"read a pipeline checkpoint in the layout {layout.name}, with tp={tp}")
        .with_note("dropped, as stale derived buffers or not tensors", layers.dropped)
        .with_warning("missing from the save, though the weights are whole", layers.absent_metadata)
    )
    for entry in filled:
        model = _resolve_tie(save, layers, model, entry)
    if has_config:
        return _without_padding(model, [entry for entry in filled if entry.spec.pad], tp)
    return model.with_warning(f"with no {CONFIG}, shapes are unchecked and padding stays; give --config MODEL")


def _choose_layout(save: Save, model: Checkpoint, layers: Layers) -> schema.Layout:
    if save.request.layout is not None:
        return schema.read_layout(save.request.layout)
    config = model.files.get(CONFIG)
    beside = Path(config.path).with_name(RECORD) if isinstance(config, LocalFile) else None
    if not model.pipeline and beside and beside.is_file():
        # A config brings its layout along, since the built-in one may accept the same shards and join them wrongly.
        model = replace(model, pipeline=read_metadata(check_record(open_local_file(beside).json(), str(beside)))[1])
    if CONFIG in model.files or model.pipeline:
        return schema.choose_layout(model)
    if layout := next((layout for layout in schema.read_built_in_layouts() if _count_blocks(layers, layout)), None):
        return layout
    raise WeightsmithError(f"{save.label} has the keys of no built-in layout. Give `layout=FILE` and `config=MODEL`.")


def _count_blocks(layers: Layers, layout: schema.Layout) -> int:
    """Count how many layers have the keys of the layout's block."""
    specs = (item for layer in layout.layers if layer.is_block for item in layer.tensors.items())
    needed = [(key, *spec.formerly) for key, spec in specs if not spec.optional]
    return sum(all(any((index, key) in layers.shards for key in keys) for keys in needed) for index in layers.indices)


def _fill_entries(
    save: Save, model: Checkpoint, layout: schema.Layout, entries: list[PipelineEntry], layers: Layers
) -> Filled:
    left, filled = dict(layers.shards), {}
    for entry in entries:
        if key := next((key for key in (entry.key, *entry.spec.formerly) if (entry.layer, key) in left), None):
            filled[entry] = left.pop((entry.layer, key))
    tied = {entry for entry in entries if entry.spec.tied_to and entry.spec.when_tied != "copied" and may_tie(model)}
    empty = [entry for entry in find_missing(entries, filled) if entry not in tied]
    unfiled = [entry for entry in empty if entry.layer not in layers.indices and not layers.is_sequential]
    problems = {
        "lacks files": list(dict.fromkeys(name for entry in unfiled for name in layers.files(entry.layer))),
        "lacks tensors": [f"{entry.key} in layer {entry.layer}" for entry in empty if entry not in unfiled],
        "has tensors with no place": [f"{key} in layer {layer}" for layer, key in left],
    }
    if lines := [f"{save.label} {problem}: {abridge(names)}." for problem, names in problems.items() if names]:
        refuse([*lines, f"It was read in the layout {layout.name}. If no file is lost, check `config` and `layout`."])
    return filled


def _check_shapes(model: Checkpoint, layout: schema.Layout, filled: Filled, tp: int) -> None:
    wrong = []
    for entry, shards in filled.items():
        axis, needed = entry.spec.split, entry.shape
        shape = tuple(length * tp if index == axis else length for index, length in enumerate(shards[0].shape))
        unpadded = tuple(min(n, needed[i]) if entry.spec.pad and i == axis else n for i, n in enumerate(shape))
        if unpadded != needed:
            wrong.append(f"{' + '.join(entry.names)} is {list(shape)} instead of {list(needed)}")
    if wrong:
        raise WeightsmithError(
            f"Joined from {pluralise(tp, 'rank')} in the layout {layout.name}, {model.label} has other shapes than its "
            f"{CONFIG} gives: {abridge(wrong)}. Either the config is another model's, or the files of a last rank "
            f"(layer_*-model_{tp:02}-model_states.pt, or {name_rank_file(tp)} if there are no layer files) are missing."
        )


def _join_shards(save: Save, layers: Layers, entry: PipelineEntry, shards: list[Tensor]) -> list[Tensor]:
    if entry.spec.split is not None or len(shards) == 1 or entry.is_summed:
        if entry.spec.split is not None and entry.spec.split >= len(shards[0].shape):
            raise WeightsmithError(f"In {save.label}, {entry.key} in layer {entry.layer} has too few axes.")
        return entry.join(shards)
    return [require_replicas(list(zip(layers.files(entry.layer), shards, strict=True)), entry.key, save.label)]


def _resolve_tie(save: Save, layers: Layers, model: Checkpoint, entry: PipelineEntry) -> Checkpoint:
    """Keep one of two tied copies, or untie them if the trainer may have trained them apart."""
    name, twin, is_shared = entry.names[0], entry.spec.tied_to, entry.spec.when_tied == "shared"
    setting = model.files.setting(TIE_SETTING)
    if twin is None or twin not in model.tensors or not (is_shared if setting is None else setting):
        return model
    tensors = dict(model.tensors)
    copy, original = tensors.pop(name), tensors[twin]
    probe = next(copy.tiles())  # training changes nearly every value, and `require_equal` checks the rest
    if not is_shared and not have_same_bits(copy.read(probe), original.read(probe)):
        return untie(model).with_warning(f"trained apart from {twin}, so {TIE_SETTING} is now false", [name])
    complaint = (
        f"In {save.label}, {name} ({abridge(layers.files(entry.layer))}) differs from {twin}, to which it is tied. "
        f"If they were trained apart, set {TIE_SETTING} to false in {CONFIG}."
    )
    tensors[twin] = require_equal(original, copy, complaint)
    return replace(model, tensors=tensors).with_note("tied to the embedding, so stored once", [name])


def _without_padding(model: Checkpoint, entries: list[PipelineEntry], tp: int) -> Checkpoint:
    """Cut the rows that the layout's padding explains, but never one that has a token."""
    axes = {entry.names[0]: entry.spec.split or 0 for entry in entries if entry.names[0] in model.tensors}
    lengths = {model.tensors[name].shape[axis] for name, axis in axes.items()}
    if len(lengths) > 1:
        raise WeightsmithError(f"{model.label} has vocabularies of different sizes in {abridge(axes)}.")
    if not lengths or (stored := lengths.pop()) == (stated := entries[0].shape[entries[0].spec.split or 0]):
        return model
    rows = stored
    if stored == entries[0].pad(stated, tp):
        vocabulary = read_vocabulary(model.files)
        rows = min(stored, max(stated, vocabulary.size if vocabulary else 0))
    tensors = {name: narrow(model.tensors[name], axis, 0, rows) for name, axis in axes.items()}
    model = with_rows_stated(replace(model, tensors={**model.tensors, **tensors}), rows)
    return model.with_note(f"{pluralise(stored - rows, 'row')} of padding removed", axes if rows < stored else [])
