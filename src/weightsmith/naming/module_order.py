"""The order in which transformers registers a model's modules. Checkpoints do not record it."""

from collections.abc import Collection, Mapping
from typing import Any

from weightsmith.naming.expected import expect, find_stack, to_template
from weightsmith.naming.layers import split_indices


def sort_as_registered(names: Collection[str], model_class: str | None, config: Mapping[str, Any]) -> list[str] | None:
    """Sort parameters, by their names in memory, as `named_parameters` lists them. Return None if that is not known."""
    used = {to_template(name)[0] for name in names}
    if len(used) == 1:
        return sorted(names, key=split_indices)
    model = expect(model_class, config) if model_class else None
    if not model or not used <= model.entry["names"].keys() & model.templates.keys():
        return None
    # The table lists names as it first met them, so their order holds only among those that always come together.
    conditions = {repr({**model.templates[name], "shape": None}) for name in used if find_stack(name)}
    is_optional = any("optional" in model.templates[name] for name in used)
    if len(conditions) > 1 or is_optional:
        return None
    listed = list(model.entry["names"])

    def locate(name: str) -> list[int]:
        """List the place of each stack that holds the name, with its number there, and then its own place."""
        template, numbers = to_template(name)
        stacks = [template[: at + 1] for at, character in enumerate(template) if character == "*"]
        firsts = [next(i for i, other in enumerate(listed) if other.startswith(stack)) for stack in stacks]
        return [*(place for pair in zip(firsts, numbers, strict=True) for place in pair), listed.index(template)]

    return sorted(names, key=locate)
