"""What a ZeRO save lacks of the model that its config describes. The files do not list what was left out."""

from collections.abc import Mapping

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.naming.layers import split_indices
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.pipeline_layouts.entries import BLOCKS, list_entries
from weightsmith.naming.pipeline_layouts.schema import choose_layout
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import may_tie
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor

_PEFT = "base_model.model."
_BLOCK_COUNTS = ("num_hidden_groups", "num_hidden_layers", "n_layer", "n_layers", "num_layers")  # ALBERT shares blocks


def compare_with_config(model: Checkpoint) -> Checkpoint:
    tensors = without_wrappers(model).tensors
    shapes = _shapes(model, tensors)
    endings = tuple(f".{name}" for name in shapes)
    if wrapped := [name for name in tensors if name.startswith(_PEFT) or name.endswith(endings)]:
        text = "these are the names of a model inside a wrapper, such as PEFT's, which transformers does not load"
        return model.with_note(text, wrapped, warning=True)
    absent = [name for name in shapes if name not in tensors] if shapes else _absent_parts(model, tensors)
    misshapen = [name for name, tensor in tensors.items() if shapes.get(name, tensor.shape) != tensor.shape]
    text = "missing; was the save made with exclude_frozen_parameters, or under other names?"
    model = model.with_note(text, absent, warning=True)
    return model.with_note("not of the shape that the config gives; is it another model's?", misshapen, warning=True)


def _shapes(model: Checkpoint, tensors: Mapping[str, Tensor]) -> dict[str, Shape]:
    """What every model of this type has, if a layout tells. Reading ZeRO needs none, so having none is no fault."""
    has_head = not may_tie(model) and "CausalLM" in str(model.files.config.get("architectures") or "CausalLM")
    try:
        shapes = {
            name: shape
            for entry in list_entries(choose_layout(model), model)
            if not entry.spec.optional and (has_head or not entry.spec.tied_to)
            for name, shape in zip(entry.names, entry.shapes, strict=True)
        }
    except WeightsmithError:
        return {}
    bare = {(name.partition(".")[2] if name.count(".") > 1 else name): shape for name, shape in shapes.items()}
    return max(shapes, bare, key=lambda names: len(names.keys() & tensors.keys()))  # `AutoModel` has no prefix


def _absent_parts(model: Checkpoint, tensors: Mapping[str, Tensor]) -> list[str]:
    """The parts that people freeze whole, and that a model of any type has."""
    blocks = next(filter(None, map(model.files.setting, _BLOCK_COUNTS)), 0)
    numbers = {number for name in tensors for number in split_indices(name)[1]}
    expected = range(min(blocks, BLOCKS.most) if isinstance(blocks, int) else 0)
    lacks_embedding = model.files.setting("vocab_size") and not find_roles(tensors).embedding
    return ["the embedding"] * bool(lacks_embedding) + [f"block {i}" for i in expected if i not in numbers]
