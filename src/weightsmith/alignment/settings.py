"""Comparing the settings in two configs that change what a model computes."""

from weightsmith.checkpoint import Checkpoint

# Settings that change what the same weights compute, or what their outputs mean.
_SHAPING_SETTINGS = (
    *("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "id2label"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


def warn_of_other_config(result: Checkpoint, primary: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Warn where the other model's config differs from the one that the result keeps."""
    kept, lost = primary.files, other.files

    def differs(key: str) -> bool:
        stated = all(key in files.config or files.setting(key) is not None for files in (kept, lost))
        return stated and kept.setting(key) != lost.setting(key)

    text = f"{other.name} has other settings than {primary.name}, whose config is kept"
    return result.with_warning(text, filter(differs, _SHAPING_SETTINGS))
