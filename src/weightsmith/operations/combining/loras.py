"""A PEFT adapter as plain LoRA: a pair of factors and a scale for each module, and the tensors that it saves whole."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.layers import is_numbered
from weightsmith.naming.peft import ROOT
from weightsmith.operations.adapters.dialects import RANK_MAJOR
from weightsmith.operations.adapters.peft.adapted_layer import MisfitError
from weightsmith.operations.adapters.peft.config import PeftConfig
from weightsmith.operations.adapters.peft.heads import USUAL_HEADS
from weightsmith.operations.adapters.peft.keys import Keys
from weightsmith.operations.adapters.peft.target_parameters import list_target_parameters
from weightsmith.operations.adapters.peft.tuners import compute_lora_scale
from weightsmith.operations.adapters.peft.unsloth import choose_expert_layout
from weightsmith.operations.extraction.factors import Pair, join_experts
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow, reshape

MERGE_INSTEAD = "Merge them into the base with `weightsmith merge-adapter`, which takes weights too."

_PARTS = "lora_A lora_B lora_embedding_A lora_embedding_B"
# With any other option the update may be no plain product of the factors.
_PLAIN_OPTIONS = (
    "r lora_alpha use_rslora rank_pattern alpha_pattern init_lora_weights target_parameters trainable_token_indices "
    "ensure_weight_tying lora_B_layout unsloth_fused_expert_lora"
)
_FACTOR_KEYS = {"lora": "lora_{}.weight", "lora_embedding": "lora_embedding_{}"}


class Site(NamedTuple):
    """Where one pair of factors is stored. Each targeted parameter of a module adds a wrapper."""

    module: str
    wrappers: int


class Layout(NamedTuple):
    """All about a site's factors but their rank. Adapters must agree on it."""

    kind: str
    outputs: int
    inputs: Shape  # with a convolution's kernel
    experts: int
    parameters: tuple[str, ...]  # those of the module that are targeted

    def store(self, site: Site, pairs: list[Pair]) -> dict[str, Tensor]:
        """Give the factors the keys and shapes that PEFT saves them under."""
        up, down = join_experts(pairs)
        rank, ones = down.shape[0], [1] * (len(self.inputs) - 1)
        key = f"{ROOT}{site.module}{'.base_layer' * site.wrappers}.{_FACTOR_KEYS[self.kind]}"
        return {
            key.replace("_{}", "_A"): reshape(down, (rank, *self.inputs)),
            key.replace("_{}", "_B"): reshape(up, (self.outputs, rank, *ones)),
        }


class Update(NamedTuple):
    layout: Layout
    scale: float
    pairs: list[Pair]  # one for each expert, or else one


class Lora:
    def __init__(self, adapter: Checkpoint, weight: float) -> None:
        self.adapter, self.weight = adapter.expect(Kind.ADAPTER), weight
        if adapter.format != "huggingface":
            raise self._make_error(f"it is in {adapter.format}'s format")
        self.config = config = PeftConfig(adapter)
        options = config.list_unknown(_PLAIN_OPTIONS.split())
        options = ["peft_type"] if config.get("peft_type", str, "").upper() != "LORA" else options
        if options := options + ["init_lora_weights"] * (config.start in ("pissa", "olora")):
            raise self._make_error("it has " + abridge(f"{key} {config.values.get(key)!r:.40}" for key in options))
        config.check(_PLAIN_OPTIONS.split())
        self.keys = Keys(adapter, _PARTS.split(), [*config.names("modules_to_save"), *USUAL_HEADS])
        self.updates: dict[Site, Update] = {}
        for module, wrappers in self.keys.layers.items():
            try:
                self.updates |= {Site(module, n): self._read_update(module, parts) for n, parts in wrappers.items()}
            except MisfitError as error:
                raise self._make_error(f"in {module}, {error}") from None
        if not self.updates:
            raise self._make_error("it has no lora_A and lora_B")

    @property
    def touches_embeddings(self) -> bool:
        """Whether it trains anything outside the layers, where ties and an embedding's scale matter."""
        return not all(map(is_numbered, (*self.keys.layers, *self.keys.copies, *self.keys.token_rows)))

    def _make_error(self, reason: str) -> WeightsmithError:
        return WeightsmithError(
            f"{self.adapter.label} is no plain LoRA, so it cannot be stacked: {reason}. {MERGE_INSTEAD}"
        )

    def _read_update(self, module: str, parts: Mapping[str, Tensor]) -> Update:
        kind = "lora_embedding" if "lora_embedding_A" in parts else "lora"
        if parts.keys() != {f"{kind}_A", f"{kind}_B"}:
            raise MisfitError(f"it has {abridge(parts)}")
        down, up = parts[f"{kind}_A"], parts[f"{kind}_B"]
        if len(down.shape) < 2 or not down.size or up.shape[1:] != (down.shape[0], *[1] * (len(down.shape) - 2)):
            raise MisfitError(f"the factors are {list(down.shape)} and {list(up.shape)}")
        parameters = list_target_parameters(self.config, module)
        rank = int(self.config.rank(parameters[0])) if parameters else down.shape[0]
        scales = {compute_lora_scale(self.config, name, rank) for name in parameters or [module]}
        experts, left_over = divmod(down.shape[0], rank)
        if len(scales) > 1 or left_over:
            raise MisfitError("the parameters differ in rank or alpha")
        for name in parameters if 1 not in (experts, rank) else ():
            order, _ = choose_expert_layout(self.adapter, self.config, name.rpartition(".")[2], None)
            if order != RANK_MAJOR:
                raise MisfitError(f"lora_B is {order}")
        outputs, inputs = up.shape[0], math.prod(down.shape[1:])
        ups, downs = reshape(up, (outputs, rank, experts)), reshape(down, (experts * rank, inputs))
        pairs = [
            (reshape(narrow(ups, 2, e, e + 1), (outputs, rank)), narrow(downs, 0, e * rank, (e + 1) * rank))
            for e in range(experts)
        ]
        return Update(Layout(kind, outputs, down.shape[1:], experts, tuple(parameters)), scales.pop(), pairs)
