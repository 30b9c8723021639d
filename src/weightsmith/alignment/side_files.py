"""What a merge takes from the other models' side files, and the differences in them that it cannot reconcile."""

from collections.abc import Sequence
from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.structure import Structure
from weightsmith.storage.locate import WEIGHTS_SUFFIXES
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

# Settings that change what the same weights compute, or what their outputs mean.
_SHAPING_SETTINGS = (
    *("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "id2label"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
)


def _list_alike(model: Structure, others: Sequence[Structure]) -> list[Checkpoint]:
    """List the models whose tokenizer may serve. Trainers often save none, and then one with as many rows will do."""
    return [other.checkpoint for other in (model, *others) if other.roles.rows == model.roles.rows]


def find_vocabulary(model: Structure, others: Sequence[Structure]) -> Vocabulary | None:
    return next(filter(None, (read_vocabulary(other.files) for other in _list_alike(model, others))), None)


def borrow_tokenizer(models: Sequence[Structure]) -> Checkpoint:
    """Return the first model, with another's tokenizer if it has none, and a note that says whose files it has."""
    primary = models[0].checkpoint
    source = next((model for model in _list_alike(models[0], models) if model.files.tokenizer), primary)
    if not primary.files:
        return primary
    if source is primary:
        return primary.with_note(f"config and tokenizer from {primary.name}")
    result = replace(primary, files=primary.files.with_files(source.files.tokenizer))
    return result.with_note(f"config from {primary.name}, which has no tokenizer; tokenizer from {source.name}")


def warn_of_other_settings(result: Checkpoint, primary: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Pass on the other model's notes, and warn where its config differs from the one that the result keeps."""
    kept, lost = primary.files, other.files

    def differs(key: str) -> bool:
        stated = all(key in files.config or files.setting(key) is not None for files in (kept, lost))
        return stated and kept.setting(key) != lost.setting(key)

    text = f"{other.name} has other settings than {primary.name}, whose config is kept"
    result = replace(result, notes=(*result.notes, *other.notes))
    result = result.with_warning(text, filter(differs, _SHAPING_SETTINGS))
    modules = (name for name in kept if name.endswith(WEIGHTS_SUFFIXES) and name in lost)
    text = f"weights in subfolders differ in {other.name} but are not merged; those of {primary.name} are kept"
    return result.with_warning(text, (n for n in modules if kept[n].contents() != lost[n].contents()))
