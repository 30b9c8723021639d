"""A config's RoPE settings, which transformers 4 spells as several keys and 5 as `rope_parameters`."""

from typing import Any

from weightsmith.sidefiles import SideFiles

# For the types whose published configs leave it out. Elsewhere an absent rope_theta counts as unknown.
DEFAULT_THETAS = {"llama": 1e4, "mistral": 1e4, "falcon": 1e4, "gemma3_text": 1e6}

_FULL_ATTENTION = "full_attention"  # where a model has settings by type of layer, the old keys describe this type
_OLD_KEYS = {
    "rope_theta": ("rope_theta", "rotary_emb_base", "global_rope_theta"),
    "partial_rotary_factor": ("partial_rotary_factor", "rotary_pct"),
    "sliding_attention.rope_theta": ("rope_local_base_freq", "local_rope_theta"),
}
_RENAMED_TYPES = {"mrope": "default", "su": "longrope"}
_ORIGINAL_LENGTH = "original_max_position_embeddings"


def read_rope(files: SideFiles) -> dict[str, Any]:
    """Read the RoPE settings that the config decides, in a form that does not depend on their spelling."""
    parameters, by_layer_type = _read_parameters(files)
    scaling = files.setting("rope_scaling")
    if isinstance(scaling, dict) and scaling:
        kept = {key: value for key, value in parameters.items() if key in _OLD_KEYS}
        parameters = kept | scaling
    found = {name: files.setting(key) for name in _OLD_KEYS if (key := _find_old_key(files, name))}
    found |= {name: parameters.pop(name) for name in _OLD_KEYS if name in parameters}
    for layer_type in sorted(by_layer_type.keys() - {_FULL_ATTENTION}):
        found |= {f"{layer_type}.{key}": value for key, value in by_layer_type[layer_type].items()}
    if default := DEFAULT_THETAS.get(str(files.setting("model_type"))):
        found.setdefault("rope_theta", default)
    if parameters or "model_type" in files.config:  # in a whole config, silence means that there is no scaling
        found["rope_scaling"] = _normalise_scaling(parameters, files)
    return found


def with_rope(files: SideFiles, theta: float | None, scaling: dict[str, Any] | None) -> SideFiles:
    """Set the base and the scaling in the spelling that the config has, so that the same loaders read it."""
    parameters, by_layer_type = _read_parameters(files)
    if parameters:
        new = {key: value for key, value in parameters.items() if key in _OLD_KEYS}
        new |= {"rope_type": "default", **(scaling or {}), **({"rope_theta": theta} if theta else {})}
        files = files.with_setting("rope_parameters", by_layer_type | {_FULL_ATTENTION: new} if by_layer_type else new)
    is_old = not (parameters or by_layer_type)
    if theta and ((key := _find_old_key(files, "rope_theta")) or is_old):
        files = files.with_setting(key or "rope_theta", theta)
    if files.setting("rope_scaling") or (is_old and scaling):
        files = files.with_setting("rope_scaling", scaling)
    return files


def _read_parameters(files: SideFiles) -> tuple[dict[str, Any], dict[str, Any]]:
    """Read `rope_parameters` for full attention, and for each type of layer if it is divided by type."""
    stated = files.setting("rope_parameters")
    stated = stated if isinstance(stated, dict) else {}
    by_layer_type = {name: section for name, section in stated.items() if isinstance(section, dict)}
    parameters = by_layer_type.get(_FULL_ATTENTION, {}) if by_layer_type else stated
    return {key: value for key, value in parameters.items() if value is not None}, by_layer_type


def _find_old_key(files: SideFiles, name: str) -> str | None:
    return next((key for key in _OLD_KEYS[name] if files.setting(key) is not None), None)


def _normalise_scaling(parameters: dict[str, Any], files: SideFiles) -> dict[str, Any] | None:
    kind = str(parameters.get("rope_type") or parameters.get("type") or "default")
    scaling = {key: value for key, value in parameters.items() if key != "type" and value is not None}
    scaling["rope_type"] = _RENAMED_TYPES.get(kind, kind)
    if scaling["rope_type"] in ("llama3", "yarn", "longrope"):  # transformers fills it in for these, in this order
        length = files.setting(_ORIGINAL_LENGTH) or scaling.get(_ORIGINAL_LENGTH)
        if length := length or files.setting("max_position_embeddings"):
            scaling[_ORIGINAL_LENGTH] = length
    return None if scaling == {"rope_type": "default"} else scaling
