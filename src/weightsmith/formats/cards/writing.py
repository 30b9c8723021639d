"""The card of a result, or the same credits as GGUF's keys. They get uploaded, so they name no local path."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import escape
from weightsmith.formats.cards.reading import HUB, Credit, Credits, is_hub_id
from weightsmith.history import Origin, Step, walk_history
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.sidefiles import RECIPE, SideFiles
from weightsmith.version import __version__

MOST_LISTED = 20  # inputs; the record has them all

# Works under these may be combined with each other, and with those under any one other licence.
_PERMISSIVE = re.compile(r"apache-2\.0|mit|bsd(-\d-clause(-clear)?)?|isc|cc0-1\.0|cc-by-\d\.\d|unlicense|zlib|wtfpl")
_MERGES = ("merge", "calc", "chat-vector", "average", "map", "moe")
_TITLES = {
    Kind.WEIGHTS: "A model",
    Kind.ADAPTER: "An adapter",
    Kind.DELTA: "A delta",
    Kind.EXACT_DELTA: "An exact delta",
}
_APPLY = "It is not a model by itself. `weightsmith delta apply BASE DELTA -o OUT` adds it to its base{}."


def warn_of_licences(result: Checkpoint, credits: Credits) -> Checkpoint:
    """Warn if the inputs are under several licences that each set terms for what is made from them."""
    holders = {licence: credit.name for credit in credits.values() for licence in credit.licences}
    strict = {str(licence): name for licence, name in holders.items() if not _PERMISSIVE.fullmatch(licence.id)}
    text = "the inputs' licences may conflict, since each sets its own terms; read them before you publish the result"
    return result.with_warning(text, (f"{name} is under {one}" for one, name in strict.items() if len(strict) > 1))


def describe_for_gguf(result: Checkpoint, credits: Credits) -> dict[str, Any]:
    """Return the keys in which GGUF names a model's licences and bases."""
    stated = _describe_licences(credits.values())
    keys: dict[str, Any] = {
        f"general.{key.replace('_', '.')}": value if isinstance(value, str) else ",".join(value)
        for key, value in stated.items()
    }
    if bases := _find_bases(result, credits):
        keys["general.base_model.count"] = len(bases)
    for number, base in enumerate(bases):
        organization, _, name = base.rpartition("/")
        fields = {"name": name, "organization": organization, "repo_url": f"{HUB}/{base}"}
        keys |= {f"general.base_model.{number}.{field}": value for field, value in fields.items() if value}
    return keys


def _describe_for_hub(result: Checkpoint, credits: Credits, is_quantised: bool) -> dict[str, Any]:
    """Return the metadata by which the Hub links the result to its bases and shows its licences."""
    bases = _find_bases(result, credits)
    is_merge = any(step.operation in _MERGES and len(step.inputs) > 1 for step in _list_steps(result.history))
    is_merge = is_merge or RECIPE in result.files
    if result.kind is Kind.ADAPTER:
        relation = {"base_model_relation": "adapter"}
    elif is_merge or len(bases) > 1:
        relation = {"base_model_relation": "merge"}
    elif _is_unchanged(result.history):
        relation = {"base_model_relation": "quantized"} if is_quantised else {}
    else:  # the Hub has no word for any other change
        relation = {"base_model_relation": "finetune"}
    library = {Kind.WEIGHTS: "transformers", Kind.ADAPTER: "peft"}.get(result.kind)
    return {
        **({"base_model": bases, **relation} if bases else {}),
        **_describe_licences(credits.values()),
        **({"library_name": library} if library and result.format == "huggingface" else {}),
        "tags": [*(["merge"] if is_merge else []), "weightsmith"],
    }


def write_card(result: Checkpoint, credits: Credits, is_quantised: bool, command: str | None) -> str:
    stated = _describe_for_hub(result, credits, is_quantised)
    metadata = "".join(f"{key}: {json.dumps(value)}\n" for key, value in stated.items())  # this JSON is YAML too
    inputs = _list_some(list(dict.fromkeys(map(_describe_input, credits.values()))))
    steps = dict.fromkeys(f"`{step.operation}`" for step in _list_steps(result.history) if step.operation != "open")
    parts = [f"---\n{metadata}---", f"# {_TITLES[result.kind]} made with weightsmith"]
    if result.kind in (Kind.DELTA, Kind.EXACT_DELTA):
        base = _credit_base(_find_subtracted(result), credits)
        parts.append(_APPLY.format(f", {_link(base)}" if base else ""))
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
    later = (step for step in reversed(_list_steps(result.history)) if step.operation not in ("convert", "search"))
    return next((step.operation == "merge" for step in later), False)


def _list_steps(history: Step | Origin) -> list[Step]:
    return [step for step in walk_history(history) if isinstance(step, Step)]


def _is_unchanged(history: Step | Origin) -> bool:
    return all(step.operation in ("open", "convert") for step in _list_steps(history))


def _find_subtracted(result: Checkpoint) -> Step | Origin | None:
    """Find the base that a delta or an adapter has just been made against."""
    is_difference = result.kind is not Kind.WEIGHTS
    return result.history.inputs.get("base") if is_difference and isinstance(result.history, Step) else None


def _credit_base(base: Step | Origin | None, credits: Credits) -> Credit | None:
    """Credit the input that the base is. One that was computed is none of them."""
    return credits.get(base.first_origin) if base and _is_unchanged(base) else None


def _find_bases(result: Checkpoint, credits: Credits) -> list[str]:
    """List the Hub's models that the result descends from, or the one that an adapter or a delta applies to."""
    if subtracted := _find_subtracted(result):
        base = _credit_base(subtracted, credits)  # the result does not fit that model's own ancestors
        return [base.hub_id] if base and base.hub_id else []
    if result.kind is Kind.ADAPTER:  # a GGUF LoRA no longer has its config
        files = result.files if ADAPTER_CONFIG in result.files else result.history.first_origin.side_files_by_name
        named = SideFiles(files).json(ADAPTER_CONFIG).get("base_model_name_or_path")
        return [named] if isinstance(named, str) and is_hub_id(named) else []
    return list(dict.fromkeys(name for credit in credits.values() for name in credit.ancestors))


def _describe_licences(credits: Iterable[Credit]) -> dict[str, Any]:
    licences = dict.fromkeys(licence for credit in credits for licence in credit.licences)
    ids, others = list(dict.fromkeys(one.id for one in licences)), [one for one in licences if one.id == "other"]
    named = {"license_name": others[0].name, "license_link": others[0].link} if len(others) == 1 else {}
    stated = {"license": ids[0] if len(ids) == 1 else ids, **named}
    return {key: value for key, value in stated.items() if value}


def _describe_input(credit: Credit) -> str:
    licences = " and ".join(map(str, credit.licences))
    return f"{_link(credit)}, {f'under {licences}' if licences else 'licence unknown'}"


def _link(credit: Credit) -> str:
    name = re.sub(r"([^\w\s/.,-]|_)", r"\\\1", escape(credit.name))
    return f"[{name}]({HUB}/{credit.hub_id})" if credit.hub_id else name


def _list_some(lines: Sequence[str]) -> str:
    rest = [f"and {len(lines) - MOST_LISTED:,} more"] if len(lines) > MOST_LISTED else []
    return "\n".join(f"- {line}" for line in (*lines[:MOST_LISTED], *rest))


def _fence(code: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code.rstrip()}\n{fence}"
