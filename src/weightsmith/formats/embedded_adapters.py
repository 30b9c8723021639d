"""An adapter that was saved inside its model, or without the config that PEFT would have written."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, make_choice_error
from weightsmith.formats.trainers import with_rows_stated
from weightsmith.naming import peft
from weightsmith.naming.matching import rename_tensors, take_out_model
from weightsmith.naming.peft import ADAPTER_CONFIG, FROZEN, LORA_TENSOR, ROOT

VERL_SETTINGS = "lora_train_meta.json"
_FUSED_EXPERTS = re.compile(r"\.(experts|base_layer)$")
_PEFT_MODEL = "base_model."  # what all of a PeftModel's names start with


class Separated(NamedTuple):
    adapter: Checkpoint
    base: Checkpoint | None = None  # the weights around the adapter, if they were saved too
    frozen: frozenset[str] = frozenset()  # those of the base that lay inside the adapter's layers


def separate_adapter(save: Checkpoint, alpha: float | None) -> Separated:
    """Return the adapter as PEFT would have saved it, and its base. An ordinary adapter is returned as it is."""
    if alpha is not None and not (math.isfinite(alpha) and alpha > 0):
        raise WeightsmithError(f"`alpha` is a positive number, not {alpha:g}.")
    if alpha and (stated := _read_verls_alpha(save)) not in (None, alpha):
        raise _make_alpha_error(save, stated)
    # PEFT's own files do not name the adapter.
    is_state_dict = peft.holds_base(save.tensors) and bool(peft.list_adapter_names(save.tensors))
    is_ordinary = save.kind is Kind.ADAPTER and ADAPTER_CONFIG in save.files and not is_state_dict
    if is_ordinary or save.format != "huggingface" or not peft.holds_adapter(save.tensors):
        return Separated(_with_alpha(save.expect(Kind.ADAPTER), alpha))
    save = _without_outer_prefix(save)
    own = {name: tensor for name, tensor in save.tensors.items() if peft.is_adapter_tensor(name)}
    has_base = peft.holds_base(save.tensors)
    adapter = replace(save, kind=Kind.ADAPTER, tensors=own if has_base else save.tensors)
    if ADAPTER_CONFIG not in save.files and not any(map(LORA_TENSOR.fullmatch, own)):
        raise _make_config_error(save)
    if ADAPTER_CONFIG not in save.files and (alpha := alpha or _read_verls_alpha(save)) is None:
        raise WeightsmithError(
            f"{save.label} has no {ADAPTER_CONFIG}, and no other file stores LoRA's alpha, which gives the scale of "
            f"the update. Name a folder with the training run's {ADAPTER_CONFIG} in it, or give the value with `alpha`."
        )
    adapter = _with_alpha(as_peft_saves_it(adapter, alpha), alpha)
    if not has_base:
        return Separated(adapter)
    names = {name: FROZEN.sub("", name.removeprefix(ROOT)) for name in save.tensors if name not in own}
    _check_no_other_adapter(save.label, names)
    files = save.files.without([ADAPTER_CONFIG, VERL_SETTINGS])
    base = replace(save, kind=Kind.WEIGHTS, tensors={name: save.tensors[name] for name in names}, files=files)
    base = with_rows_stated(rename_tensors(base, names, f"the base in {save.name}, taken out of the adapter's layers"))
    return Separated(adapter, base, frozenset(new for old, new in names.items() if FROZEN.search(old)))


def _check_no_other_adapter(label: str, frozen: Collection[str]) -> None:
    """Refuse what else lies in an adapted layer. Only in LoRA's names can any adapter but "default" be recognised."""
    layers = tuple(dict.fromkeys(name.partition(".base_layer.")[0] + "." for name in frozen if ".base_layer." in name))
    if others := [name for name in frozen if ".base_layer." not in name and name.startswith(layers)]:
        raise WeightsmithError(
            f"{label} seems to hold several adapters, such as the one with {others[0]}. "
            "Save each with PEFT's save_pretrained, which gives it a folder of its own."
        )


def as_peft_saves_it(adapter: Checkpoint, alpha: float | None = None) -> Checkpoint:
    """Give an adapter's tensors the names that they have in PEFT's files, and a config. Without alpha, it cannot."""
    if ADAPTER_CONFIG not in adapter.files and (alpha := alpha or _read_verls_alpha(adapter)) is None:
        return adapter
    adapter = _without_outer_prefix(adapter)
    if len(several := peft.list_adapter_names(adapter.tensors)) > 1:
        raise make_choice_error(adapter.label, "adapters", several)
    if ADAPTER_CONFIG not in adapter.files:
        adapter = replace(adapter, files=adapter.files.with_json(ADAPTER_CONFIG, _describe_lora(adapter, alpha)))
        adapter = adapter.with_headline(f"{adapter.name} has no config, so it is read as a LoRA scaled by {alpha:g}/r")
    elif adapter.files.json(ADAPTER_CONFIG).get("lora_alpha") == 0:  # as verl's merger writes it
        adapter = _with_alpha(adapter, alpha or _read_verls_alpha(adapter))
    names = {name: _to_saved_name(name) for name in adapter.tensors}
    # In memory, every layer also lists what all of them share, such as VeRA's projections.
    shared = tuple(f".{new.removeprefix(_PEFT_MODEL)}" for new in names.values() if not new.startswith(ROOT))
    copies = [old for old, new in names.items() if new.startswith(ROOT) and new.endswith(shared)]
    tensors = {name: tensor for name, tensor in adapter.tensors.items() if name not in copies}
    adapter = replace(adapter, tensors=tensors, files=adapter.files.without([VERL_SETTINGS]))
    adapter = adapter.with_note("shared by all layers, so kept once", copies)
    return rename_tensors(adapter, names, f"names in {adapter.name} changed to those of PEFT's files")


