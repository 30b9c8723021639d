"""Merging classifiers with models of another class, such as the causal model that they were trained from."""

from collections.abc import Collection

from weightsmith.naming.layers import TEXT, find_part, is_numbered
from weightsmith.naming.structure import Structure
from weightsmith.operations.adapters.peft.heads import CLASSIFYING


def is_classifier(model: Structure) -> bool:
    architecture = model.architecture
    return any(name == architecture.model_class for task, name in architecture.classes.items() if task in CLASSIFYING)


def is_in_head(name: str, model: Structure) -> bool:
    """Tell whether a tensor lies beside the bare model, or in its pooler, which only some classes have."""
    inside = (model.roles.embedding or "").partition(".")[0] + "."  # the bare model is the one with the embedding
    is_outside = not name.startswith(inside) or name.startswith(f"{inside}pooler.")
    return is_outside and not is_numbered(name) and find_part(name) == TEXT


def is_of_one_class(
    name: str, primary: Structure, models: Collection[Structure], holders: Collection[Structure]
) -> bool:
    """Tell whether a tensor belongs to a classifier's head that the others lack, or to a head that it replaces."""
    if not is_classifier(primary) or not is_in_head(name, primary):
        return False
    alike = {model for model in models if model.architecture.model_class == primary.architecture.model_class}
    return alike != set(models) and (alike == set(holders) or alike.isdisjoint(holders))
