"""The grammar of a recipe. A key that mergekit ignores gets a warning, unless it looks misspelt."""

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Literal

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import NAMED_FLOATS
from weightsmith.naming.expected import MOST_LAYERS
from weightsmith.operations.methods.plug_ins import list_methods
from weightsmith.operations.methods.table import METHODS, PARAMETERS, RANGES, SWITCHES, Defaults
from weightsmith.operations.recipes import schema
from weightsmith.operations.recipes.reading import YamlValue, describe_unknown
from weightsmith.operations.recipes.schema import Gradient, InputModel, ModelReference, Recipe, TokenRule, TokenSource
from weightsmith.operations.recipes.templates import NAMED_TEMPLATES
from weightsmith.storage.adapter_suffix import split_adapter

# A stray model or slice is not forgiven, since the merge would lack it.
_INPUT_KEYS = ("models", "slices", "modules", "sources", "model", "lora")
# Published recipes often have these where mergekit ignores them.
_MISPLACED = {
    **dict.fromkeys(PARAMETERS, "it belongs under parameters"),
    **dict.fromkeys(
        ("merge_method", "base_model", "dtype", "out_dtype", "tokenizer", "tokenizer_source", "chat_template"),
        "it belongs at the top level",
    ),
    **dict.fromkeys(
        ("random_seed", "out_path", "out_shard_size", "copy_tokenizer", "allow_crimes", "trust_remote_code"),
        "it belongs on the command line",
    ),
    "layer_range": "only the sources of slices have one",
    "embed_slerp": "embeddings are merged by the method, like any tensor",
}


def parse_recipes(documents: Sequence[object], label: str, warnings: list[str]) -> list[Recipe]:
    if not documents:
        raise WeightsmithError(f"{label} is empty.")
    parser, counter = RecipeParser(warnings), YamlValue(None, label).counter
    labels = [f"{label}, document {n}" for n in range(1, len(documents) + 1)] if len(documents) > 1 else [label]
    return [
        parser.read_recipe(YamlValue(value, where, "", counter)) for value, where in zip(documents, labels, strict=True)
    ]


