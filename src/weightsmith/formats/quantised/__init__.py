"""Quantised weights. Arithmetic on their codes would be nonsense, so they are dequantised as they are read.

Each scheme is a module with `find_weights`, which says which stored tensors make up a weight. See `weights.py`.
"""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.quantised import eight_bit, four_bit, gptq, microscaling, mlx, packed_integers
from weightsmith.formats.quantised.declarations import (
    check_is_known,
    find_folding,
    list_declarations,
    read_declaration,
    without_declarations,
)
from weightsmith.formats.quantised.weights import USE_16_BITS, Declaration, QuantisedWeight
from weightsmith.formats.record import fingerprint
from weightsmith.history import FOLDED, Note
from weightsmith.kernels.dtypes import FLOAT8
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.tensor import Tensor

_BY_METHOD = {"gptq": (gptq,), "awq": (gptq,), "MLX": (mlx,)}
_BY_TENSORS = (four_bit, eight_bit, microscaling, packed_integers)  # these need no declaration to be found
_TELLTALES = {".qweight": "GPTQ or AWQ", ".SCB": "bitsandbytes int8", ".weight_packed": "compressed-tensors"}
_REPLACE_LAYERS = ("gptq", "awq", "bitsandbytes")


def find_weights(model: Declaration) -> dict[str, QuantisedWeight]:
    check_is_known(model)
    weights = {
        w.name: w for scheme in _BY_METHOD.get(model.method or "", _BY_TENSORS) for w in scheme.find_weights(model)
    }
    # In memory a quantised layer is always [outputs, inputs], also where the plain model's is the other way round.
    turned = Architecture(model.checkpoint.files.config).transposed_layers if weights else ()
    replaced = (name for name, w in weights.items() if model.method in _REPLACE_LAYERS or "bitsandbytes" in w.scheme)
    return weights | {name: weights[name].transposed() for name in replaced if name.split(".")[-2:][0] in turned}


def dequantise(checkpoint: Checkpoint) -> Checkpoint:
    model = read_declaration(checkpoint)
    weights = find_weights(model)
    owners = {part: weight for weight in weights.values() for part in weight.parts}
    tensors: dict[str, Tensor] = {}
    for name, tensor in checkpoint.tensors.items():
        tensors |= {owners[name].name: owners[name].values} if name in owners else {name: tensor}
    _check_no_codes_are_left(model, tensors, has_weights=bool(weights))
    checkpoint = _note_folding(checkpoint, model)
    for name in (unscaled := eight_bit.list_unscaled_codes(tensors)):
        codes, complaint = tensors[name], _describe_unknown_scales(checkpoint, "FP8", [name])
        tensors[name] = eight_bit.UnscaledCodes(codes.dtype, codes.shape, codes, complaint)
    if not (model.method or weights):
        return replace(checkpoint, tensors=tensors) if unscaled else checkpoint
    for name in (unused := eight_bit.list_activation_scales(tensors, weights) if weights else []):
        del tensors[name]
    notes = list_notes(checkpoint, weights, unused)
    files = without_declarations(checkpoint.files)
    plain = replace(checkpoint, tensors=tensors, files=files, notes=(*checkpoint.notes, *notes), verbatim=False)
    if model.method == "gptq":
        return gptq.drop_spare_biases(plain)
    return mlx.undo_layouts(plain) if model.method == "MLX" else plain


def list_notes(stored: Checkpoint, weights: dict[str, QuantisedWeight], unused: list[str]) -> list[Note]:
    consumed = [part for weight in weights.values() for part in weight.parts if part not in weights]
    notes = (
        Note(f"dequantised in {stored.name}", tuple(weights)),
        Note(f"used up in dequantising {stored.name}", tuple(consumed)),
        Note(f"scales of activations or of the KV cache in {stored.name}, so dropped", tuple(unused)),
        Note(f"declared that {stored.name} is quantised, so dropped", tuple(list_declarations(stored.files))),
    )
    return [note for note in notes if note.names]


def _check_no_codes_are_left(model: Declaration, tensors: dict[str, Tensor], has_weights: bool) -> None:
    """A declaration with plain weights is only stale, but any matrix of integers may then be an unknown layout."""
    for name, tensor in tensors.items():
        is_weight = name.endswith((".weight", "_blocks")) or (len(tensor.shape) > 1 and not has_weights)
        are_codes = tensor.dtype in FLOAT8 or (
            is_weight and tensor.dtype.kind in "iu" and not is_stale_buffer(name, tensor)
        )
        telltale = _TELLTALES.get(name[name.rfind(".") :])
        if telltale or (model.method and are_codes):
            scheme = telltale if model.method in (None, "bitsandbytes") and telltale else model.method
            raise WeightsmithError(_describe_unknown_scales(model.checkpoint, scheme, [name]))


def _describe_unknown_scales(checkpoint: Checkpoint, scheme: object, names: list[str]) -> str:
    return (
        f"{checkpoint.label} is quantised with {scheme}, but has no scales that weightsmith knows for "
        f"{abridge(names)}. {USE_16_BITS}"
    )


def _note_folding(checkpoint: Checkpoint, model: Declaration) -> Checkpoint:
    """Mark weights that are in a basis of their own. The mark outlives dequantising, through the record."""
    origin = checkpoint.history.first_origin
    notes = notes if isinstance(notes := origin.record.get("notes"), list) else []
    if recorded := [note.get("names") for note in notes if isinstance(note, dict) and note.get("text") == FOLDED]:
        return checkpoint.with_note(
            FOLDED, [str(name) for names in recorded if isinstance(names, list) for name in names]
        )
    method = find_folding(model)
    return checkpoint.with_note(FOLDED, [f"{method}, {fingerprint(origin, SERIAL)[:8]}"] if method else [])
