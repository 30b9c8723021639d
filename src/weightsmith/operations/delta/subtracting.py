"""Making an additive delta: `target - base`, row by row, in a folder that looks like the target's."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, refuse
from weightsmith.kernels.dtypes import DType
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.matching import match_names
from weightsmith.naming.tying import Ties, resolve_weight_tying
from weightsmith.operations.arithmetic.columns import columns_of
from weightsmith.operations.delta import name_base
from weightsmith.operations.delta.hashes import HASHES, DeltaHashes
from weightsmith.operations.delta.rows import by_position, fits
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.stored import zeros
from weightsmith.tensors.sums import Change, WeightedSum
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import cast, round_to
from weightsmith.tokenizer.vocabulary import read_vocabulary


def make(base: Checkpoint, target: Checkpoint, dtype: DType | None = None) -> Checkpoint:
    target, base = resolve_weight_tying(target), match_names(base, target)
    own, theirs = Ties(target), Ties(base)
    axes = {**theirs.roles.token_axes, **own.roles.token_axes}
    tensors: dict[str, Tensor] = {}
    originals: dict[str, Tensor] = {}
    dtypes: dict[str, DType] = {}
    whole, removed, problems = [], [], []
    columns = columns_of([own, theirs])
    for name, (tuned, original) in columns.items():
        if tuned is None:
            removed.append(name)
            continue
        dtypes[name] = tuned.dtype
        nothing = zeros(tuned.dtype, tuned.shape)  # FastChat adds every tensor, buffers and integers too
        if original is None:
            tensors[name] = tuned
            whole.append(name)
        elif is_stale_buffer(name, tuned):
            tensors[name] = nothing
        elif not fits(tuned, original, axes.get(name)):
            problems.append(f"{name} has shape {list(tuned.shape)} against {list(original.shape)}")
        elif tuned.is_float and original.is_float:
            originals[name] = round_to(original, original.dtype)  # as it is hashed, were it computed or dequantised
            tensors[name] = by_position(tuned, originals[name], axes.get(name), _difference)
        elif tuned.dtype == original.dtype and are_equal(tuned, original):
            tensors[name], originals[name] = nothing, original
        else:
            problems.append(f"{name} is not floating-point and has changed")
        if dtype is not None and name in tensors and tuned.is_float and not is_stale_buffer(name, tuned):
            tensors[name] = cast(tensors[name], dtype)
    if problems:
        refuse([f"An additive delta cannot express this: {abridge(problems)}. Use `format='exact'`."])
    if not originals:
        raise WeightsmithError(f"{target.label} shares no tensor with {base.label}. Was it tuned from another model?")

    delta = resolve_weight_tying(replace(target, tensors=tensors, kind=Kind.DELTA, baseline=None))
    # Hashing is a pass of its own, and the last bit of a computed target can depend on the tile and the device.
    unsteady = {name for name, (tuned, _) in columns.items() if tuned and tuned.computed}
    hashed = {name: None if name in unsteady else tensor for name, tensor in delta.tensors.items()}
    known = {
        "whole_tensors": whole,
        "whole_rows": list(range(theirs.roles.rows, own.roles.rows)),
        "rows_by_position": _tokens_differ(theirs, own),
    }
    delta = (
        replace(delta, metadata={**known, HASHES: DeltaHashes(name_base(base), originals, hashed, dtypes)})
        .with_note("differences are rounded, so applying them does not restore every bit; --format exact does")
        .with_note(f"not in {base.name}, so whole in the delta", whole)
        .with_note(f"only in {base.name}, so left out", removed)
    )
    if whole or own.roles.rows != theirs.roles.rows:
        delta = delta.with_note("FastChat's script cannot apply a delta with new tensors or rows", warning=True)
    elif Ties(delta).implied_head or theirs.implied_head:
        text = "FastChat's script adds twice to tied embeddings, so this delta needs `weightsmith delta apply`"
        delta = delta.with_note(text, warning=True)
    parameters = {"format": "additive", "dtype": None if dtype is None else dtype.name}
    return delta.with_step("delta make", parameters, {"target": target, "base": base})


def _difference(tuned: Tensor, original: Tensor) -> Tensor:
    return WeightedSum(tuned.dtype, tuned.shape, None, (Change(1.0, tuned, original),))


def _tokens_differ(base: Ties, target: Ties) -> bool:
    """Whether a row was subtracted from another token's. `calc`, which matches rows by token, cannot undo that."""
    theirs, own = read_vocabulary(base.checkpoint.files), read_vocabulary(target.checkpoint.files)
    if theirs is None or own is None or theirs is own:
        return False
    rows = range(min(base.roles.rows, target.roles.rows))
    return any(theirs.find(id, own) != id for id in rows if id in own.tokens or id in theirs.tokens)
