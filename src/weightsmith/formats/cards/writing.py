"""The card of a result. It gets uploaded, so it names no local path."""

import json
import re
from collections.abc import Sequence
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import escape
from weightsmith.formats.cards.reading import Credit, Licence, credit_input, is_hub_id
from weightsmith.history import Origin, Step, list_origins, walk_history
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.sidefiles import RECIPE
from weightsmith.version import __version__

MOST_LISTED = 20  # inputs or steps; the record has them all

# Works under these may be combined with each other, and with those under any one other licence.
_PERMISSIVE = re.compile(r"apache-2\.0|mit|bsd(-\d-clause(-clear)?)?|isc|cc0-1\.0|cc-by-\d\.\d|unlicense|zlib|wtfpl")
_MERGES = ("merge", "calc", "chat-vector", "average", "map", "moe")
_TITLES = {
    Kind.WEIGHTS: "A model",
    Kind.ADAPTER: "An adapter",
    Kind.DELTA: "A delta",
    Kind.EXACT_DELTA: "An exact delta",
}
_APPLY = "It is not a model by itself. `weightsmith delta apply BASE DELTA -o OUT` adds it to its base."


def warn_of_licences(result: Checkpoint) -> Checkpoint:
    """Warn if the inputs are under several licences that each set terms for what is made from them."""
    holders = {licence: credit.name for credit in _credit_inputs(result.history) for licence in credit.licences}
    strict = {str(licence): name for licence, name in holders.items() if not _PERMISSIVE.fullmatch(licence.id)}
    text = "the inputs' licences may conflict, since each sets its own terms; read them before you publish the result"
    return result.with_warning(text, (f"{name} is under {one}" for one, name in strict.items() if len(strict) > 1))


def describe_for_hub(result: Checkpoint, is_quantised: bool) -> dict[str, Any]:
    """Return the metadata by which the Hub links the result to its bases and shows its licences."""
    credits, bases = _credit_inputs(result.history), _find_bases(result)
    is_merge = any(step.operation in _MERGES and len(step.inputs) > 1 for step in _list_steps(result))
    is_merge = is_merge or RECIPE in result.files
    if result.kind is Kind.ADAPTER:
        relation = {"base_model_relation": "adapter"}
    elif is_merge or len(bases) > 1:
        relation = {"base_model_relation": "merge"}
    elif all(step.operation in ("open", "convert") for step in _list_steps(result)):
        relation = {"base_model_relation": "quantized"} if is_quantised else {}
    else:  # the Hub has no word for any other change
        relation = {"base_model_relation": "finetune"}
    library = {Kind.WEIGHTS: "transformers", Kind.ADAPTER: "peft"}.get(result.kind)
    return {
        **({"base_model": bases, **relation} if bases else {}),
        **_describe_licences(list(dict.fromkeys(licence for credit in credits for licence in credit.licences))),
        **({"library_name": library} if library and result.format == "huggingface" else {}),
        "tags": [*(["merge"] if is_merge else []), "weightsmith"],
    }


def write_card(result: Checkpoint, is_quantised: bool, command: str | None) -> str:
    # JSON's strings and lists are YAML too.
    metadata = "".join(f"{key}: {json.dumps(value)}\n" for key, value in describe_for_hub(result, is_quantised).items())
    inputs = "\n".join(_list_some([_describe_input(credit) for credit in _credit_inputs(result.history)], "- "))
    steps = dict.fromkeys(f"`{step.operation}`" for step in _list_steps(result) if step.operation != "open")
    parts = [f"---\n{metadata}---", f"# {_TITLES[result.kind]} made with weightsmith"]
    parts += [_APPLY] if result.kind in (Kind.DELTA, Kind.EXACT_DELTA) else []
    parts += ["## Inputs", inputs, "## How it was made"]
    if command:
        parts += [f"With weightsmith {__version__}. Local inputs go by their names alone.", _fence(command, "sh")]
    else:
        parts.append(f"With weightsmith {__version__}, from Python{': ' if steps else ''}{', '.join(steps)}.")
    if RECIPE in result.files and _is_fresh_merge(result):
        parts += ["This is the recipe:", _fence(result.files[RECIPE].contents().decode(), "yaml")]
    return "\n\n".join([*parts, "`weightsmith.json` records each step, and what became of every tensor.\n"])


def is_merge_without_recipe(result: Checkpoint) -> bool:
    """Tell whether a merge was asked to save no card, which leaves out its recipe too."""
    return RECIPE not in result.files and _is_fresh_merge(result)


def _is_fresh_merge(result: Checkpoint) -> bool:
    """Tell whether nothing but the format has changed since the merge."""
    later = (step for step in reversed(_list_steps(result)) if step.operation not in ("convert", "search"))
    return next((step.operation == "merge" for step in later), False)


def _list_steps(result: Checkpoint) -> list[Step]:
    return [step for step in walk_history(result.history) if isinstance(step, Step)]


def _credit_inputs(history: Step | Origin) -> list[Credit]:
    return list(dict.fromkeys(credit_input(origin) for origin in list_origins(history) if origin.weights))


def _find_bases(result: Checkpoint) -> list[str]:
    """An adapter or a delta has the one model that it is applied to."""
    history = result.history
    if result.kind is not Kind.WEIGHTS and isinstance(history, Step) and "base" in history.inputs:
        history = history.inputs["base"]
    bases = list(dict.fromkeys(name for credit in _credit_inputs(history) for name in credit.ancestors))
    named = result.files.json(ADAPTER_CONFIG).get("base_model_name_or_path") if result.kind is Kind.ADAPTER else None
    return bases or ([named] if isinstance(named, str) and is_hub_id(named) else [])


def _describe_licences(licences: Sequence[Licence]) -> dict[str, Any]:
    ids, others = list(dict.fromkeys(one.id for one in licences)), [one for one in licences if one.id == "other"]
    named = {"license_name": others[0].name, "license_link": others[0].link} if len(others) == 1 else {}
    stated = {"license": ids[0] if len(ids) == 1 else ids, **named}
    return {key: value for key, value in stated.items() if value}


def _describe_input(credit: Credit) -> str:
    name = re.sub(r"([^\w\s/.,-]|_)", r"\\\1", escape(credit.name))
    shown = f"[{name}](https://huggingface.co/{credit.hub_id})" if credit.hub_id else name
    return f"{shown}, {'under ' + ' and '.join(map(str, credit.licences)) if credit.licences else 'licence not stated'}"


def _list_some(lines: Sequence[str], bullet: str) -> list[str]:
    rest = [f"and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    return [bullet + line for line in (*lines[:MOST_LISTED], *rest)]


def _fence(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"
