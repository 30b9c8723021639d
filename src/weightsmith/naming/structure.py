"""The description of a model that every command works from."""

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.experts import find_orientations
from weightsmith.naming.key_mapping import KeyMapping, list_key_mappings, may_store_transposed
from weightsmith.naming.layers import TEXT, find_part, find_position
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import Ties
from weightsmith.tensors.tensor import Tensor

LAYER_COUNTS = ("num_hidden_layers", "n_layer", "num_layers", "n_layers", "depth", "encoder_layers")  # config keys
_BEFORE_LAYERS = re.compile(r"embed(?!_out)|emb_|\b(wte|wpe|shared|conv\d|cls_token|project_in|ln_pre|pre_\w*no?rm)\b")


class Structure:
    """A model's embedding and head, ties, parameters, parts and stacks of layers, from its headers and config.

    `model_class` is the class of transformers that will load it, if that is not the one in its config.
    """

    def __init__(self, checkpoint: Checkpoint, model_class: str | None = None) -> None:
        self.checkpoint, self.tensors, self.files = checkpoint, checkpoint.tensors, checkpoint.files
        self.architecture, self.roles = Architecture(self.files.config), find_roles(self.tensors)
        self.ties = Ties(checkpoint, self.roles, self.architecture, model_class or self.architecture.model_class)

    @cached_property
    def loaded_tensors(self) -> dict[str, Tensor]:
        """The stored tensors, and those that a loader fills in through ties."""
        return {**self.tensors, **{name: self.tensors[source] for name, source in self.ties.implied.items()}}

    @cached_property
    def parameters(self) -> KeyMapping:
        """The parameters that transformers makes of `loaded_tensors`: renamed, and with experts fused."""
        views = next(list_key_mappings(self.loaded_tensors, self.architecture, None))
        is_transposed = find_orientations(self.tensors) if may_store_transposed(self.architecture) else {}
        return {n: replace(v, exchanged=(1, 2)) if is_transposed.get(v.names[0]) else v for n, v in views.items()}

    @cached_property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(map(find_part, self.tensors)))

    @cached_property
    def stacks(self) -> dict[str, dict[int, list[str]]]:
        """The rest of each name, by stack and layer. The largest stack comes first."""
        stacks: dict[str, dict[int, list[str]]] = {}
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if position := find_position(name):
                stacks.setdefault(position.stack, {}).setdefault(position.layer, []).append(position.rest)
                sizes[position.stack] += tensor.size
        return {stack: stacks[stack] for stack, _ in sizes.most_common()}

    def find_main_stack(self, part: str = TEXT) -> str | None:
        return next((stack for stack in self.stacks if find_part(f"{stack}.") == part), None)

    @cached_property
    def depths(self) -> dict[str, int]:
        """The number of layers in each stack. Those past the config's count predict further tokens, and are not in."""
        depths = {stack: max(layers) + 1 for stack, layers in self.stacks.items()}
        stack, stated = self.find_main_stack(), self.files.setting(LAYER_COUNTS[0])
        if stack and isinstance(stated, int) and not self.files.config.get("is_encoder_decoder"):
            depths[stack] = min(depths[stack], stated)
        return depths

    def runs_before_layers(self, name: str) -> bool:
        return name != self.roles.head and bool(_BEFORE_LAYERS.search(name))
