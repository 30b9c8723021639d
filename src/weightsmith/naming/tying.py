"""Tied tensors. Operations treat each name alone; `resolve_weight_tying` then ties or unties by the result.

A tie shows in two ways: equal nodes under two names (shared storage), or a head that is not stored at all.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.roles import find_roles
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor

TIE_SETTING = "tie_word_embeddings"
USUAL_HEAD = "lm_head.weight"

# Pairs that transformers ties, either of which a checkpoint may leave out.
_ALIASES = (
    (re.compile(r"(en|de)coder\.embed_tokens\.weight$"), "shared.weight"),
    (re.compile(r"(?<=\.)decoder\.bias$"), "bias"),
    (re.compile(r"(?:(?<=predictions\.)|(?<=lm_head\.))bias$"), "decoder.bias"),
)


def may_tie(checkpoint: Checkpoint) -> bool:
    """transformers 4 left the setting out when it was true. 5 obeys the top level, whatever a section says."""
    return checkpoint.files.config.get(TIE_SETTING) is True or checkpoint.files.setting(TIE_SETTING) is not False


class Ties:
    """Finds what a loader would put under a name that the checkpoint does not store."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.roles = find_roles(checkpoint.tensors)

    @cached_property
    def _sharers(self) -> dict[Tensor, list[str]]:
        sharers: dict[Tensor, list[str]] = {}
        for name, tensor in self.checkpoint.tensors.items():
            sharers.setdefault(tensor, []).append(name)
        return sharers

    @property
    def implied_head(self) -> Tensor | None:
        if self.roles.embedding and not self.roles.head and may_tie(self.checkpoint):
            return self.checkpoint.tensors[self.roles.embedding]
        return None

    def stand_in(self, name: str, holder: "Ties") -> Tensor | None:
        """The tensor that serves here for `name`, which `holder` stores."""
        tensors, roles = self.checkpoint.tensors, self.roles
        if name == holder.roles.head:
            return self.implied_head
        if name == holder.roles.embedding and roles.head and not roles.embedding and may_tie(self.checkpoint):
            return tensors[roles.head]
        aliases = (pattern.sub(other, name) for pattern, other in _ALIASES)
        twins = (*holder._sharers[holder.checkpoint.tensors[name]], *aliases)
        return next((tensors[twin] for twin in twins if twin in tensors), None)


def without_shared_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop a head that shares the embedding's storage, as `save_pretrained` does. Reads no values."""
    roles, tensors = find_roles(checkpoint.tensors), checkpoint.tensors
    if roles.head and roles.embedding and may_tie(checkpoint) and tensors[roles.head] == tensors[roles.embedding]:
        return _without(checkpoint, roles.head)
    return checkpoint


def resolve_weight_tying(checkpoint: Checkpoint) -> Checkpoint:
    """Make the config agree with a stored head: drop it if it equals the embedding, and untie if it does not."""
    checkpoint = without_shared_head(checkpoint)
    roles = find_roles(checkpoint.tensors)
    if not (roles.head and roles.embedding and may_tie(checkpoint)):
        return checkpoint
    if are_equal(checkpoint.tensors[roles.embedding], checkpoint.tensors[roles.head]):
        # Without the setting, whether a loader ties depends on the class; an equal copy suits both.
        return _without(checkpoint, roles.head) if checkpoint.files.setting(TIE_SETTING) else checkpoint
    config = checkpoint.files.config
    if config.get("is_encoder_decoder") or any(map(Architecture(config).is_shared, checkpoint.tensors)):
        # The setting also scales T5's logits and ties encoders to decoders and Zamba's blocks, so it has to stay.
        text = "the head now differs from the embedding; transformers 5 loads it, but 4 would tie them again"
        return checkpoint.with_note(text, [roles.head], warning=True)
    files = checkpoint.files.with_setting(TIE_SETTING, False, everywhere=True)
    untied = replace(checkpoint, tensors=_with_both_biases(checkpoint.tensors, roles.head), files=files)
    return untied.with_note(
        f"stored apart, with {TIE_SETTING} false, since it differs from the embedding", [roles.head]
    )


def _with_both_biases(tensors: Mapping[str, Tensor], head: str) -> Mapping[str, Tensor]:
    """The setting also ties the bias of a masked-language head to a twin, which an untied model has to store."""
    if not head.endswith((".predictions.decoder.weight", "lm_head.decoder.weight")):
        return tensors
    twins = (head.removesuffix("weight") + "bias", head.removesuffix("decoder.weight") + "bias")
    stored = next((tensors[name] for name in twins if name in tensors), None)
    return {**dict.fromkeys(twins, stored), **tensors} if stored else tensors


def _without(checkpoint: Checkpoint, head: str) -> Checkpoint:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != head}
    return replace(checkpoint, tensors=tensors).with_note("tied to the embedding, so stored once", [head])
