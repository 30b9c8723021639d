"""The names that PEFT gives a model's tensors in memory, which a save of the whole wrapped model keeps."""

import re
from collections.abc import Collection

from weightsmith.naming.layers import find_position

ADAPTER_CONFIG = "adapter_config.json"
ROOT = "base_model.model."
ROOTS = re.compile(rf"^({re.escape(ROOT)})+")  # a model can be wrapped more than once
FROZEN = re.compile(r"\.(base_layer|original_module|token_adapter)(?=\.|$)")  # what a wrapper has replaced
OWN_COPY = re.compile(r"\.(?:modules_to_save|ln_tuning_layers)(\.default)?(?=\.)")  # a module that is trained whole
LORA_TENSOR = re.compile(r"(?P<module>.+)\.(?P<part>lora_(embedding_)?[ABE]|lora_magnitude_vector)(\..*)?")

_ADAPTER_NAME = re.compile(r"\.(lora_\w+|modules_to_save)\.(?!(?:weight|bias)$)(?P<name>[^.]+)|\.(?P<usual>default)\b")


def strip_wrappers(name: str) -> str:
    """Turn a parameter's name in a PEFT model into its name in the model that PEFT wraps."""
    return FROZEN.sub("", OWN_COPY.sub("", ROOTS.sub("", name)))


def find_adapter_name(name: str) -> str | None:
    """Find the name of the adapter that a tensor belongs to. A file that PEFT saved has none."""
    return (match := _ADAPTER_NAME.search(name)) and (match["name"] or match["usual"])


def list_adapter_names(names: Collection[str]) -> list[str]:
    return list(dict.fromkeys(filter(None, map(find_adapter_name, names))))


def is_adapter_tensor(name: str) -> bool:
    return bool(LORA_TENSOR.fullmatch(name) or find_adapter_name(name))


def holds_adapter(names: Collection[str]) -> bool:
    """Tell whether there are an adapter's tensors among these."""
    has_wrappers = any(".lora_" in name or ".base_layer." in name or ROOT in name for name in names)
    return has_wrappers and any(map(is_adapter_tensor, names))


def holds_base(names: Collection[str]) -> bool:
    """Tell whether the frozen weights of the adapted layers are there too."""
    adapted = {match["module"] for match in map(LORA_TENSOR.fullmatch, names) if match and find_position(match[0])}
    others = (name for name in names if find_position(name) and not (name.endswith("bias") or is_adapter_tensor(name)))
    return any(".base_layer." in name or name.removesuffix(".weight") in adapted for name in others)
