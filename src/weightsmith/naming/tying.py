"""Tied tensors. Operations treat each name alone; `resolve_weight_tying` then ties or unties by the result.

A tie shows in two ways: equal nodes under two names (shared storage), or a head that is not stored at all.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.key_mapping import ConversionRule, load_rules, map_keys
from weightsmith.naming.roles import Roles, find_head_prefix, find_roles
from weightsmith.tensors.statistics import are_equal
from weightsmith.tensors.tensor import Tensor

TIE_SETTING = "tie_word_embeddings"
USUAL_HEAD = "lm_head.weight"

_GENERATING = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM")  # endings of classes with a head
# The language models that vLLM 0.35 computes logits for with the embedding, whatever the config says.
_VLLM_NEEDS_TIE = ("gemma2", "gemma3n_text", "cohere_compass_text")
_VLLM_IGNORES_HEAD = ("cohere", "cohere2", "cohere2_moe")
# Pairs that transformers ties, either of which a file may leave out. They are known without a config.
_ALIASES = (
    (re.compile(r"(en|de)coder\.embed_tokens\.weight$"), "shared.weight"),
    (re.compile(r"(?<=\.)decoder\.bias$"), "bias"),
    (re.compile(r"(?:(?<=predictions\.)|(?<=lm_head\.))bias$"), "decoder.bias"),
)


def may_tie(checkpoint: Checkpoint) -> bool:
    """Tell whether the config allows ties. transformers 4 left a true setting out, and 5 obeys the top level."""
    return checkpoint.files.config.get(TIE_SETTING) is True or checkpoint.files.setting(TIE_SETTING) is not False


@dataclass(eq=False)
class Ties:
    """Which of a checkpoint's names are one parameter once `model_class` has loaded it."""

    checkpoint: Checkpoint
    roles: Roles
    architecture: Architecture
    model_class: str | None

    @cached_property
    def head(self) -> str | None:
        """The stored head, unless it is auxiliary: apart from the embedding's model, and unknown to the class."""
        embedding, head = self.roles.embedding, self.roles.head
        if not (embedding and head) or embedding.startswith(find_head_prefix(head)):
            return head
        return head if any(head in group for group in self._list_declared()) else None

    @cached_property
    def groups(self) -> list[list[str]]:
        """The names that the class ties, stored or not. The first of each group is stored."""
        if not may_tie(self.checkpoint) and not self.checkpoint.files.config.get("is_encoder_decoder"):
            return []
        groups, embedding, head = list(self._list_declared()), self.roles.embedding, self.roles.head
        is_declared = any(embedding in group for group in groups)
        if embedding and self._generates and not is_declared and (head or not self.architecture.is_known):
            groups.append([embedding, head or USUAL_HEAD])
        return groups

    @cached_property
    def implied(self) -> dict[str, str]:
        """From each tied name that is not stored to the stored one that a loader fills it from."""
        return {name: group[0] for group in self.groups for name in group if name not in self.checkpoint.tensors}

    @property
    def implied_head(self) -> Tensor | None:
        """The embedding, if it would serve as the head of a model that needed one."""
        if self.roles.embedding and not self.roles.head and may_tie(self.checkpoint):
            return self.checkpoint.tensors[self.roles.embedding]
        return None

    @property
    def has_unknown_head(self) -> bool:
        """Whether the embedding is tied to a head whose name neither the files nor the table give."""
        is_grouped = any(self.roles.embedding in group for group in self.groups)
        return bool(self.implied_head) and self._generates and not is_grouped

    @cached_property
    def shared_storage(self) -> dict[Tensor, list[str]]:
        names: dict[Tensor, list[str]] = {}
        for name, tensor in self.checkpoint.tensors.items():
            names.setdefault(tensor, []).append(name)
        return names

    def find_partners(self, name: str) -> list[str]:
        """Find the names that are tied to this one. A loader ties stored tensors only if they are equal."""
        tensors, implied = self.checkpoint.tensors, self.implied
        others = (other for group in self.groups if name in group for other in group if other != name)
        return [n for n in others if are_equal(tensors[implied.get(name, name)], tensors[implied.get(n, n)])]

    def look_up(self, name: str, holder: "Ties") -> Tensor | None:
        """Find the tensor that serves here for a name that the model `holder` stores."""
        tensors, roles = self.checkpoint.tensors, self.roles
        if name in tensors:
            return tensors[name]
        if name == holder.head and (head := tensors[self.head] if self.head else self.implied_head):
            return head
        if name == holder.roles.embedding and roles.head and not roles.embedding and may_tie(self.checkpoint):
            return tensors[roles.head]
        aliases = (pattern.sub(other, name) for pattern, other in _ALIASES)
        twins = (*holder.shared_storage[holder.checkpoint.tensors[name]], *aliases, self.implied.get(name, name))
        return next((tensors[twin] for twin in twins if twin in tensors), None)

    @property
    def _generates(self) -> bool:
        generators = (self.architecture.classes.get(task) for task in ("CAUSAL_LM", "SEQ_2_SEQ_LM"))
        return self.model_class is None or self.model_class.endswith(_GENERATING) or self.model_class in generators

    def _list_declared(self) -> Iterator[list[str]]:
        """List the groups that transformers declares for the class, under the names that the files use."""
        members: dict[str, list[str]] = {}
        for name, source in self.architecture.ties(self.model_class).items():
            members.setdefault(source, [source]).append(name)
        rules = load_rules(self.architecture, self.architecture.rule_sets(None))
        mapping = map_keys([name for name in self.checkpoint.tensors if members and ".experts." not in name], rules)
        stored, prefix = {name: view.names[0] for name, view in mapping.items()}, f"{self.architecture.prefix}."
        is_bare = not any(name.startswith(prefix) for name in stored)
        for names in members.values():
            group = [name.removeprefix(prefix) if is_bare else name for name in names]
            if first := next((stored[name] for name in group if name in stored), None):
                others = (stored.get(name) or _name_as_saved(name, first, rules) for name in group)
                yield list(dict.fromkeys([first, *others]))


