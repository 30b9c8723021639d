"""What a merge takes from the other models' side files, and the differences in them that it cannot reconcile."""

from collections.abc import Sequence
from dataclasses import replace

from weightsmith.alignment.settings import warn_of_other_config
from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.structure import Structure
from weightsmith.sidefiles import CONFIG, SideFiles
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

_POOLING = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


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
    result = warn_of_other_config(replace(result, notes=(*result.notes, *other.notes)), primary, other)
    if (kept := _describe_modules(primary.files)) == (lost := _describe_modules(other.files)) or not lost:
        return result
    text = f"the sentence-transformers modules of {primary.name} are kept ({kept or 'none'}), but {other.name} has"
    return result.with_warning(text, [lost])


def _describe_modules(files: SideFiles) -> str:
    """Name a sentence-transformers model's modules and their pooling, which its versions spell differently."""
    descriptions = []
    for folder in sorted({name.partition("/")[0] for name in files.modules if "/" in name}):
        config = files.json(f"{folder}/{CONFIG}")
        modes = config.get("pooling_mode") or [_POOLING[key] for key in _POOLING if config.get(key)]
        activation = str(config.get("activation_function", "")).rpartition(".")[2]
        details = [*map(str, modes if isinstance(modes, list) else [modes]), activation]
        if (kind := folder.partition("_")[2]) != "Normalize":  # its folder is often empty, and so not uploaded
            descriptions.append(" ".join(filter(None, [kind, *details])))
    return ", ".join(descriptions)
