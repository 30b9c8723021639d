"""Writing a result in the scheme that its base came in. What the job did not change keeps its bytes."""

from collections.abc import Mapping
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.survival import LOW_SURVIVAL, measure_survival
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import to_plain_utf8
from weightsmith.formats.quantised import eight_bit, find_weights, list_notes
from weightsmith.formats.quantised.declarations import FILES, KEYS, read_declaration
from weightsmith.formats.quantised.four_bit import is_four_bit
from weightsmith.formats.quantised.modules import SKIP_LISTS, group_fused, name_modules, with_skipped
from weightsmith.formats.quantised.weights import Declaration, QuantisedWeight
from weightsmith.history import list_origins
from weightsmith.naming.layers import find_position
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.structure import Structure
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tensors.graph import Node, walk
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape, without_casts

MOST_SAMPLED = 4  # weights of a set that is quantised together
_WAY_OUT = "Leave `quantize` out to write 16 bits, or give `quantize='fp8'`."


def keep_scheme(result: Checkpoint) -> Checkpoint:
    base, weights = _find_base(result)
    stored = base.checkpoint
    _check_same_layers(result, stored, weights)
    changed = dict.fromkeys(name for name, w in weights.items() if not _is_untouched(result.tensors[name], w))
    if unknown := [name for name in changed if not ((scaled := weights[name].scaled) and scaled.can_encode)]:
        scheme = weights[unknown[0]].scheme
        raise WeightsmithError(
            f"weightsmith cannot encode {abridge(unknown)} as {scheme} in the way of {stored.label}. {_WAY_OUT}"
        )
    shares = _measure(result, weights, set(changed))
    lost = [name for name, share in shares.items() if share < LOW_SURVIVAL]
    encoded = {name: share for name, share in shares.items() if share >= LOW_SURVIVAL and name in changed}
    if lost and base.method not in SKIP_LISTS:
        raise WeightsmithError(
            f"Only about {min(shares.values()):.0%} of the update would survive in {abridge(lost)}, since the weights "
            f"fall back to their {weights[lost[0]].scheme} codes, and this scheme cannot leave them in 16 bits. "
            f"{_WAY_OUT} Then the result can be quantised afresh."
        )
    tensors, plain = dict(result.tensors), {name.rpartition(".")[0] for name in lost}
    for name in (name for name in weights if shares.get(name, 1) >= LOW_SURVIVAL):
        new = weights[name].encode(tensors[name]) if name in encoded else {}
        del tensors[name]
        tensors |= {
            part: reshape(new[part], old.shape) if part in new else old
            for part, old in _list_parts(stored, weights[name])
        }
    owned = {part for weight in weights.values() for part in weight.parts}
    unused = eight_bit.list_activation_scales(
        [*(name for name in stored.tensors if name not in owned), *weights], weights
    )
    tensors |= {name: stored.tensors[name] for name in unused if name.rpartition(".")[0] not in plain}
    files = _with_declarations(result.files, stored.files)
    files = with_skipped(files, str(base.method), name_modules(lost, Structure(result))) if lost else files
    outdated = {note.text for note in list_notes(stored, weights, unused)}
    kept = replace(result, tensors=tensors, files=files, notes=tuple(n for n in result.notes if n.text not in outdated))
    least, most = min(encoded.values(), default=0), max((shares[name] for name in lost), default=0)
    return (
        kept.with_note(
            f"quantised again as in {stored.name}, with {least:.0%} of the update surviving or more", encoded
        )
        .with_headline(f"left in 16 bits, since at most {most:.0%} of the update would survive quantising", lost)
        .with_note(
            "scales of layers that are now in 16 bits, so dropped", (name for name in unused if name not in tensors)
        )
    )


def _is_untouched(tensor: Tensor, weight: QuantisedWeight) -> bool:
    tensor = without_casts(tensor)
    return tensor == weight.values or (is_four_bit(tensor) and _list_stored(tensor) == _list_stored(weight.values))


def _list_stored(tensor: Node) -> list[Node]:
    """These tell two 4-bit weights apart, whose scales are statistics and so never compare equal."""
    return [node for node in walk(tensor, lambda node: node.inputs) if node.is_stored]


def _list_parts(stored: Checkpoint, weight: QuantisedWeight) -> list[tuple[str, Tensor]]:
    return [(part, stored.tensors[part]) for part in weight.parts]


def _find_base(result: Checkpoint) -> tuple[Declaration, dict[str, QuantisedWeight]]:
    """Find the first input that is quantised, as it is stored."""
    for origin in list_origins(result.history):
        files = to_plain_utf8(SideFiles(origin.side_files_by_name))
        base = read_declaration(without_wrappers(Checkpoint(origin.name, origin.tensors, files, origin)))
        if base.method == "MLX" or origin.format == "gguf":
            raise WeightsmithError(f"weightsmith cannot write a folder in the scheme of {origin.name}. {_WAY_OUT}")
        if base.method and (weights := find_weights(base)):
            return base, weights
    raise WeightsmithError(
        "`quantize='keep'` needs a quantised folder among the inputs, and there is none. Leave it out."
    )


def _check_same_layers(result: Checkpoint, stored: Checkpoint, weights: Mapping[str, QuantisedWeight]) -> None:
    odd = [
        name
        for name, w in weights.items()
        if name not in result.tensors or result.tensors[name].shape != w.values.shape
    ]
    matrices = (name for name, tensor in result.tensors.items() if len(tensor.shape) > 1 and find_position(name))
    if odd := odd + [name for name in matrices if name not in weights and name not in stored.tensors]:
        raise WeightsmithError(
            f"The result's layers are not those of {stored.label}, as {abridge(odd)} show. {_WAY_OUT}"
        )


def _measure(result: Checkpoint, weights: Mapping[str, QuantisedWeight], changed: set[str]) -> dict[str, float]:
    """Give the share of the update that survives, for each weight of the sets that have one."""
    shares: dict[str, float] = {}
    for names in group_fused(weights):
        moved = [name for name in names if name in changed]
        sample = ((weights[name], result.tensors[name]) for name in moved[:: max(1, len(moved) // MOST_SAMPLED)])
        share = measure_survival((weight.values, tensor, weight.requantise(tensor)) for weight, tensor in sample)
        if share is None and not all(are_equal(weights[name].values, result.tensors[name]) for name in moved):
            share = 0  # the update lies outside the samples, so nothing is known of it
        shares |= {} if share is None else dict.fromkeys(names, share)
    return shares


def _with_declarations(files: SideFiles, stored: SideFiles) -> SideFiles:
    for key in KEYS:
        if key in stored.config:
            files = files.patch(CONFIG, {key: stored.config[key]})
        if key in stored.text_config and stored.text_config is not stored.config:
            files = files.with_setting(key, stored.text_config[key], everywhere=key in stored.config)
    return files.with_files({name: stored[name] for name in FILES if name in stored})