def _to_saved_name(name: str) -> str:
    if adapter_name := peft.find_adapter_name(name):
        module, _, rest = f"{name}.".rpartition(f".{adapter_name}.")
        name = f"{module.removesuffix('.modules_to_save')}.{rest}".rstrip(".")
    return name if name.startswith(_PEFT_MODEL) else ROOT + name


def _without_outer_prefix(save: Checkpoint) -> Checkpoint:
    """Take the PEFT model out of whatever wraps it."""
    inside = (name for name in save.tensors if ROOT in name and peft.is_adapter_tensor(name))
    prefixes = list(dict.fromkeys(name.partition(ROOT)[0] for name in inside))
    if len(prefixes) > 1:
        raise make_choice_error(save.label, "models", [prefix.rstrip(".") or "base_model" for prefix in prefixes])
    if not prefixes:
        return save
    (prefix,) = prefixes
    names = {name: name.removeprefix(prefix) for name in save.tensors if name.startswith(prefix + _PEFT_MODEL)}
    return take_out_model(save, names, f"the prefix {prefix} removed in {save.name}")


def _read_verls_alpha(save: Checkpoint) -> float | None:
    alpha = save.files.json(VERL_SETTINGS).get("lora_alpha")
    return alpha if isinstance(alpha, int | float) and alpha > 0 else None


def _with_alpha(adapter: Checkpoint, alpha: float | None) -> Checkpoint:
    stated = adapter.files.json(ADAPTER_CONFIG).get("lora_alpha")
    if alpha is None or alpha == stated:
        return adapter
    if stated != 0:
        raise _make_alpha_error(adapter, stated)
    return replace(adapter, files=adapter.files.patch(ADAPTER_CONFIG, {"lora_alpha": alpha}))


def _make_alpha_error(adapter: Checkpoint, stated: object) -> WeightsmithError:
    return WeightsmithError(
        f"`alpha` is for a LoRA whose files do not give its scale, and {adapter.label} "
        f"{'is none' if stated is None else f'has an alpha of {stated}'}. To scale an adapter, give `weights`."
    )


def _make_config_error(adapter: Checkpoint) -> WeightsmithError:
    return WeightsmithError(
        f"{adapter.label} has no {ADAPTER_CONFIG}, and its tensors are not just those of a plain LoRA, so alpha "
        f"is not enough. Put the training run's {ADAPTER_CONFIG} in its folder."
    )


def _describe_lora(adapter: Checkpoint, alpha: float | None) -> Mapping[str, Any]:
    """Write the config from the tensors, which tell everything but the scale."""
    tensors = {name.removeprefix(ROOT): tensor for name, tensor in adapter.tensors.items()}
    parts = {name: match for name in tensors if (match := LORA_TENSOR.fullmatch(name))}
    downs = {m["module"]: tensors[name].shape for name, m in parts.items() if m["part"].endswith("_A")}
    copies = [name for name in tensors if ".modules_to_save." in name]
    is_other_type = any(peft.is_adapter_tensor(name) and name not in parts and name not in copies for name in tensors)
    is_other_type |= any(match["part"] == "lora_E" for match in parts.values())
    has_experts = any(_FUSED_EXPERTS.search(module) for module in downs)  # whose ranks and order no shape tells
    if not downs or not all(downs.values()) or is_other_type or has_experts:
        raise _make_config_error(adapter)
    saved = [name.partition(".modules_to_save.")[0] for name in copies]
    if not peft.list_adapter_names(tensors):  # in PEFT's files, nothing marks them
        saved = [name.rpartition(".")[0] for name in tensors if name.endswith(".weight") and name not in parts]
    ((rank, _),) = Counter(shape[0] for shape in downs.values()).most_common(1)
    return {
        "peft_type": "LORA",
        "task_type": adapter.files.json(VERL_SETTINGS).get("task_type"),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": {re.escape(module): shape[0] for module, shape in downs.items() if shape[0] != rank},
        "target_modules": list(downs),
        "modules_to_save": list(dict.fromkeys(module for module in saved if not FROZEN.search(module))) or None,
        "use_dora": any(match["part"] == "lora_magnitude_vector" for match in parts.values()),
        "lora_bias": any(name.endswith(".bias") for name in parts),
    }
