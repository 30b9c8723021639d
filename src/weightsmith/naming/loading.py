"""What transformers' `from_pretrained` would make of a model's tensors, from their names and shapes."""

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, DType
from weightsmith.naming.architectures import Architecture, load_table
from weightsmith.naming.expected import Expectation, PartialShape, expect
from weightsmith.naming.key_mapping import IN_STEP, ConversionRule, KeyMapping, map_keys
from weightsmith.naming.layers import is_numbered, split_indices
from weightsmith.naming.parameter_views import ParameterView
from weightsmith.tensors.boxes import Shape

KEPT_IN_FLOAT32 = "in float32, as transformers keeps them"  # the rule's name in summaries

_MOST_EXPERTS = 10_000  # to list as missing
_JOINS = ("MergeModulelist", "Concatenate")  # a view calls these unsupported when it lacks one of their inputs


class Mismatch(NamedTuple):
    name: str
    stored: Shape
    expected: PartialShape

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.expected)
        return f"{self.name} is {list(self.stored)}, not [{sizes}]"


@dataclass(frozen=True)
class LoadingInfo:
    model: Expectation
    shapes: Mapping[str, PartialShape | None]  # of the parameters that the model is sure to have
    loaded: Collection[str]  # parameters
    missing_keys: Sequence[str]  # parameters, or single experts by their stored names
    mismatched_keys: Sequence[Mismatch]
    unexpected_keys: Sequence[str]  # stored names; the table may just not know them


def predict_loading(shapes: Mapping[str, Shape], config: Mapping[str, Any]) -> LoadingInfo | None:
    """Compare tensors with the config's class, or with the one that fits best if it names none.

    Return None if the table cannot tell.
    """
    results = []
    for model in list_expectations(config):
        result = _compare(shapes, model)
        if not (result.missing_keys or result.mismatched_keys):
            return result
        results.append(result)
    return min(results, key=lambda result: len(result.missing_keys) + len(result.mismatched_keys), default=None)


def find_kept_in_float32(names: Collection[str], config: Mapping[str, Any], dtype: DType) -> list[str]:
    """Find the tensors that transformers keeps in float32 when it loads the model in `dtype`."""
    if not names or dtype not in (FLOAT16, BFLOAT16) or not (model := next(list_expectations(config), None)):
        return []
    patterns = [*model.keep_in_fp32_strict, *(model.keep_in_fp32 if dtype == FLOAT16 else ())]
    if not patterns:
        return []
    kept = re.compile("|".join(patterns).replace("*", ".*"))
    views = (view for parameter, view in _map_keys(names, model).items() if kept.search(parameter))
    return list(dict.fromkeys(name for view in views for name in view.names))


def list_expectations(config: Mapping[str, Any]) -> Iterator[Expectation]:
    architecture = Architecture(config)
    if config and not (config.get("auto_map") or config.get("quantization_config")):
        for name in [architecture.model_class] if architecture.model_class else architecture.classes.values():
            if model := expect(name, config):
                yield model


def _collapse_layer_pair(match: re.Match[str]) -> str:
    layer, is_second = divmod(int(match[1]), 2)
    modules = {"attn_alpha": "lambda_1", "mlp_alpha": "lambda_2", "mixer": "mlp" if is_second else "self_attn"}
    return f"layers.{layer}.{modules[match[2]]}"


_RENAMES_IN_CODE = {  # by their classes in transformers
    "LayerPairCollapse": partial(
        re.compile(r"layers\.(\d{1,9})\.(mixer|attn_alpha|mlp_alpha)(?![^.])").sub, _collapse_layer_pair
    ),
    "Inkling2IndexOffsetWeightRename": partial(
        re.compile(r"attn_res\.attn_queries\.(\d{1,9})").sub,
        lambda match: f"layers.{int(match[1]) + 1}.attention_input.query",
    ),
}


class _ScopedRule(ConversionRule):
    """A rule of one submodel. It sees the names below that submodel, with or without the base model's prefix."""

    def __init__(self, entry: Mapping[str, Any], prefixes: Sequence[str]) -> None:
        super().__init__(entry, "root", "")
        self.prefixes, self.rename = prefixes, None
        if self.special and self.special != IN_STEP:
            self.rename, self.special = _RENAMES_IN_CODE[self.special], None
        # This transposes only where the shapes demand it, so it leaves no shape to compare.
        self.steps = [["Transpose if needed"] if step == ["Fit"] else step for step in self.steps]

    def apply(self, name: str) -> tuple[int, list[str]] | None:
        if self.rename:
            return 0, [self.rename(name)]
        for prefix in self.prefixes:
            if name.startswith(prefix):
                match = super().apply(name.removeprefix(prefix))
                return match and (match[0], [prefix + target for target in match[1]])
        return None


