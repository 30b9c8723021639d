"""Making an additive delta: `target - base`, row by row, in a folder that looks like the target's."""

from dataclasses import replace

from weightsmith.alignment.fates import Fates
from weightsmith.alignment.line_up import LineUp
from weightsmith.alignment.row_map import RowMap, combine_by_position
from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import DType
from weightsmith.naming.buffers import cast_weights, is_stale_buffer
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import resolve_weight_tying
from weightsmith.operations.delta import OF_A_DELTA, name_base
from weightsmith.operations.delta.hashes import DeltaHashes
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, WeightedSum
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import round_to
from weightsmith.tokenizer.vocabulary import read_vocabulary


def make(base: Checkpoint, target: Checkpoint, dtype: DType | None = None) -> Checkpoint:
    line_up, fates = LineUp([resolve_weight_tying(target), base]), Fates()
    (target, target_rows), (base, base_rows) = ((model.checkpoint, model.roles.rows) for model in line_up.models)
    cannot = "An additive delta cannot express this"
    tensors: dict[str, Tensor] = {}
    originals: dict[str, Tensor] = {}
    whole = []
    for name, column in line_up.columns.items():
        tuned, original = column.tensors
        if tuned is None:
            fates.record(f"only in {base.name}, so left out", name)
        elif name not in target.tensors and name != line_up.models[1].ties.head:
            continue  # the base's name for a tensor that the target stores under another
        elif original is None:
            fates.record(f"not in {base.name}, so whole in the delta", name)
            tensors[name] = tuned
            whole.append(name)
        elif is_stale_buffer(name, tuned):
            tensors[name] = zeros(tuned.dtype, tuned.shape)  # FastChat adds every tensor, buffers and integers too
        elif not column.shapes_agree:
            fates.reject(cannot, f"{name} has shape {list(tuned.shape)} against {list(original.shape)}")
        elif tuned.is_float and original.is_float:
            originals[name] = round_to(original, original.dtype)  # as it is hashed, were it computed or dequantised
            tensors[name] = combine_by_position(_subtract, tuned, originals[name], column.token_axis)
        elif tuned.dtype == original.dtype and are_equal(tuned, original):
            tensors[name], originals[name] = zeros(tuned.dtype, tuned.shape), original
        else:
            fates.reject(cannot, f"{name} is not floating-point and has changed")
    delta = fates.close(target, "Use `format='exact'`.")
    if not originals:
        raise WeightsmithError(f"{target.label} shares no tensor with {base.label}. Was it tuned from another model?")
    target_dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
    delta = replace(delta, tensors=tensors if dtype is None else cast_weights(tensors, dtype), kind=Kind.DELTA)
    delta = resolve_weight_tying(delta)
    # Hashing is a pass of its own, and the last bit of a computed target can depend on the tile and the device.
    hashed = {name: None if line_up.columns[name].present[0].computed else t for name, t in delta.tensors.items()}
    hashes = DeltaHashes(name_base(base), originals, hashed, target_dtypes)
    info = DeltaInfo(whole, list(range(base_rows, target_rows)), _are_tokens_moved(*line_up.models), hashes=hashes)
    text = "differences are rounded, so applying them does not restore every bit; --format exact does"
    delta = replace(delta, delta=info, pipeline=None).with_note(text)
    if whole or target_rows != base_rows:
        delta = delta.with_warning("FastChat's script cannot apply a delta with new tensors or rows")
    elif Structure(delta).ties.implied_head or line_up.models[1].ties.implied_head:
        text = "FastChat's script adds twice to tied embeddings, so this delta needs `weightsmith delta apply`"
        delta = delta.with_warning(text)
    parameters = {"format": "additive", "dtype": None if dtype is None else dtype.name}
    return delta.with_step("delta make", parameters, {"target": target, "base": base}, OF_A_DELTA)


def _subtract(tuned: Tensor, original: Tensor) -> Tensor:
    return WeightedSum(tuned.dtype, tuned.shape, None, (Change(1.0, tuned, original),))


def _are_tokens_moved(target: Structure, base: Structure) -> bool:
    """Tell whether a row was subtracted from another token's, which `calc`, matching by token, cannot undo."""
    shared = min(base.roles.rows, target.roles.rows)
    rows = RowMap.by_token(read_vocabulary(base.files), read_vocabulary(target.files), shared, shared)
    return bool((rows.moved | ~rows.present).any())
