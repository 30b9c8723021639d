"""Renaming and transposing. Both libraries order the rotary dimensions alike, so nothing is permuted."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.naming.buffers import drop_stale_buffers
from weightsmith.naming.matching import rename_tensors
from weightsmith.naming.paddle import TYING_TYPES, is_tied, select_fused, with_fused
from weightsmith.naming.pipeline_layouts.entries import list_entries
from weightsmith.naming.pipeline_layouts.schema import read_layout
from weightsmith.naming.tying import TIE_SETTING, USUAL_HEAD
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import transpose

BODY = "model."  # PaddleNLP has the model's type here
EMBEDDING = f"{BODY}embed_tokens.weight"


def from_paddle(model: Checkpoint) -> Checkpoint:
    model = with_fused(model.with_note("fused layers split", sorted(select_fused(model.tensors))), ())
    model = _transpose_linear(_with_prefix(model, f"{model.files.config['model_type']}.", BODY))
    tensors, tied = dict(model.tensors), bool(is_tied(model))
    if (head := tensors.get(USUAL_HEAD)) and EMBEDDING in tensors and len(head.shape) == 2:
        tied &= head.shape == tensors[EMBEDDING].shape
        tensors[USUAL_HEAD] = head if tied else transpose(head)
    return _check_complete(replace(model, tensors=tensors), tied)


def to_paddle(model: Checkpoint) -> Checkpoint:
    kind = model.files.config["model_type"]
    tied = USUAL_HEAD not in model.tensors and model.files.setting(TIE_SETTING) is True
    model = _check_complete(model, tied)
    head = model.tensors[EMBEDDING if tied else USUAL_HEAD]
    if tied and kind not in TYING_TYPES:
        tied = False
        model = model.with_note(f"stored apart, since PaddleNLP does not tie the head of a {kind} model", [USUAL_HEAD])
    elif tied:
        model = model.with_note("tied, but written as a copy of the embedding for PaddleNLP", [USUAL_HEAD])
    tensors = {**model.tensors, USUAL_HEAD: head if tied else transpose(head)}
    model = replace(model, tensors=tensors, files=model.files.with_setting(TIE_SETTING, tied))
    return _with_prefix(_transpose_linear(model), BODY, f"{kind}.")


def _with_prefix(model: Checkpoint, old: str, new: str) -> Checkpoint:
    if strays := [name for name in model.tensors if name.startswith(new)]:
        raise WeightsmithError(
            f"{model.label} has names from the other library, so their layout is in doubt: {abridge(strays)}."
        )
    names = {name: new + name.removeprefix(old) for name in model.tensors if name.startswith(old)}
    return rename_tensors(model, names, f'"{old}" renamed to "{new}"')


def _transpose_linear(model: Checkpoint) -> Checkpoint:
    def turned(name: str, tensor: Tensor) -> Tensor:
        return transpose(tensor) if name.endswith("_proj.weight") and len(tensor.shape) == 2 else tensor

    return replace(model, tensors={name: turned(name, tensor) for name, tensor in model.tensors.items()})


def _check_complete(model: Checkpoint, tied: bool) -> Checkpoint:
    """Refuse a model, in transformers' layout, unless it has just the tensors that both libraries expect."""
    model = drop_stale_buffers(model)
    tensors, shapes = model.tensors, _list_shapes(model)
    faults = {
        "has tensors that the other library has no place for": [name for name in tensors if name not in shapes],
        "lacks tensors": [name for name in shapes if name not in tensors and not (tied and name == USUAL_HEAD)],
        f"has tensors whose shapes contradict its {CONFIG}": [
            name for name, tensor in tensors.items() if tensor.shape != shapes.get(name, tensor.shape)
        ],
    }
    refuse(
        f"{model.label} {fault}: {abridge(names)}. Only a whole, plain causal language model can be converted."
        for fault, names in faults.items()
        if names
    )
    return replace(model, files=model.files.with_setting(TIE_SETTING, tied))


def _list_shapes(model: Checkpoint) -> dict[str, Shape]:
    """List the tensors that both libraries expect: those of a Llama, and for Qwen2 three biases in each layer."""
    biases = ("q_proj.bias", "k_proj.bias", "v_proj.bias") if model.files.config["model_type"] == "qwen2" else ()
    entries = list_entries(read_layout("llama"), model)
    return {entry.names[0]: entry.shape for entry in entries if not entry.spec.optional or entry.key.endswith(biases)}