def _map_keys(names: Collection[str], model: Expectation) -> KeyMapping:
    """Apply each submodel's rules, unless a model around it has applied the same."""
    table, base = load_table()["rules"], model.base_model_prefix
    rules: list[ConversionRule] = []
    claimed: list[tuple[str, str]] = []
    for path, model_class, model_type, _ in model.submodels:
        key = model_class if model_class in table else model_type
        outer = {name for name, scope in claimed if not scope or path.startswith(f"{scope}.")}
        if key in table and not outer & {key, model_class}:
            claimed += [(key, path), (model_class, path)]
            scope = f"{path}.".removeprefix(base).lstrip(".")
            prefixes = [f"{base}.{scope}".lstrip("."), scope] if path else [""]
            rules += [_ScopedRule(entry, prefixes) for entry in table[key]]
    return map_keys(names, [*rules, *(ConversionRule(entry, "root", "") for entry in table["legacy"])])


def _find_parameter(name: str, model: Expectation) -> str | None:
    """Add or remove the base model's prefix, as transformers does."""
    prefix = f"{model.base_model_prefix}."
    if name.startswith(prefix) and model.knows(name.removeprefix(prefix)):
        return name.removeprefix(prefix)
    return next(filter(model.knows, (prefix + name, name)), None)


def _compare(shapes: Mapping[str, Shape], model: Expectation) -> LoadingInfo:
    views: KeyMapping = {}
    for name, view in _map_keys(shapes, model).items():
        if parameter := _find_parameter(name, model):
            views[parameter] = view
        else:  # a name that needed no renaming
            views |= {stored: ParameterView(((stored,),)) for stored in view.names if model.knows(stored)}
    parameters = dict(model.list_parameters(views))
    loaded = {name for name, view in views.items() if view.unsupported not in _JOINS}
    experts = _count_experts(views)
    missing: list[str] = []
    mismatched: list[Mismatch] = []
    for name, expected in parameters.items():
        if name not in loaded:
            stand_ins = (other for other in model.list_stand_ins(name) if other not in parameters)  # else untied
            missing += [name] if loaded.isdisjoint(stand_ins) else []
        elif (view := views[name]).unsupported:
            missing += _list_missing_experts(view, None, experts[_find_module(name)])
        else:
            missing += _list_missing_experts(view, expected[0] if expected else None, experts[_find_module(name)])
            mismatched += _list_mismatches(name, view, shapes, expected) if expected is not None else []
    used = {stored for view in views.values() for stored in view.names}
    unexpected = [name for name in shapes if name not in used]
    return LoadingInfo(
        model, parameters, loaded, sorted(dict.fromkeys(missing), key=_order_by_layer), mismatched, unexpected
    )


def _order_by_layer(name: str) -> tuple[int, ...]:
    return split_indices(name)[1]


def _find_module(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _has_experts(view: ParameterView) -> bool:
    """Tell a stack of experts, also where transformers then rearranges it in a way of its own."""
    is_numbered_list = any(len(group) > 1 for group in view.groups) and all(".experts." in n for n in view.names)
    return view.stacked or (is_numbered_list and all(map(is_numbered, view.names)))


def _count_experts(views: KeyMapping) -> Counter[str]:
    """Find the most experts that any parameter of each module is stacked from."""
    counts: Counter[str] = Counter()
    for name, view in views.items():
        if _has_experts(view):
            counts[_find_module(name)] = max(counts[_find_module(name)], *map(len, view.groups))
    return counts


def _list_missing_experts(view: ParameterView, stated: int | None, stored: int) -> Iterator[str]:
    count = stated if stated and stated <= _MOST_EXPERTS else stored
    for group in view.groups if _has_experts(view) else ():
        if len(group) < count:
            experts = {split_indices(name)[1][-1] for name in group}
            before, _, after = group[0].rpartition(f".{min(experts)}.")
            yield from (f"{before}.{expert}.{after}" for expert in range(count) if expert not in experts)


def _fits(shape: Shape, expected: PartialShape) -> bool:
    return len(shape) == len(expected) and all(size in (None, n) for n, size in zip(shape, expected, strict=True))


def _list_mismatches(
    parameter: str, view: ParameterView, shapes: Mapping[str, Shape], expected: PartialShape
) -> Iterator[Mismatch]:
    """Compare each stored tensor with its share of the parameter."""
    wanted = list(expected)
    if view.exchanged:
        first, second = view.exchanged
        wanted[first], wanted[second] = wanted[second], wanted[first]
    if view.stacked and wanted[0] and len(view.groups[0]) > wanted[0]:
        yield Mismatch(f"the number of experts in {parameter}", (len(view.groups[0]),), (wanted[0],))
    if view.chunk and (size := wanted[view.axis]):
        wanted[view.axis] = size * view.chunk[1]
    elif len(view.groups) > 1 and (size := wanted[view.axis]):  # only experts' parts are sure to be equal
        wanted[view.axis] = size // len(view.groups) if view.stacked else None
    share = tuple(wanted[1:] if view.stacked else wanted)
    yield from (Mismatch(name, shapes[name], share) for name in view.names if not _fits(shapes[name], share))
