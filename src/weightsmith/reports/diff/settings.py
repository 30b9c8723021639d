"""The settings in which two checkpoints differ."""

import json
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from weightsmith.naming.paddle import ADAPTER_CONFIGS
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG, SideFiles
from weightsmith.tokenizer.chat import read_chat_template
from weightsmith.tokenizer.editing import read_special_token

SETTINGS_FILES = {
    CONFIG: "",
    GENERATION_CONFIG: "generation_config.",
    **dict.fromkeys((ADAPTER_CONFIG, *ADAPTER_CONFIGS), "adapter_config."),
}
# These tell how and where a model was saved, not what it computes. The tensors show their own dtypes.
_BOOKKEEPING = {
    *("transformers_version", "peft_version", "paddlenlp_version", "_name_or_path", "_commit_hash"),
    *("_from_model_config", "dtype", "torch_dtype"),
}
_UNORDERED = ("target_modules", "modules_to_save")  # PEFT saves sets


class Setting(NamedTuple):
    """None stands for a key that is absent or null."""

    key: str
    a: Any
    b: Any


def compare_settings(a: SideFiles, b: SideFiles) -> list[Setting]:
    """Compare the files that both sides have, since many formats store no config and no tokenizer."""
    in_a, in_b = _read_settings(a, b), _read_settings(b, a)
    pairs = (Setting(key, in_a.get(key), in_b.get(key)) for key in sorted(in_a.keys() | in_b.keys()))
    return [pair for pair in pairs if pair.a != pair.b]


def _read_settings(files: SideFiles, other: SideFiles) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name, prefix in SETTINGS_FILES.items():
        if name in files and name in other:
            # Python reads Infinity and NaN, which strict JSON lacks and which need not equal themselves.
            settings |= _flatten(json.loads(json.dumps(files.json(name)), parse_constant=str), prefix)
    if files.tokenizer and other.tokenizer:
        settings["tokenizer.chat_template"] = read_chat_template(files)
        roles = ("bos_token", "eos_token", "pad_token")
        settings |= {f"tokenizer.{role}": read_special_token(files, role) for role in roles}
    return settings


def _flatten(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        elif key not in _BOOKKEEPING:
            yield prefix + key, sorted(value, key=str) if key in _UNORDERED and isinstance(value, list) else value
