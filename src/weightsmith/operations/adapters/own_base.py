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
    probe = next((name for name in own.tensors if name in save.frozen and name in theirs and ".0." in name), None)
    if not probe or not _start_alike(own.tensors[probe], theirs[probe]):
        text = (
            f"the weights saved with {adapter.name} are not those of {base.name}, so only the adapter was taken; "
            "for the model as it was trained, give --config in place of --base"
        )
        return adapter.with_warning(text, own.tensors)
    adapter = _starting_from_its_base(adapter)
    trained = {
        name: tensor
        for name, tensor in own.tensors.items()
        if name not in save.frozen and not is_stale_buffer(name, tensor) and not _are_alike(tensor, theirs.get(name))
    }
    tensors = {**{ROOT + name: tensor for name, tensor in trained.items()}, **adapter.tensors}
    return (
        replace(adapter, tensors=tensors)
        .with_note(f"the same in {adapter.name} as in the base", (name for name in own.tensors if name not in trained))
        .with_note(f"trained beside the adapter, so taken from {adapter.name}", trained)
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
    if saved.shape != original.shape:
        return False
    tile = next(saved.tiles())
    return have_same_bits(saved.read(tile), original.read(tile, saved.dtype))
