"""Unsloth's LoRA on fused experts, whose lora_B comes in two layouts of the same shape."""

import re
from contextlib import suppress
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.history import Note, list_origins
from weightsmith.operations.adapters.dialects import EXPERT_LAYOUTS, GROUPED_BY_EXPERT, RANK_MAJOR
from weightsmith.operations.adapters.peft.config import PeftConfig

_AFFECTED = ("gate_up_proj", "down_proj")
_MARKS = _LAYOUT, _DETAILS, _FLAG = "lora_B_layout", "unsloth_fused_expert_lora", "unsloth_fixed"
_CARD_TAG = re.compile(rb"^- unsloth\r?$", re.MULTILINE)


def choose_expert_layout(
    adapter: Checkpoint, config: PeftConfig, parameter: str, stated: str | None
) -> tuple[str, Note | None]:
    """Choose the layout for one parameter: the recorded one, else the one that the user stated, else PEFT's."""
    recorded = _read_marker(config, parameter)
    where = f"lora_B of the experts' {parameter} in {adapter.name}"
    if recorded in EXPERT_LAYOUTS:
        if stated in (None, recorded):
            return recorded, Note(f"{where} read as {recorded}, as its config says")
        return recorded, Note(f"{where} read as {recorded}, since its config overrules --expert-layout", warning=True)
    if recorded is not None:
        if not stated:
            raise WeightsmithError(
                f"{config.label} gives the layout of lora_B for {parameter} as {recorded!r:.60}. Merge the adapter "
                f"with Unsloth; or if all its layers are {' or all '.join(EXPERT_LAYOUTS)}, give `expert_layout`."
            )
        return stated, Note(f"{where} read as {stated}, though its config says {recorded!r:.60}", warning=True)
    if parameter not in _AFFECTED:
        return RANK_MAJOR, None
    is_from_unsloth = _is_from_unsloth(adapter, config)
    if stated == GROUPED_BY_EXPERT and not is_from_unsloth:
        return stated, Note(f"{where} read as {stated}, though nothing shows that Unsloth wrote it", warning=True)
    if stated:
        return stated, Note(f"{where} read as {stated}, as --expert-layout says")
    if is_from_unsloth:
        raise WeightsmithError(
            f"Unsloth wrote {adapter.label}, which does not record how lora_B holds the fused experts. Both layouts "
            "have the same shapes, and the wrong one gives a wrong model. Give `expert_layout='grouped_by_expert'` if "
            "it was trained with unsloth-zoo 2026.2.1 to 2026.9.5, which is likely. Give `expert_layout='rank_major'` "
            "for other releases, or if UNSLOTH_MOE_LORA_MERGED=1 was set. "
            f'For a recipe, record it as "{_LAYOUT}" in adapter_config.json.'
        )
    return RANK_MAJOR, None


def record_peft_layout(config: PeftConfig) -> dict[str, Any]:
    """Return the config's values for factors in PEFT's layout. Unsloth's marks, if any, would say otherwise."""
    sections = config.values, config.get("auto_mapping", dict, {})
    values, mapping = ({key: value for key, value in section.items() if key not in _MARKS} for section in sections)
    if (values, mapping) == sections:
        return values
    return values | {"auto_mapping": mapping or None, _LAYOUT: RANK_MAJOR}


def _read_marker(config: PeftConfig, parameter: str) -> Any:
    """Read the recorded layout. Later releases keep it inside `auto_mapping`, which PEFT does not drop."""
    paths = ((_DETAILS, "parameters", parameter, _LAYOUT), (_LAYOUT,), (_DETAILS, _LAYOUT))
    for section in (config.values, config.values.get("auto_mapping")):
        for path in paths:
            value = section
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            if value:
                return value
    return None


def _is_from_unsloth(adapter: Checkpoint, config: PeftConfig) -> bool:
    """Look for Unsloth's flag, which PEFT overwrites if there is no task type, and for its tag in the model card."""
    if config.get("auto_mapping", dict, {}).get(_FLAG):
        return True
    if folder := list_origins(adapter.history)[0].path:
        with suppress(OSError):
            return bool(_CARD_TAG.search((folder / "README.md").read_bytes()))
    return False
