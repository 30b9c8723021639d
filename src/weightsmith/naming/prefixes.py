"""Finding the model inside a trainer's wrapper, by matching the names under each prefix against the architecture."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import make_choice_error
from weightsmith.naming.expected import Expectation
from weightsmith.naming.layers import find_position
from weightsmith.naming.loading import list_expectations, predict_loading
from weightsmith.naming.matching import take_out_model
from weightsmith.naming.peft import holds_adapter
from weightsmith.tensors.boxes import Shape

DEEPEST_PREFIX = 8  # modules
MOST_PREFIXES = 32  # to try
_GLANCE = 8  # names, which settle it for nearly every model

Shapes = Mapping[str, Shape]


class _Match(NamedTuple):
    """What replacing one prefix by another achieves."""

    old: str
    new: str
    loaded: int  # names that transformers would load
    exact: int  # names that it would load without adding or removing its base model's prefix


def without_prefix(checkpoint: Checkpoint) -> Checkpoint:
    """Remove the prefix under which the architecture's names lie, and leave out the wrapper's own tensors."""
    tensors, config = checkpoint.tensors, checkpoint.files.config
    if checkpoint.kind is not Kind.WEIGHTS or checkpoint.format != "huggingface":
        return checkpoint
    if not (model := next(list_expectations(config), None)):
        return checkpoint
    if all(map(model.knows, list(tensors)[:: 1 + len(tensors) // _GLANCE])) or holds_adapter(tensors):
        return checkpoint
    sample = {name: t.shape for name, t in tensors.items() if not (place := find_position(name)) or place.layer == 0}
    if not (best := _find_wrapper(sample, model, config, checkpoint.label)):
        return checkpoint
    around = best.old[:-1].rpartition(".")[0] + "."  # a head may lie beside a bare model
    names = {name: name.removeprefix(around) for name in tensors if best.new and model.knows(name.removeprefix(around))}
    names |= {name: best.new + name.removeprefix(best.old) for name in tensors if name.startswith(best.old)}
    change = f"replaced by {best.new}" if best.new else "removed"
    rule = f"the prefix {best.old} {change} in {checkpoint.name}, to match {model.model_class}"
    return take_out_model(checkpoint, names, rule)


def _find_wrapper(sample: Shapes, model: Expectation, config: Mapping[str, Any], label: str) -> _Match | None:
    base = f"{model.base_model_prefix}."
    as_is = _match(sample, "", "", config)
    # transformers 5 forgives one prefix too many, if it is the base model's. Other loaders do not.
    is_doubled = any(name.startswith(base * 2) and not model.knows(name) for name in sample)
    if (2 * as_is.loaded >= len(sample) and not is_doubled) or not (best := _find_best(sample, base, config)):
        return None
    is_more_exact = best.loaded >= as_is.loaded and best.exact > as_is.exact
    if best.loaded <= 2 * as_is.loaded and not (is_doubled and is_more_exact):
        return None
    prefixes = [best.old]
    while len(prefixes) < MOST_PREFIXES:
        rest = {name: shape for name, shape in sample.items() if not name.startswith(tuple(prefixes))}
        if not (other := _find_best(rest, base, config)) or 2 * other.loaded < best.loaded:
            break
        prefixes.append(other.old)
    if len(prefixes) > 1:
        raise make_choice_error(label, "models", [prefix[:-1] for prefix in prefixes])
    return best


def _find_best(sample: Shapes, base: str, config: Mapping[str, Any]) -> _Match | None:
    """Find the shortest prefix that explains the most names, if those are most of the names under it."""
    paths = (name.split(".")[:-1][:DEEPEST_PREFIX] for name in sample)
    counts = Counter(".".join(path[: depth + 1]) + "." for path in paths for depth in range(len(path)))
    matches = (_match(sample, old, new, config) for old, _ in counts.most_common(MOST_PREFIXES) for new in ("", base))
    believed = [match for match in matches if match.loaded > max(2, counts[match.old] / 2)]
    return max(believed, key=lambda match: (match.loaded, match.exact, -len(match.old)), default=None)


def _match(sample: Shapes, old: str, new: str, config: Mapping[str, Any]) -> _Match:
    shapes = {new + name.removeprefix(old): shape for name, shape in sample.items() if name.startswith(old)}
    info = predict_loading(shapes, config)
    assert info  # the caller has found the architecture
    return _Match(old, new, len(shapes) - len(info.unexpected_keys), sum(map(info.model.knows, shapes)))
