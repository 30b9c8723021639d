"""What headers and side files can show to be wrong. Each check yields sentences: what it saw, and what follows."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.errors import WeightsmithError, abridge, pluralise
from weightsmith.history import TRAINERS_FORMATS, list_origins
from weightsmith.naming.completeness import Finding, list_findings, needs_head
from weightsmith.naming.matching import without_wrappers
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.naming.prefixes import without_prefix
from weightsmith.naming.structure import Structure
from weightsmith.reports.folding import fold_names
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG
from weightsmith.tokenizer.chat import read_chat_template, read_stop_ids
from weightsmith.tokenizer.editing import read_special_token
from weightsmith.tokenizer.vocabulary import Vocabulary


def find_problems(stored: Checkpoint, model: Structure, vocabulary: Vocabulary | None) -> Iterator[str]:
    yield from _check_files(stored)
    if empty := [name for name, tensor in stored.tensors.items() if tensor.shape == (0,)]:
        yield (
            f"{pluralise(len(empty), 'tensor')} of shape [0], as ZeRO-3 leaves parameters that were not gathered "
            f"before saving: {abridge(fold_names(empty))}."
        )
    if model.checkpoint.kind is Kind.WEIGHTS:
        yield from _check_rows(model, vocabulary)
        yield from _check_stop_tokens(model, vocabulary)


def check_architecture(model: Checkpoint) -> list[Finding]:
    """Find what a writing command would say of the model, unless ZeRO-3's empty tensors would drown it."""
    is_gathered = all(tensor.shape != (0,) for tensor in model.tensors.values())
    is_checked = model.kind is Kind.WEIGHTS and model.format == "huggingface" and is_gathered
    return list(list_findings(model, guess=True)) if is_checked else []


def describe_finding(finding: Finding) -> str:
    text, names = finding.note.text, abridge(fold_names(finding.note.names))
    return f"{text if text.startswith(CONFIG) else text[0].upper() + text[1:]}{names and ': '}{names}."


def implies_head(model: Structure) -> bool:
    """Tell whether a loader will make a head out of the embedding."""
    return model.checkpoint.kind is not Kind.ADAPTER and needs_head(model) and model.ties.implied_head is not None


def _check_files(stored: Checkpoint) -> Iterator[str]:
    for name, file in stored.files.items():
        if name.endswith(".json") and json.detect_encoding(file.head(4)) != "utf-8":
            yield f"{name} is not plain UTF-8, so transformers rejects it. `weightsmith convert` writes a clean copy."
    origin = list_origins(stored.history)[0]
    if origin.format not in ("huggingface", *TRAINERS_FORMATS) or not (folder := origin.path) or folder.is_file():
        return
    if stored.kind is Kind.ADAPTER and ADAPTER_CONFIG not in stored.files:
        yield f"There is no {ADAPTER_CONFIG}, so the adapter's scale is unknown. Copy it from the training run."
    if stored.kind is not Kind.WEIGHTS:
        return
    if CONFIG not in stored.files:
        yield f"There is no {CONFIG}, so transformers cannot load it. `weightsmith convert --config MODEL` adds one."
    if origin.format in TRAINERS_FORMATS:  # no loader takes it as it is
        return
    if (folder / ADAPTER_CONFIG).exists():
        yield f"{ADAPTER_CONFIG} lies beside the weights, so transformers applies that adapter on top of them."
    if wrapped := sorted(stored.tensors.keys() - _list_unwrapped(stored)):
        yield (
            f"Names such as {wrapped[0]} have a training wrapper's prefix, which loaders do not expect. "
            "`weightsmith convert` removes it."
        )


def _list_unwrapped(stored: Checkpoint) -> Collection[str]:
    with suppress(WeightsmithError):  # it holds several models, which is reported as the reason that it cannot be used
        return without_prefix(without_wrappers(stored)).tensors.keys()
    return stored.tensors.keys()


def _check_rows(model: Structure, vocabulary: Vocabulary | None) -> Iterator[str]:
    rows = model.roles.rows
    if rows and vocabulary and (beyond := [text for id, text in sorted(vocabulary.tokens.items()) if id >= rows]):
        yield (
            f"The embedding has {rows:,} rows, so none for {pluralise(len(beyond), 'token')}: {abridge(beyond)}. "
            "`weightsmith resize-vocab` adds them."
        )


def _check_stop_tokens(model: Structure, vocabulary: Vocabulary | None) -> Iterator[str]:
    files, rows = model.files, model.roles.rows
    if rows and (beyond := [str(id) for id in read_stop_ids(files, vocabulary) if id >= rows]):
        yield f"The model has {rows:,} rows, so it can never produce the stop id {abridge(beyond)}."
    if not vocabulary or not read_chat_template(files):
        return
    where = GENERATION_CONFIG if GENERATION_CONFIG in files else CONFIG
    stated = files.json(where).get("eos_token_id") if where == GENERATION_CONFIG else files.setting("eos_token_id")
    text = read_special_token(files, "eos_token") or ""
    if text in vocabulary.ids and vocabulary.ids[text] not in (stated if isinstance(stated, list) else [stated]):
        yield (
            f"The tokenizer ends a text with {text} (id {vocabulary.ids[text]}), but eos_token_id in {where} is "
            f"{json.dumps(stated)}, so a chat turn may never stop."
        )
