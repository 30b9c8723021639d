"""Which of the base's tensors are one parameter in memory, and the names of those that it does not store."""

from collections import defaultdict

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.architectures import Architecture
from weightsmith.naming.key_mapping import load_rules, map_keys
from weightsmith.naming.roles import find_roles
from weightsmith.naming.tying import USUAL_HEAD, may_tie
from weightsmith.tensors.statistics import are_equal

_GENERATES = ("CausalLM", "LMHeadModel", "ConditionalGeneration", "MaskedLM")


class Tying:
    def __init__(self, base: Checkpoint, architecture: Architecture, model_class: str | None) -> None:
        self.base, self.roles = base, find_roles(base.tensors)
        self.implied: dict[str, str] = {}  # from a name that is not stored to the one that serves for it
        self.groups: list[list[str]] = []
        self.head_is_unknown = False
        if not may_tie(base) and not base.files.config.get("is_encoder_decoder"):
            return
        self._rules = load_rules(architecture, architecture.rule_sets(None))
        members: dict[str, list[str]] = defaultdict(list)
        for name, source in architecture.ties(model_class).items():
            members[source].append(name)
        if members:
            spelling = map_keys([name for name in base.tensors if ".experts." not in name], self._rules)
            stored = {name: slot.names[0] for name, slot in spelling.items()}
            has_prefix = any(name.startswith(f"{architecture.prefix}.") for name in stored)
            for source, names in members.items():
                group = [
                    name.removeprefix("" if has_prefix else f"{architecture.prefix}.") for name in (source, *names)
                ]
                if home := next((stored[name] for name in group if name in stored), None):
                    self._add([stored.get(name) or self._on_disk(name, home) for name in group], home)
        generators = (architecture.classes.get(task) for task in ("CAUSAL_LM", "SEQ_2_SEQ_LM"))
        generates = model_class is None or model_class.endswith(_GENERATES) or model_class in generators
        embedding = self.roles.embedding
        if embedding and generates and not any(embedding in group for group in self.groups):
            if self.roles.head or not architecture.is_known:
                self._add([embedding, self.roles.head or USUAL_HEAD], embedding)
            else:
                self.head_is_unknown = may_tie(base)

    def _add(self, group: list[str], home: str) -> None:
        self.groups.append(group)
        self.implied |= {name: home for name in group if name not in self.base.tensors}

    def _on_disk(self, name: str, neighbour: str) -> str:
        """The name that `save_pretrained` would give it, which older releases of transformers need."""
        parts = neighbour.split(".")
        spelt_out = (".".join([*parts[:count], name]) for count in range(len(parts) - 1, 0, -1))
        return next((stored for stored in spelt_out if name in map_keys([stored], self._rules)), name)

    def partners(self, name: str) -> list[str]:
        """A loader ties stored tensors only if they are equal."""

        def is_tied(other: str) -> bool:
            first, second = (self.base.tensors[self.implied.get(one, one)] for one in (name, other))
            return other != name and are_equal(first, second)

        return [other for group in self.groups if name in group for other in group if is_tied(other)]
