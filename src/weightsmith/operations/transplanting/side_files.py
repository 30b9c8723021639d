"""Putting the donor's tokenizer beside the model, so that the configs, the template and the stop tokens agree."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from weightsmith.alignment.settings import with_classifier_pad_id
from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.operations.transplanting.matching import Tokens
from weightsmith.sidefiles import CONFIG, TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer import chat, editing
from weightsmith.tokenizer.roles import read_roles, with_tokenizer_class_named
from weightsmith.tokenizer.splitting import list_template
from weightsmith.tokenizer.vocabulary import SENTENCEPIECE_FILES, read_token_flags

MISTRAL_TOKENIZER = "tekken.json"  # which transformers prefers to the other files
# For these types of model, transformers 5's AutoTokenizer builds this class whatever the files say.
IMPOSED_CLASSES = {
    "qwen2": "Qwen2Tokenizer",
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp"), "Qwen3_5Tokenizer"),
    "hyperclovax_vision_v2": "GPT2Tokenizer",
    "siglip2": "Siglip2Tokenizer",
}
_POSITIONS_FOLLOW_PAD = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "longformer", "mpnet", "m2m_100")
_ROLE_IDS = tuple(f"{role}_token_id" for role in ("bos", "eos", "pad", "unk", "sep", "cls", "mask"))


def keeps_template(model: Checkpoint, donor: Checkpoint) -> bool:
    return bool(chat.read_chat_template(model.files) and not chat.read_chat_template(donor.files))


def list_needed_ids(model: Checkpoint, donor: Checkpoint, old: Tokens, new: Tokens, kept: set[int]) -> list[int]:
    """List the model's tokens to append: those that it cannot do without, and that the donor has none for.

    They are the ones that its template or its config names, and the one that it expects before each text.
    """
    in_chat = chat.list_chat_tokens(model.files, old.vocabulary) if keeps_template(model, donor) else []
    start = old.vocabulary.ids.get(_find_ends(model.files, old)[0] or "")
    named = {old.vocabulary.ids[text] for text in in_chat} | ({*_list_config_ids(model.files.config), start} - kept)
    return sorted(id for id in old.spellings if id in named and old.vocabulary.tokens[id] not in new.vocabulary.ids)


def _list_config_ids(section: Mapping[str, Any]) -> Iterator[int]:
    """List the ids that the model's code looks for, such as that of an image."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _list_config_ids(value)
        elif type(value) is int and key.endswith(("_token_id", "_token_index")) and key not in _ROLE_IDS:
            yield value


def swap_tokenizer(
    model: Checkpoint, donor: Checkpoint, old: Tokens, new: Tokens, sources: dict[int, int]
) -> Checkpoint:
    """`sources` maps the result's ids to the model's. Those past the donor's last token are appended."""
    files = model.files.without([*model.files.tokenizer, *model.files.templates, MISTRAL_TOKENIZER])
    given = with_tokenizer_class_named(donor.files)
    tekken = {name: file for name, file in given.items() if name == MISTRAL_TOKENIZER}
    files = files.with_files({**given.tokenizer, **given.templates, **tekken})
    files = _with_length_of(files.patch(CONFIG, {}, remove=["tokenizer_class"]), model.files)
    texts = {id: old.vocabulary.tokens[source] for id, source in sources.items() if id >= new.vocabulary.size}
    # A token that only its role makes special would become plain text once the model's template takes that role.
    roles = {id: new.vocabulary.tokens[id] for id in new.roles.values() if keeps_template(model, donor)}
    listed = {id: text for id, text in roles.items() if text not in new.vocabulary.added} | texts
    flags = {text: old.vocabulary.added.get(text) or read_token_flags({"special": True}) for text in listed.values()}
    files = editing.with_tokens(files, new.vocabulary, {id: editing.Token(t, flags[t]) for id, t in listed.items()})

    files = editing.with_ids_changed(files, {source: id for id, source in reversed(sources.items())}.get)
    for role in ("bos_token", "eos_token", "pad_token"):
        files = editing.with_token_id(files, f"{role}_id", new.roles.get(role))
    # The model ends a text by the rows that it knows for that, whichever tokens now have them.
    old_stops = {*chat.read_stop_ids(model.files, old.vocabulary), old.roles.get("eos_token")}
    stops = [id for id in chat.read_stop_ids(given, new.vocabulary) if id in new.spellings]
    files = chat.with_stop_ids(files, [*stops, *(id for id, source in sources.items() if source in old_stops)])
    if keeps_template(model, donor):
        files = chat.with_chat_of(files, model.files)
    _check_positions(model, files)

    result = replace(model, files=files).with_note(f"config from {model.name}, and tokenizer from {donor.name}")
    if chat.read_chat_template(files):
        result = result.with_note(f"chat template from {(model if keeps_template(model, donor) else donor).name}")
    if texts:
        result = result.with_headline("tokens appended to the donor's, since the model needs them", texts.values())
    result = result.with_note("stop tokens", chat.list_stop_tokens(files))
    result = _warn_of_start(result, model, donor, old, new, sources)
    return with_classifier_pad_id(_warn_of_losses(result, model, donor, old, new))


