"""Chat templates and stop tokens, and moving them from one model to another."""

import json
import re
from typing import Any

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.sidefiles import GENERATION_CONFIG, SideFiles
from weightsmith.tokenizer.editing import Token, read_special_token, with_special_token, with_token_id, with_tokens
from weightsmith.tokenizer.vocabulary import TOKENIZER_CONFIG, Vocabulary, read_vocabulary

TEMPLATE_FILE = "chat_template.jinja"
_TEMPLATE_FILES = re.compile(r"chat_template\.(jinja|json)|additional_chat_templates/.*")
_ROLES = ("bos_token", "eos_token", "pad_token", "unk_token")


def select_template_files(files: SideFiles) -> SideFiles:
    return SideFiles({name: file for name, file in files.items() if _TEMPLATE_FILES.fullmatch(name)})


def read_chat_template(files: SideFiles) -> str | None:
    """Read the template's text. Where a model has several named ones, return all of them, to search in."""
    if TEMPLATE_FILE in files:
        return files[TEMPLATE_FILE].contents().decode(errors="replace")
    found = (files.json(name).get("chat_template") for name in (TOKENIZER_CONFIG, "chat_template.json"))
    template = next(filter(None, found), None)
    return template if isinstance(template, str | None) else json.dumps(template, ensure_ascii=False)


def read_stop_ids(files: SideFiles, vocabulary: Vocabulary | None) -> list[int]:
    """List every id that ends generation according to any of the files, the tokenizer's own first."""
    own = vocabulary.ids.get(read_special_token(files, "eos_token") or "") if vocabulary else None
    stated: list[Any] = [own, files.json(GENERATION_CONFIG).get("eos_token_id"), files.setting("eos_token_id")]
    ids = (id for value in stated for id in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(id for id in ids if type(id) is int))


def list_chat_tokens(files: SideFiles, vocabulary: Vocabulary) -> list[str]:
    """List the tokens that a chat needs: the added ones in the template, and those that stop it."""
    template = read_chat_template(files) or ""
    by_role = (read_special_token(files, role) for role in _ROLES if role in template)
    stops = (vocabulary.tokens.get(id) for id in read_stop_ids(files, vocabulary))
    written = (text for text in vocabulary.added if text.strip() and text in template)
    return list(dict.fromkeys(text for text in (*written, *by_role, *stops) if text and text in vocabulary.ids))


def with_chat_of(files: SideFiles, donor: SideFiles) -> SideFiles:
    """Take the donor's template, if it has one, and add its stop tokens to those there are."""
    vocabulary, theirs = read_vocabulary(files), read_vocabulary(donor)
    stops, old_stops = read_stop_ids(donor, theirs), read_stop_ids(files, vocabulary)
    template = read_chat_template(donor)
    if vocabulary and theirs:
        needed = list_chat_tokens(donor, theirs)
        if absent := [text for text in needed if text not in vocabulary.ids]:
            raise WeightsmithError(
                f"The chat template and stop tokens need {abridge(absent)}, which the result's tokenizer lacks. "
                "Add them first with `weightsmith resize-vocab --add-token`."
            )
        split = (text for text in needed if text in theirs.added and text not in vocabulary.added)
        files = with_tokens(files, vocabulary, {vocabulary.ids[t]: Token(t, theirs.added[t]) for t in split})
        stops = [vocabulary.ids[theirs.tokens[id]] for id in stops if id in theirs.tokens]
    if template:
        files = files.without(select_template_files(files)).with_files(select_template_files(donor))
        inline = donor.json(TOKENIZER_CONFIG).get("chat_template")
        settings = {key: value for key, value in files.json(TOKENIZER_CONFIG).items() if key != "chat_template"}
        files = files.with_json(TOKENIZER_CONFIG, settings | ({"chat_template": inline} if inline else {}))
    for role in _ROLES:
        if (role == "eos_token" or role in (template or "")) and (text := read_special_token(donor, role)):
            files = with_special_token(files, role, text)
            if vocabulary and text in vocabulary.ids and role in ("bos_token", "pad_token"):
                files = with_token_id(files, f"{role}_id", vocabulary.ids[text])
    return with_stop_ids(files, [*stops, *old_stops])


def with_end_of_turn(files: SideFiles, donor: SideFiles) -> SideFiles:
    """Add the donor's stop tokens that this template writes. Some base models have a template but never stop."""
    template, vocabulary, theirs = read_chat_template(files), read_vocabulary(files), read_vocabulary(donor)
    if not (template and vocabulary and theirs):
        return files
    stops = read_stop_ids(files, vocabulary)
    texts = (theirs.tokens[id] for id in read_stop_ids(donor, theirs) if id in theirs.tokens)
    new = [vocabulary.ids[text] for text in texts if text in template and text in vocabulary.ids]
    return with_stop_ids(files, stops + new) if set(new) - set(stops) else files


def with_stop_ids(files: SideFiles, ids: list[int]) -> SideFiles:
    ids = list(dict.fromkeys(ids))
    return with_token_id(files, "eos_token_id", ids if len(ids) > 1 else ids[0]) if ids else files
