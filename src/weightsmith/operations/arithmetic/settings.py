"""Differences outside the weights that a merge cannot reconcile."""

from weightsmith.checkpoint import Checkpoint
from weightsmith.storage.locate import WEIGHTS_SUFFIXES

# Settings that change what the same weights compute, or what their outputs mean.
_SHAPING_SETTINGS = (
    *("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "id2label"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


def warn_of_other_settings(result: Checkpoint, lead: Checkpoint, model: Checkpoint) -> Checkpoint:
    own, theirs = lead.files, model.files

    def differs(key: str) -> bool:
        stated = all(key in files.config or files.setting(key) is not None for files in (own, theirs))
        return stated and own.setting(key) != theirs.setting(key)

    text = f"{model.name} has other settings than {lead.name}, whose config is kept"
    result = result.with_note(text, filter(differs, _SHAPING_SETTINGS), warning=True)
    modules = (name for name in own if name.endswith(WEIGHTS_SUFFIXES) and name in theirs)
    text = f"weights in subfolders differ in {model.name} but are not merged; those of {lead.name} are kept"
    return result.with_note(text, (n for n in modules if own[n].contents() != theirs[n].contents()), warning=True)
