"""Making a model ready to be written as a DeepSpeed pipeline checkpoint."""

import os
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, pluralise
from weightsmith.naming.buffers import drop_stale_buffers
from weightsmith.naming.pipeline_layouts.entries import place_tensors
from weightsmith.naming.pipeline_layouts.schema import Layout, choose_layout, read_layout, with_layout
from weightsmith.naming.roles import find_roles
from weightsmith.operations.resizing import grow_vocabulary
from weightsmith.sidefiles import CONFIG
from weightsmith.tokenizer.editing import read_special_token, with_special_token
from weightsmith.tokenizer.vocabulary import read_vocabulary

MOST_TP = 100  # DeepSpeed sorts a layer's files as text, so it would mix up ranks with three digits
MOST_PP = 1000


def to_deepspeed(model: Checkpoint, pp: int, tp: int, chosen: str | os.PathLike[str] | None) -> Checkpoint:
    """Check the model against its layout. The tensors stay whole until the format lays the files out."""
    for flag, degree, most in (("pp", pp, MOST_PP), ("tp", tp, MOST_TP)):
        if not isinstance(degree, int) or not 1 <= degree <= most:
            raise WeightsmithError(f"`{flag}` must be a whole number from 1 to {most}, not {degree}.")
    if CONFIG not in model.files:
        raise WeightsmithError(f"{model.label} has no {CONFIG}, which a layout needs. Give `config=MODEL`.")
    layout = choose_layout(model) if chosen is None else read_layout(chosen)
    model = _with_pad_token(_with_every_token(drop_stale_buffers(model)))
    layers = len(place_tensors(model, layout, tp)) // tp
    model = model.with_note(f"{pluralise(layers, 'layer')} in the layout {layout.name}, for pp={pp} and tp={tp}")
    return replace(with_layout(_note_head(model, layout), layout, pp=pp, tp=tp), format="deepspeed")


def _with_every_token(model: Checkpoint) -> Checkpoint:
    vocabulary = read_vocabulary(model.files)
    return grow_vocabulary(model) if vocabulary and 0 < find_roles(model.tensors).rows < vocabulary.size else model


def _with_pad_token(model: Checkpoint) -> Checkpoint:
    """Pad with EOS in the tokenizer only: with a pad_token_id in the config, its embedding would not be trained."""
    if read_special_token(model.files, "pad_token") or not (eos := read_special_token(model.files, "eos_token")):
        return model
    model = replace(model, files=with_special_token(model.files, "pad_token", eos))
    return model.with_headline("the tokenizer had no pad token, so it now pads with its EOS token", [eos])


def _note_head(model: Checkpoint, layout: Layout) -> Checkpoint:
    for layer in layout.layers:
        for key, spec in layer.tensors.items():
            name = layer.prefix + (spec.name or [key])[0]
            if spec.tied_to and name not in model.tensors and spec.when_tied != "omitted":
                model = model.with_note(f"tied, so written as a copy of {spec.tied_to}", [name])
            elif spec.tied_to and name in model.tensors and spec.when_tied == "shared":
                text = "not tied, so the trainer must build it with LayerSpec; TiedLayerSpec would quietly lose it"
                model = model.with_warning(text, [name])
    return model
