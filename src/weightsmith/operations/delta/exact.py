"""Making and applying exact deltas. Both work on tensors and side files as they are stored."""

from collections.abc import Iterator
from dataclasses import replace

from weightsmith.alignment.line_up import LineUp
from weightsmith.checkpoint import Checkpoint, DeltaInfo, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.roles import find_roles
from weightsmith.operations.delta import OF_A_DELTA, describe_wrong_base, name_base
from weightsmith.tensors.boxes import Grid
from weightsmith.tensors.chunks import CHUNK
from weightsmith.tensors.exact_delta import BaseTensor, Difference, ExactDelta, Restored
from weightsmith.tensors.tensor import Tensor


def make(base: Checkpoint, target: Checkpoint, chunk_elements: int = CHUNK) -> Checkpoint:
    if target.format == "gguf":
        raise WeightsmithError(
            f"An exact delta restores a folder, and {target.label} is a GGUF file. Make the delta from the model that "
            "it was converted from, or give `format='additive'`."
        )
    references = dict(_match_base_tensors(base, target))
    if not references:
        raise WeightsmithError(f"{target.label} shares no tensor with {base.label}. Was it tuned from another model?")
    by_node: dict[Tensor, Difference] = {}  # tensors that share their storage are stored once
    for name, tensor in target.tensors.items():
        reference, grid = references.get(name), Grid(tensor.shape, chunk_elements)
        original = reference and base.tensors[reference.name]
        by_node.setdefault(tensor, Difference(tensor.dtype, tensor.shape, grid, reference, tensor, original))
    tensors = {name: by_node[tensor] for name, tensor in target.tensors.items()}
    info = DeltaInfo(base=name_base(base), layout="paddle" if target.format == "paddle" else "huggingface")
    delta = Checkpoint(target.label, tensors, target.files, target.history, Kind.EXACT_DELTA, "delta", info)
    delta = _note_unmatched(replace(delta, verbatim=True), base, delta)
    return delta.with_step("delta make", {"format": "exact"}, {"target": target, "base": base}, OF_A_DELTA)


def _match_base_tensors(base: Checkpoint, target: Checkpoint) -> Iterator[tuple[str, BaseTensor]]:
    """Find the stored tensor of the base that each of the target's starts from. A poor match would only cost space."""
    line_up = LineUp([without_wrappers(target), without_wrappers(base)], only_compared=True)
    # A head that shares the embedding's storage goes by the embedding's name, which every container keeps.
    names = {tensor: name for name, tensor in sorted(base.tensors.items(), reverse=True)}
    if embedding := find_roles(base.tensors).embedding:
        names[base.tensors[embedding]] = embedding
    for (name, tensor), plain in zip(target.tensors.items(), line_up.primary.tensors, strict=True):
        if (original := line_up.columns[plain].tensors[1]) and original in names:
            reference = BaseTensor(names[original], original.dtype, original.shape)
            if reference.can_predict(tensor.dtype, tensor.shape):
                yield name, reference


def apply(base: Checkpoint, delta: Checkpoint) -> Checkpoint:
    deltas, info = _require_deltas(delta), delta.delta or DeltaInfo()
    wanted = str(info.base)
    missing, unlike = [], []
    for name, dtype, shape in dict.fromkeys(tensor.reference for tensor in deltas.values() if tensor.reference):
        if (found := base.tensors.get(name)) is None:
            missing.append(name)
        elif (found.dtype, found.shape) != (dtype, shape):
            unlike.append(f"{name} is {found.dtype} {list(found.shape)} instead of {dtype} {list(shape)}")
    if missing or unlike:
        problems = filter(None, (missing and f"it lacks {abridge(missing)}", abridge(unlike, 2)))
        raise WeightsmithError(describe_wrong_base(base, delta, wanted, "; ".join(map(str, problems))))

    def restore(name: str, tensor: ExactDelta) -> Restored:
        source = tensor.reference.name if tensor.reference else name
        return Restored(
            tensor.dtype,
            tensor.shape,
            tensor.grid,
            tensor,
            tensor.reference and base.tensors[source],
            describe_wrong_base(base, delta, wanted, f"{source} has other values"),
            describe_wrong_base(base, delta, wanted, f"{source} already has the values that the delta would give it"),
            f"{delta.label} is damaged: {name} does not come out as it went in. Download or make it again.",
        )

    by_node = {tensor: restore(name, tensor) for name, tensor in reversed(deltas.items())}
    tensors = {name: by_node[tensor] for name, tensor in deltas.items()}
    result = replace(delta, tensors=tensors, kind=Kind.WEIGHTS, format=str(info.layout), delta=None, notes=())
    result = result.with_note("the base and the result are checked against the delta's hashes as they are read")
    result = _note_unmatched(result.with_note(f"side files from {delta.name}", delta.files), base, delta)
    return result.with_step("delta apply", {"format": "exact"}, {"delta": delta, "base": base}, OF_A_DELTA)


def _require_deltas(delta: Checkpoint) -> dict[str, ExactDelta]:
    deltas = {name: tensor for name, tensor in delta.tensors.items() if isinstance(tensor, ExactDelta)}
    if len(deltas) < len(delta.tensors):  # only its weightsmith.json says so
        raise WeightsmithError(f"{delta.label} is recorded as an exact delta, but holds a model's files. Remove them.")
    return deltas


def _note_unmatched(result: Checkpoint, base: Checkpoint, delta: Checkpoint) -> Checkpoint:
    deltas = _require_deltas(delta)
    references = {name: tensor.reference for name, tensor in deltas.items() if tensor.reference}
    used = {reference.name for reference in references.values()} | deltas.keys()
    resized = (name for name, reference in references.items() if reference.shape != deltas[name].shape)
    return (
        result.with_note(f"not in {base.name}, so whole in the delta", sorted(deltas.keys() - references.keys()))
        .with_note(f"of another size than in {base.name}", resized)
        .with_note(f"only in {base.name}, so left out", sorted(base.tensors.keys() - used))
    )