class RecipeParser:
    def __init__(self, warnings: list[str]) -> None:
        self.warnings = warnings
        self.plug_in: Defaults = {}  # the parameters of the document's method, if it is a user's

    def drop_ignored(self, entry: YamlValue, known: Collection[str], kind: str = "key") -> YamlValue:
        """Drop the keys that mergekit ignores, so that the result is the model that mergekit made."""
        if not entry.is_mapping:
            return entry
        where = f"in {entry.path}" if entry.path else "at the top level"
        for key, value in ((str(key), value) for key, value in entry.value.items() if key not in known):
            if key in _INPUT_KEYS:
                raise entry.error(describe_unknown(key, kind, known))
            if key not in _MISPLACED and (meant := _find_meant_key(key, value, known)):
                raise entry.error(describe_unknown(key, kind, [meant]))
            reason = _MISPLACED.get(key, f"there is no such {kind}")
            self.warnings.append(f"{key[:80]} {where} has no effect, here or in mergekit: {reason}")
        return replace(entry, value={key: value for key, value in entry.value.items() if key in known})

    def read_fields(self, entry: YamlValue, *known: str) -> dict[str, YamlValue]:
        return self.drop_ignored(entry, known).fields(*known)

    def read_parameters(self, entry: YamlValue) -> schema.Parameters:
        given = self.drop_ignored(entry, [*self.plug_in, *PARAMETERS], "parameter").mapping()
        return {name: self.read_rules(name, setting) for name, setting in given.items()}

    def read_rules(self, name: str, entry: YamlValue) -> tuple[Gradient, ...]:
        items = entry.items() if entry.is_list else [entry]
        if not any(item.is_mapping for item in items):
            return (Gradient(None, self.read_gradient(name, entry)),)
        rules = (self.read_fields(item, "filter", "value") for item in items)
        return tuple(Gradient(_parse_filter(rule["filter"]), self.read_gradient(name, rule["value"])) for rule in rules)

    def read_gradient(self, name: str, entry: YamlValue) -> tuple[float, ...]:
        if not (points := entry.items() if entry.is_list else [entry]):
            raise entry.error("the list is empty")
        is_switch = isinstance(self.plug_in[name], bool) if name in self.plug_in else name in SWITCHES
        bounds = () if name in self.plug_in else RANGES.get(name, ())
        return tuple(point.switch() if is_switch else point.number(*bounds) for point in points)

    def read_recipe(self, entry: YamlValue) -> Recipe:
        if entry.is_mapping and "experts" in entry.value and "merge_method" not in entry.value:
            raise entry.error("this is a config for a mixture of experts. Run it with `weightsmith moe`")
        keys = self.read_fields(entry, *Recipe.__annotations__, "tokenizer_source")
        _require_one(entry, keys, "models", "slices", "modules")
        if keys["tokenizer"] and keys["tokenizer_source"]:
            raise entry.error("give tokenizer or tokenizer_source, not both")
        tokenizer = (
            schema.Tokenizer(self.read_tokenizer_source(keys["tokenizer_source"])) if keys["tokenizer_source"] else None
        )
        method = read_method(keys["merge_method"])
        self.plug_in = METHODS[method].defaults if METHODS[method].is_plug_in else {}
        return Recipe(
            name=keys["name"].text() if keys["name"] else None,
            merge_method=method,
            base_model=self.read_reference(keys["base_model"]) if keys["base_model"] else None,
            models=tuple(map(self.read_model, keys["models"].items())),
            slices=self.read_slices(keys["slices"]),
            modules={name: self.read_module(module) for name, module in keys["modules"].mapping().items()},
            parameters=self.read_parameters(keys["parameters"]),
            dtype=parse_dtype(keys["dtype"]),
            out_dtype=parse_dtype(keys["out_dtype"]),
            tokenizer=self.read_tokenizer(keys["tokenizer"]) if keys["tokenizer"] else tokenizer,
            chat_template=_parse_chat_template(keys["chat_template"]),
        )

    def read_module(self, entry: YamlValue) -> schema.Module:
        keys = self.read_fields(entry, "models", "slices", "parameters")
        _require_one(entry, keys, "models", "slices")
        models = tuple(map(self.read_model, keys["models"].items()))
        return schema.Module(models, self.read_slices(keys["slices"]), self.read_parameters(keys["parameters"]))

    def read_model(self, entry: YamlValue) -> InputModel:
        if not entry.is_mapping:
            return InputModel(self.read_reference(entry))
        keys = self.read_fields(entry, "model", "parameters")
        return InputModel(self.read_reference(keys["model"]), None, self.read_parameters(keys["parameters"]))

    def read_slices(self, entry: YamlValue) -> tuple[schema.OutputSlice, ...]:
        slices, layers = [], 0
        for item in entry.items():
            keys = self.read_fields(item, "sources", "base_model", "parameters", "residual_weight")
            if keys["residual_weight"]:
                self.warnings.append("residual_weight has no effect, here or in mergekit")
            sources = tuple(map(self.read_source, keys["sources"].items()))
            lengths = {len(range(*source.layer_range)) for source in sources if source.layer_range}
            if len(lengths) != 1:
                raise item.error("a slice needs sources, all with the same number of layers")
            if (layers := layers + lengths.pop()) > MOST_LAYERS:
                raise entry.error(f"the slices are past weightsmith's limit of {MOST_LAYERS:,} layers")
            base = self.read_reference(keys["base_model"]) if keys["base_model"] else None
            slices.append(schema.OutputSlice(sources, base, self.read_parameters(keys["parameters"])))
        return tuple(slices)

    def read_source(self, entry: YamlValue) -> InputModel:
        keys = self.read_fields(entry, "model", "layer_range", "parameters")
        bounds = [bound.integer(0, MOST_LAYERS) for bound in keys["layer_range"].items()]
        if len(bounds) != 2 or bounds[0] > bounds[1]:
            raise keys["layer_range"].error("expected [first, end], such as [0, 16]; the end is not included")
        return InputModel(
            self.read_reference(keys["model"]), (bounds[0], bounds[1]), self.read_parameters(keys["parameters"])
        )

    def read_reference(self, entry: YamlValue) -> ModelReference:
        if not entry.is_mapping:
            text = entry.text()
            return ModelReference(*pair) if (pair := split_adapter(text)) else ModelReference(text)
        keys = self.read_fields(entry, "model", "lora", "override_architecture")
        if keys["override_architecture"]:
            self.warnings.append("override_architecture has no effect, since the tensors are listed from the files")
        lora = self.read_location(keys["lora"]) if keys["lora"] else None
        return ModelReference(self.read_location(keys["model"]), lora)

    def read_location(self, entry: YamlValue) -> str:
        if not entry.is_mapping:
            return entry.text()
        keys = self.read_fields(entry, "path", "revision")
        return keys["path"].text() + (f"@{keys['revision'].text()}" if keys["revision"] else "")

    def read_tokenizer(self, entry: YamlValue) -> schema.Tokenizer:
        if not entry.is_mapping:
            return schema.Tokenizer(self.read_tokenizer_source(entry))
        keys = self.read_fields(entry, "source", "tokens", "pad_to_multiple_of")
        multiple = keys["pad_to_multiple_of"]
        return schema.Tokenizer(
            self.read_tokenizer_source(keys["source"]) if keys["source"] else "union",
            {text: self.read_token(rule) for text, rule in keys["tokens"].mapping().items()},
            multiple.integer(1, 1 << 20) if multiple else None,
        )

    def read_tokenizer_source(self, entry: YamlValue) -> ModelReference | Literal["union", "base"]:
        if entry.value in ("union", "base"):
            return "union" if entry.value == "union" else "base"
        if isinstance(entry.value, str):  # the oldest recipes write model:NAME
            entry = replace(entry, value=entry.value.removeprefix("model:"))
        return self.read_reference(entry)

    def read_token(self, entry: YamlValue) -> TokenRule:
        rule = self.read_fields(entry, "source", "force")
        source, force = rule["source"], bool(rule["force"]) and rule["force"].switch()
        if not (source.is_mapping and "kind" in source.value):
            return TokenRule(TokenSource("model_token", self.read_reference(source)), force)
        if source.mapping()["kind"].choice("kind", ("model_token", "zero")) == "zero":
            self.read_fields(source, "kind")
            return TokenRule(TokenSource("zero"), force)
        keys = self.read_fields(source, "kind", "model", "token", "token_id")
        if keys["token"] and keys["token_id"]:
            raise source.error("give token or token_id, not both")
        token = keys["token"].text() if keys["token"] else None
        id = keys["token_id"].integer(0, limits.TOKEN_ID.most) if keys["token_id"] else None
        return TokenRule(TokenSource("model_token", self.read_reference(keys["model"]), token, id), force)


