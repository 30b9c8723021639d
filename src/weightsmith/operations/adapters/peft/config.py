"""adapter_config.json. Every option is used, known to be harmless, refused, or listed as unknown."""

import math
import os
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.naming.peft import ADAPTER_CONFIG

MERGE_WITH_PEFT = "Load the adapter with PEFT, and use merge_and_unload()."
SAVE_WITH_PEFT = "A trainer's save can leave out what was not trained, so use the files of PEFT's save_pretrained."

# These say which tensors exist, or act only during training.
_HARMLESS = """
    peft_type task_type auto_mapping peft_version base_model_name_or_path revision inference_mode runtime_config
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save bias fan_in_fan_out init_weights
    lora_dropout vera_dropout rank_dropout module_dropout rank_dropout_scale merge_weights megatron_core
    qalora_group_size loftq_config eva_config corda_config astra_config lora_ga_config
    lora_dtype lorap_lr_ratio lorap_emb_lr loraplus_lr_ratio
"""
_ON_ANOTHER_BASE = (
    "training changed the base in a way that the files do not record. Give the changed base that was saved then as "
    '`base` and set "init_lora_weights" to true, or save the adapter with path_initial_model_for_weight_conversion.'
)
_REASONS = {
    "alora_invocation_tokens": "the adapter acts only after those tokens, so no weights equal it. Keep it unmerged.",
    "arrow_config": "it routes each token between adapters, so no weights equal it. Keep it unmerged.",
    "layer_replication": "it repeats layers. Build the deeper base with a passthrough recipe and `weightsmith merge`, "
    "give that as `base`, and set the option to null.",
}
_SAME_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, adapter: Checkpoint) -> None:
        if ADAPTER_CONFIG not in adapter.files:
            raise WeightsmithError(
                f"{adapter.label} has no {ADAPTER_CONFIG}, which gives the scale of the update. Give the folder "
                "that PEFT saved, with that file and adapter_model.safetensors or adapter_model.bin in it."
            )
        self.label, self.values = adapter.files[ADAPTER_CONFIG].label, adapter.files.json(ADAPTER_CONFIG)

    def get(self, key: str, kind: Any, default: Any) -> Any:
        value = self.values.get(key)
        return default if value is None else self.check_type(key, value, kind)

    def check_type(self, key: str, value: Any, kind: Any) -> Any:
        if kind is float and type(value) in (int, float) and abs(value) < 1e15 and math.isfinite(value):
            return value
        if kind is float or not isinstance(value, kind):
            wanted = {float: "a number", bool: "true or false", str: "text", list: "a list", dict: "an object"}
            raise WeightsmithError(f'{self.label}: "{key}" should be {wanted.get(kind, "a list")}, not {value!r:.60}.')
        return value

    def flag(self, key: str) -> bool:
        return bool(self.get(key, bool, False))

    def names(self, key: str) -> list[str]:
        return [self.check_type(key, name, str) for name in self.get(key, list, [])]

    def number(self, key: str, default: float, patterns: str | None = None, module: str = "") -> float:
        """Read a number, which the first of the patterns that matches the end of the module's name overrides."""
        for pattern, value in self.get(patterns, dict, {}).items() if patterns else ():
            if self.matches(rf"(.*\.)?({pattern})", module):
                return float(self.check_type(pattern, value, float))
        return float(self.check_type(key, self.values.get(key, default), float))

    def count(self, key: str, default: int, least: int = 1, most: int = 2**31) -> int:
        if not least <= (value := self.number(key, default)) <= most or value % 1:
            raise WeightsmithError(f'{self.label}: "{key}" should be a whole number from {least} to {most:,}.')
        return int(value)

    def seed(self, key: str, default: int) -> int:
        if type(value := self.values.get(key, default)) is not int or value < 0:
            raise WeightsmithError(f'{self.label}: "{key}" should be a whole number from 0, not {value!r:.60}.')
        return value

    def choice(self, key: str, choices: Sequence[str]) -> str:
        """Read one of some words, the first of which is the default."""
        if (word := str(self.get(key, str, choices[0]))) not in choices:
            raise WeightsmithError(
                f'{self.label} has "{key}": "{word}", and weightsmith knows {", ".join(choices)}. {MERGE_WITH_PEFT}'
            )
        return word

    def rank(self, module: str) -> float:
        if (rank := self.number("r", 8, "rank_pattern", module)) < 1:
            raise WeightsmithError(f"{self.label} gives {module} a rank of {rank:g}, and a rank is at least 1.")
        return rank

    def matches(self, pattern: str, name: str) -> bool:
        try:
            return bool(re.fullmatch(pattern, name))
        except re.error as error:
            raise WeightsmithError(f"{self.label} has a pattern that is no regular expression: {error}.") from None

    @property
    def start(self) -> Any:
        """How LoRA was initialised. Only this tells that PEFT changes the base on loading."""
        value = self.values.get("init_lora_weights")
        return True if value is None else value.lower() if isinstance(value, str) else value

    @property
    def version(self) -> tuple[int, ...]:
        """Of PEFT. Development builds count as older than their release, and those before 0.18 do not say."""
        match = re.match(r"(\d{1,9})\.(\d{1,9})\.(\d{1,9})(.?dev)?", self.get("peft_version", str, ""))
        return (int(match[1]), int(match[2]), int(match[3]) - bool(match[4])) if match else ()

    def is_set(self, key: str) -> bool:
        return (value := self.values.get(key)) is not False and value not in (None, "", [], {})

    def list_unknown(self, used: Collection[str]) -> list[str]:
        known = {*used, *_HARMLESS.split(), *_REASONS}
        return [key for key in self.values if key not in known and self.is_set(key)]

    def check(self, used: Collection[str]) -> None:
        refuse(self._find_problems(used))

    def _find_problems(self, used: Collection[str]) -> Iterator[str]:
        yield from (f'{self.label} sets "{key}": {reason}' for key, reason in _REASONS.items() if self.is_set(key))
        if self.start not in (*_SAME_BASE, *(("pissa", "olora") if "use_dora" in used else ())):
            yield f'{self.label} has "init_lora_weights": "{self.start}": {_ON_ANOTHER_BASE}'


def find_base_name(adapter: Checkpoint) -> str | None:
    config = PeftConfig(adapter)
    name: str = config.get("base_model_name_or_path", str, "")
    revision = config.get("revision", str, "")
    return f"{name}@{revision}" if name and revision and not os.path.exists(name) else name or None
