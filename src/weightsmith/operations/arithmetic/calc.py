"""`calc`: a linear expression over named models."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.history import Step
from weightsmith.naming.layers import find_position
from weightsmith.naming.structure import Structure
from weightsmith.operations.arithmetic.linear import Term, combine, sum_weights
from weightsmith.tokenizer.chat import add_stop_tokens, list_stop_tokens, read_chat_template


def calc_by_layers(
    groups: Sequence[Mapping[str, Fraction]],
    models: Mapping[str, Checkpoint],
    files_from: str | None = None,
    exclude: Sequence[str] = (),
) -> Checkpoint:
    """Give each group of layers its own coefficients. The first group's also decide all that is outside the layers."""
    sums = [
        calc({name: Term(weight, models[name]) for name, weight in weights.items()}, files_from, exclude)
        for weights in groups
    ]
    if len(sums) == 1:
        return sums[0]
    if any(result.kind is not Kind.WEIGHTS for result in sums):
        raise WeightsmithError("An expression with lists must give a model in every group of layers, not a delta.")
    structure, tensors = Structure(first := sums[0]), dict(first.tensors)
    stack, group_of = structure.find_main_stack(), assign_layers(structure, len(groups))
    for name in tensors:
        if (position := find_position(name)) and position.stack == stack and position.layer < len(group_of):
            tensors[name] = sums[group_of[position.layer]].tensors[name]
    warnings = (note for result in sums[1:] for note in result.notes if note.warning)
    coefficients = {name: [float(weights[name]) for weights in groups] for name in groups[0]}
    assert isinstance(first.history, Step)
    step = replace(first.history, parameters={**first.history.parameters, "coefficients": coefficients})
    return replace(first, tensors=tensors, history=step, notes=tuple(dict.fromkeys((*first.notes, *warnings))))


def assign_layers(model: Structure, groups: int) -> list[int]:
    """List the group of each layer of the language model. Groups are consecutive, and differ by one layer at most."""
    if groups > (depth := model.depths.get(model.find_main_stack() or "", 0)):
        raise WeightsmithError(
            f"{model.checkpoint.label} has {pluralise(depth, 'layer')}, too few for {groups} groups."
        )
    return [layer * groups // depth for layer in range(depth)]


def calc(terms: Mapping[str, Term], files_from: str | None = None, exclude: Sequence[str] = ()) -> Checkpoint:
    """Sum the terms. The first model, or the one that `files_from` names, gives the side files and the dtypes."""
    models = [name for name, term in terms.items() if term.checkpoint.kind is Kind.WEIGHTS]
    first = files_from or (models or list(terms))[0]
    if first not in terms:
        raise WeightsmithError(f"The side files cannot come from {first}: the expression names {abridge(terms)}.")
    primary, *others = terms[first], *(term for name, term in terms.items() if name != first)
    templated = [i for i, (weight, model) in enumerate(others, 1) if weight > 0 and read_chat_template(model.files)]
    chat = templated[0] if len(templated) == 1 and not read_chat_template(primary.checkpoint.files) else 0
    result, _ = combine([primary, *others], exclude, chat)
    for _, model in (others[i - 1] for i in templated if i != chat):
        files, added = add_stop_tokens(result.files, list_stop_tokens(model.files))
        result = replace(result, files=files).with_note(f"stop tokens from {model.name}", added)
    if len(templated) > 1 and not read_chat_template(result.files):
        text = "the result has no chat template, because several added models have one; pick with --files-from"
        result = result.with_warning(text, (others[i - 1].checkpoint.name for i in templated))
    if (total := sum_weights(terms.values())) not in (0, 1):
        result = result.with_warning(
            f"the models' coefficients sum to {float(total):g}, not 1, so every weight is scaled by about that much",
        )
    coefficients = {name: float(term.weight) for name, term in terms.items()}
    parameters = {"coefficients": coefficients, "files_from": first, "exclude": list(exclude)}
    return result.with_step("calc", parameters, {name: term.checkpoint for name, term in terms.items()})
