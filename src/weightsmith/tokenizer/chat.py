"""Chat templates and stop tokens, and moving them from one model to another."""

import json
from collections.abc import Iterable
from pathlib import PurePosixPath
from typing import Any

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.sidefiles import GENERATION_CONFIG, TEMPLATE_FILE, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer.editing import Token, read_special_token, with_special_token, with_token_id, with_tokens
from weightsmith.tokenizer.vocabulary import Vocabulary, read_vocabulary

_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def read_chat_template(files: SideFiles) -> str | None:
    """Read the template's text. Where a model has several named ones, return all of them, to search in."""
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].contents().decode(errors="replace")
    found = (files.json(name).get("chat_template") for name in (TOKENIZER_CONFIG, "chat_template.json"))
    template = next(filter(None, found), None)
    return template if isinstance(template, str | None) else json.dumps(template, ensure_ascii=False)


def read_named_templates(files: SideFiles) -> dict[str, str]:
    """Read every template by its name, in a form that does not depend on which files hold them."""
    inline = files.json(TOKENIZER_CONFIG).get("chat_template")
    if TEMPLATE_FILE not in files and isinstance(inline, list):
        return {str(entry.get("name")): str(entry.get("template")) for entry in inline if isinstance(entry, dict)}
    others = {PurePosixPath(name).stem: file for name, file in files.templates.items() if "/" in name}
    texts = {name: file.contents().decode(errors="replace") for name, file in others.items()}
    texts["default"] = read_chat_template(files) or ""
    return {name: text.replace("\r\n", "\n") for name, text in texts.items() if text}


def read_stop_ids(files: SideFiles, vocabulary: Vocabulary | None) -> list[int]:
    """List every id that ends generation according to any of the files, the tokenizer's own first."""
    eos = vocabulary.ids.get(read_special_token(files, "eos_token") or "") if vocabulary else None
    stated: list[Any] = [eos, files.json(GENERATION_CONFIG).get("eos_token_id"), files.setting("eos_token_id")]
    ids = (id for value in stated for id in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(id for id in ids if type(id) is int))


def list_chat_tokens(files: SideFiles, vocabulary: Vocabulary) -> list[str]:
    """List the tokens that a chat needs: the added ones in the template, and those that stop it."""
    template = read_chat_template(files) or ""
    by_role = (read_special_token(files, role) for role in _ROLES if role in template)
    stops = (vocabulary.tokens.get(id) for id in read_stop_ids(files, vocabulary))
    written = (text for text in vocabulary.added if text.strip() and text in template)
    return list(dict.fromkeys(text for text in (*written, *by_role, *stops) if text and text in vocabulary.ids))


def with_chat_of(files: SideFiles, source: SideFiles) -> SideFiles:
    """Take the source's template, if it has one, and add its stop tokens to those there are."""
    vocabulary, other = read_vocabulary(files), read_vocabulary(source)
    stops, old_stops = read_stop_ids(source, other), read_stop_ids(files, vocabulary)
    template = read_chat_template(source)
    if vocabulary and other:
        needed = list_chat_tokens(source, other)
        if absent := [text for text in needed if text not in vocabulary.ids]:
            raise WeightsmithError(
                f"The chat template and stop tokens need {abridge(absent)}, which the result's tokenizer lacks. "
                "Add them first with `weightsmith resize-vocab --add-token`."
            )
        split = (text for text in needed if text in other.added and text not in vocabulary.added)
        files = with_tokens(files, vocabulary, {vocabulary.ids[t]: Token(t, other.added[t]) for t in split})
        stops = [vocabulary.ids[other.tokens[id]] for id in stops if id in other.tokens]
    files = with_template_of(files, source) if template else files
    for role in _ROLES:
        if (role == "eos_token" or role in (template or "")) and (text := read_special_token(source, role)):
            files = with_special_token(files, role, text)
            if vocabulary and text in vocabulary.ids and role in ("bos_token", "pad_token"):
                files = with_token_id(files, f"{role}_id", vocabulary.ids[text])
    return with_stop_ids(files, [*stops, *old_stops])


def list_stop_tokens(files: SideFiles) -> list[str]:
    vocabulary = read_vocabulary(files)
    return [vocabulary.tokens[id] for id in read_stop_ids(files, vocabulary) if vocabulary and id in vocabulary.tokens]


def add_stop_tokens(files: SideFiles, tokens: Iterable[str]) -> tuple[SideFiles, list[str]]:
    """Make those of the tokens stop a turn that the template writes, and return the ones that did not yet."""
    template, vocabulary = read_chat_template(files) or "", read_vocabulary(files)
    ids, stops = vocabulary.ids if vocabulary else {}, read_stop_ids(files, vocabulary)
    new = [text for text in dict.fromkeys(tokens) if text in template and text in ids and ids[text] not in stops]
    return with_stop_ids(files, [*stops, *map(ids.__getitem__, new)]) if new else files, new


def with_template_of(files: SideFiles, source: SideFiles) -> SideFiles:
    """Replace the template with the source's, which may have none."""
    settings = {key: value for key, value in files.json(TOKENIZER_CONFIG).items() if key != "chat_template"}
    if inline := source.json(TOKENIZER_CONFIG).get("chat_template"):
        settings["chat_template"] = inline
    files = files.without(files.templates).with_files(source.templates)
    return files.with_json(TOKENIZER_CONFIG, settings)


def with_stop_ids(files: SideFiles, ids: list[int]) -> SideFiles:
    ids = list(dict.fromkeys(ids))
    return with_token_id(files, "eos_token_id", ids if len(ids) > 1 else ids[0]) if ids else files