def _name_as_saved(name: str, neighbour: str, rules: Sequence[ConversionRule]) -> str:
    """Find the name that `save_pretrained` would give a parameter, which older releases of transformers need."""
    parts = neighbour.split(".")
    candidates = (".".join([*parts[:count], name]) for count in range(len(parts) - 1, 0, -1))
    return next((stored for stored in candidates if name in map_keys([stored], rules)), name)


def without_shared_head(checkpoint: Checkpoint) -> Checkpoint:
    """Drop a head that shares the embedding's storage, as `save_pretrained` does. Reads no values."""
    roles, tensors = find_roles(checkpoint.tensors), checkpoint.tensors
    if roles.head and roles.embedding and may_tie(checkpoint) and tensors[roles.head] == tensors[roles.embedding]:
        return _drop_head(checkpoint, roles.head)
    return checkpoint


def resolve_weight_tying(checkpoint: Checkpoint) -> Checkpoint:
    """Make the config agree with a stored head: drop it if it equals the embedding, and untie if it does not."""
    checkpoint = without_shared_head(checkpoint)
    roles = find_roles(checkpoint.tensors)
    if not (roles.head and roles.embedding and may_tie(checkpoint)):
        return checkpoint
    config, architecture = checkpoint.files.config, Architecture(checkpoint.files.config)
    ties = Ties(checkpoint, roles, architecture, architecture.model_class)
    if not ties.head and ties.implied:  # the stored head is auxiliary, and the real one is still tied
        return checkpoint
    if are_equal(checkpoint.tensors[roles.embedding], checkpoint.tensors[roles.head]):
        # Without the setting, whether a loader ties depends on the class; an equal copy suits both.
        return _drop_head(checkpoint, roles.head) if checkpoint.files.setting(TIE_SETTING) else checkpoint
    if config.get("is_encoder_decoder") or any(map(architecture.is_shared, checkpoint.tensors)):
        # The setting also scales T5's logits and ties encoders to decoders and Zamba's blocks, so it has to stay.
        text = "the head now differs from the embedding; transformers 5 loads it, but 4 would tie them again"
        return checkpoint.with_warning(text, [roles.head])
    untied = untie(replace(checkpoint, tensors=_with_both_biases(checkpoint.tensors, roles.head)))
    text = f"stored apart, with {TIE_SETTING} false, since it differs from the embedding"
    return untied.with_note(text, [roles.head])


def untie(checkpoint: Checkpoint) -> Checkpoint:
    """Turn the setting off, and warn if vLLM cannot run such a model with a head of its own."""
    untied = replace(checkpoint, files=checkpoint.files.with_setting(TIE_SETTING, False, everywhere=True))
    model_type = str(checkpoint.files.setting("model_type"))
    if model_type in _VLLM_NEEDS_TIE:
        problem = "will not load the result"
    elif model_type in _VLLM_IGNORES_HEAD:
        problem = "will refuse the result, or ignore its head"
    else:
        return untied
    return untied.with_warning(f"vLLM {problem}, since it always ties the head of {model_type}; transformers loads it")


def _with_both_biases(tensors: Mapping[str, Tensor], head: str) -> Mapping[str, Tensor]:
    """Store a masked-language head's bias under both of its names, which only the setting ties."""
    if not head.endswith((".predictions.decoder.weight", "lm_head.decoder.weight")):
        return tensors
    twins = (head.removesuffix("weight") + "bias", head.removesuffix("decoder.weight") + "bias")
    stored = next((tensors[name] for name in twins if name in tensors), None)
    return {**dict.fromkeys(twins, stored), **tensors} if stored else tensors


def _drop_head(checkpoint: Checkpoint, head: str) -> Checkpoint:
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if name != head}
    return replace(checkpoint, tensors=tensors).with_note("tied to the embedding, so stored once", [head])