def _with_length_of(files: SideFiles, model: SideFiles) -> SideFiles:
    """Keep the limit on a text's length, which belongs to the model."""
    key, settings = "model_max_length", model.json(TOKENIZER_CONFIG)
    if key in settings:
        return files.patch(TOKENIZER_CONFIG, {key: settings[key]})
    return files.patch(TOKENIZER_CONFIG, {}, remove=[key])


def _check_positions(model: Checkpoint, files: SideFiles) -> None:
    before, after = (side.setting("pad_token_id") for side in (model.files, files))
    if (kind := files.setting("model_type")) in _POSITIONS_FOLLOW_PAD and before != after:
        raise WeightsmithError(
            f"{model.label} is a {kind}, which counts positions from its pad id, {before}. Choose a donor whose pad "
            "token has that id too."
        )


def _warn_of_start(
    result: Checkpoint, model: Checkpoint, donor: Checkpoint, old: Tokens, new: Tokens, sources: Mapping[int, int]
) -> Checkpoint:
    """Warn where texts will not start as the model learned. Every later token attends to the first."""
    start, new_start = _find_ends(model.files, old)[0], _find_ends(donor.files, new)[0]
    row = sources.get(new.vocabulary.ids.get(new_start or "", -1))
    if start and row != (expected := old.vocabulary.ids.get(start)):
        heir = next((new.vocabulary.tokens.get(id) for id, source in sources.items() if source == expected), None)
        return result.with_warning(
            f"{model.name} expects {start} before each text, and the new tokenizer puts {new_start or 'nothing'} "
            f"there; start each prompt with {heir or start}"
        )
    if new_start and row is None:
        return result.with_warning(
            f"the new tokenizer puts {new_start} before each text, which {model.name} has never seen; "
            "encode prompts with add_special_tokens=False"
        )
    return result


def _warn_of_losses(result: Checkpoint, model: Checkpoint, donor: Checkpoint, old: Tokens, new: Tokens) -> Checkpoint:
    """Warn where chats and the ends of texts are not as the model learned, or the donor's rules may not apply."""
    old_end, end = _find_ends(model.files, old)[1], _find_ends(donor.files, new)[1]
    if chat.read_chat_template(model.files) not in (None, chat.read_chat_template(result.files)):
        result = result.with_warning(
            f"the chat template of {donor.name} replaces the one that {model.name} was trained with; to keep that "
            "one, give a donor that has no template"
        )
    if end and not old_end:
        result = result.with_warning(
            f"the new tokenizer puts {end} after each text, unlike that of {model.name}; "
            "encode prompts with add_special_tokens=False"
        )
    if chat.list_stop_tokens(model.files) and not chat.list_stop_tokens(result.files):
        result = result.with_warning(
            f"the tokenizer of {donor.name} has no token that ends a text, so nothing stops one"
        )
    imposed = IMPOSED_CLASSES.get(kind := str(result.files.config.get("model_type")))
    if imposed and not str(result.files.json(TOKENIZER_CONFIG).get("tokenizer_class")).startswith(imposed):
        result = result.with_warning(
            f"for a {kind} model, transformers 5's AutoTokenizer splits text as {imposed} does, whatever the files "
            "say; load the tokenizer with PreTrainedTokenizerFast.from_pretrained, or from the donor"
        )
    if kind != donor.files.config.get("model_type") and not {TOKENIZER, *SENTENCEPIECE_FILES} & set(result.files):
        result = result.with_warning(
            f"{donor.name} has no {TOKENIZER}, without which transformers 5 loads no tokenizer for some types of "
            "model, such as mistral; if it fails, save the donor's tokenizer with transformers first"
        )
    return result


def _find_ends(files: SideFiles, tokens: Tokens) -> tuple[str | None, str | None]:
    """Find the tokens that are put before and after each text."""
    if TOKENIZER in files:
        template = list_template(files.json(TOKENIZER)) or [None]
        return template[0], template[-1]
    settings, roles = files.json(TOKENIZER_CONFIG), read_roles(files, tokens.vocabulary)
    first, last = (roles.get(role) if settings.get(f"add_{role}") else None for role in ("bos_token", "eos_token"))
    return first, last