def read_method(entry: YamlValue) -> str:
    return entry.choice("method", list_methods(entry.text().strip().lower()))


def _require_one(entry: YamlValue, keys: dict[str, YamlValue], *names: str) -> None:
    if sum(bool(keys[name].value) for name in names) != 1:
        raise entry.error(f"give exactly one of {', '.join(names[:-1])} and {names[-1]}")


def _find_meant_key(key: str, value: object, known: Collection[str]) -> str | None:
    """Find the key of which this one is a near miss. For a whole section, as in `params`, less likeness will do."""
    likeness = 0.6 if isinstance(value, Mapping) else 0.8
    for candidates in (known, [*_MISPLACED, *_INPUT_KEYS]):
        if close := difflib.get_close_matches(key[:80].lower(), candidates, 1, likeness):
            return close[0]
    return None


def parse_dtype(entry: YamlValue) -> str | None:
    if not entry:
        return None
    return NAMED_FLOATS[replace(entry, value=entry.text().removeprefix("torch.")).choice("dtype", NAMED_FLOATS)].name


def _parse_chat_template(entry: YamlValue) -> str | None:
    if not entry:
        return None
    return entry.text() if "{" in entry.text() else entry.choice("chat template", ("auto", *NAMED_TEMPLATES))


def _parse_filter(entry: YamlValue) -> str | None:
    return None if entry.value in (None, "", "*") else entry.text()
