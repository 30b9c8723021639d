"""What the weights that were saved around an adapter mean for the base that it is merged into."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.embedded_adapters import Separated
from weightsmith.kernels.dtypes import have_same_bits
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.peft import ADAPTER_CONFIG, ROOT
from weightsmith.naming.structure import Structure
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor

_START = "init_lora_weights"


def fit_to_base(save: Separated, base: Checkpoint) -> Checkpoint:
    """Return the adapter, with the tensors that were trained beside it if `base` is the one that it had."""
    adapter, own = save.adapter, save.base
    if own is None:
        return adapter
    if own.history is base.history:
        return _starting_from_its_base(adapter)
    adapter = replace(adapter, notes=(*own.notes, *adapter.notes))
    structure = Structure(base)
    loaded = structure.loaded_tensors
    theirs = loaded | {n: view.gather(loaded) for n, view in structure.parameters.items() if not view.unsupported}
    shared = [name for name in own.tensors if name in theirs]
    if sum(_start_alike(own.tensors[name], theirs[name]) for name in shared) <= len(shared) / 2:
        text = (
            f"the weights saved with {adapter.name} are not those of {base.name}, so only the adapter was taken; "
            "for the model as it was trained, give --config in place of --base"
        )
        return adapter.with_warning(text, own.tensors)
    changed = {
        name: tensor
        for name, tensor in own.tensors.items()
        if not (is_stale_buffer(name, tensor) or _are_alike(tensor, theirs.get(name)))
    }
    # Training changes no matrix under an adapter, so there the base may well be another than the user thinks.
    matrices = [name for name, tensor in changed.items() if name in save.frozen and len(tensor.shape) > 1]
    tensors = {**{ROOT + name: tensor for name, tensor in changed.items()}, **adapter.tensors}
    return (
        replace(_starting_from_its_base(adapter), tensors=tensors)
        .with_note(f"the same in {adapter.name} as in the base", (name for name in own.tensors if name not in changed))
        .with_note(f"trained beside the adapter, so taken from {adapter.name}", sorted(changed.keys() - matrices))
        .with_warning(f"training started from other values than in {base.name}, so taken from {adapter.name}", matrices)
    )


def _starting_from_its_base(adapter: Checkpoint) -> Checkpoint:
    """PiSSA, LoftQ and the like have changed the saved weights already, so they must not be changed again."""
    if not adapter.files.json(ADAPTER_CONFIG).get(_START):
        return adapter
    return replace(adapter, files=adapter.files.patch(ADAPTER_CONFIG, {_START: True}))


def _are_alike(saved: Tensor, original: Tensor | None) -> bool:
    """Compare in the dtype of the saved tensor, to which training rounded the original."""
    return original is not None and are_equal(saved, original)


def _start_alike(saved: Tensor, original: Tensor) -> bool:
    if saved.shape != original.shape or not saved.size:
        return False
    tile = next(saved.tiles())
    return have_same_bits(saved.read(tile), original.read(tile, saved.dtype))
