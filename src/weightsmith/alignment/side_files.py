"""What a merge takes from the other models' side files, and the differences in them that it cannot reconcile."""

from collections.abc import Sequence
from dataclasses import replace

from weightsmith.alignment.settings import warn_of_other_config
from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.structure import Structure
from weightsmith.storage.locate import WEIGHTS_SUFFIXES
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary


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
    result = warn_of_other_config(replace(result, notes=(*result.notes, *other.notes)), primary, other)
    modules = (name for name in kept if name.endswith(WEIGHTS_SUFFIXES) and name in lost)
    text = f"weights in subfolders differ in {other.name} but are not merged; those of {primary.name} are kept"
    return result.with_warning(text, (n for n in modules if kept[n].contents() != lost[n].contents()))
