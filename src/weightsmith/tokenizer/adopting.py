"""Moving to the tokenizer that a trainer saved, without what saving it and training with it left behind."""

from collections.abc import Iterator
from typing import Any

from weightsmith.sidefiles import SPECIAL_TOKENS, TOKENIZER, TOKENIZER_CONFIG, SideFiles
from weightsmith.tokenizer import editing
from weightsmith.tokenizer.splitting import splits_alike
from weightsmith.tokenizer.vocabulary import VOCABULARY_FILES, Vocabulary, is_reserved

_LISTS = ("extra_special_tokens", "additional_special_tokens")  # transformers 5's name, and 4's
# A tokenizer keeps the truncation and padding of its last call, and saves them in both of its files.
_BATCHING = {
    TOKENIZER: ("truncation", "padding"),
    TOKENIZER_CONFIG: (
        *("max_length", "stride", "truncation_side", "truncation_strategy"),
        *("padding_side", "pad_to_multiple_of", "pad_token_type_id"),
    ),
}


def adopt_tokenizer(files: SideFiles, old: Vocabulary, source: SideFiles, new: Vocabulary) -> SideFiles:
    """Make the files tokenize as the source's do. Where it only adds or names tokens, they are edited in place."""
    if _only_adds_tokens(files, old, source, new) and splits_alike(files, source):
        result = _with_special_tokens(editing.with_tokens(files, old, _list_new_tokens(old, source, new)), old, source)
    else:
        result = _with_batching_of(_replace_files(files, old, source, new), files)
    return _with_longer_limit(result, files, source) if files.tokenizer else result


def list_displaced(old: Vocabulary, new: Vocabulary) -> list[str]:
    """List the old tokens whose ids now mean something else. A reserved slot may get a name."""
    return [text for id, text in old.tokens.items() if new.tokens.get(id, text) != text and not is_reserved(text)]


def find_renamed(old: Vocabulary, new: Vocabulary) -> dict[str, str]:
    """Map each reserved slot that got a name to that name."""
    changed = ((text, new.tokens.get(id, text)) for id, text in old.tokens.items())
    return {text: name for text, name in changed if name != text and is_reserved(text)}


def _only_adds_tokens(files: SideFiles, old: Vocabulary, source: SideFiles, new: Vocabulary) -> bool:
    if not any(name in files for name in VOCABULARY_FILES):
        return False
    if old.tokens == new.tokens:
        return True
    has_gaps = new.tokens.keys() != old.tokens.keys() | range(old.size, new.size)
    has_moved = any(text in old.ids for id, text in new.tokens.items() if old.tokens.get(id) != text)
    is_richer = TOKENIZER in source and TOKENIZER not in files
    return not (has_gaps or has_moved or is_richer or list_displaced(old, new) or _has_new_pieces(old, new))


def _has_new_pieces(old: Vocabulary, new: Vocabulary) -> bool:
    """Tell whether the new vocabulary has tokens that a list of added tokens cannot supply."""
    return any(text not in old.ids and text not in new.added for text in new.ids)


def _list_new_tokens(old: Vocabulary, source: SideFiles, new: Vocabulary) -> dict[int, editing.Token]:
    """List the added tokens that are new or newly special. Those that the config names become special on loading."""
    named = {*dict(_list_roles(source)).values(), *_list_extra_tokens(source)}

    def is_new(text: str) -> bool:
        is_promoted = text not in old.added or (new.added[text]["special"] and not old.added[text]["special"])
        return text not in old.ids or (is_promoted and text not in named)

    return {new.ids[text]: editing.Token(text, new.added[text]) for text in new.added if is_new(text)}


def _with_special_tokens(files: SideFiles, old: Vocabulary, source: SideFiles) -> SideFiles:
    roles = dict(_list_roles(files))
    # GPT-2's and BERT's configs leave every role to the class, whose defaults a save spells out.
    uses_defaults = not roles and "tokenizer_class" not in files.json(TOKENIZER_CONFIG)
    for role, text in _list_roles(source):
        has_id = role in ("bos_token", "eos_token", "pad_token")
        is_default = uses_defaults and text in old.ids and (not has_id or files.setting(f"{role}_id") == old.ids[text])
        if roles.get(role) != text and not is_default:
            files = editing.with_special_token(files, role, text)
    listed = _list_extra_tokens(files)
    if new := [text for text in _list_extra_tokens(source) if text not in listed and text not in roles.values()]:
        key = next((key for key in _LISTS if isinstance(_read_settings(files).get(key), list)), _LISTS[-1])
        files = editing.with_special_token(files, key, [*listed, *new])
    return files


def _read_settings(files: SideFiles) -> dict[str, Any]:
    settings = files.json(SPECIAL_TOKENS) | {k: v for k, v in files.json(TOKENIZER_CONFIG).items() if v is not None}
    by_role = settings.get("extra_special_tokens")
    return by_role | settings if isinstance(by_role, dict) else settings


def _list_roles(files: SideFiles) -> Iterator[tuple[str, str]]:
    """Yield `eos_token`, `image_token` and the like, each with its text."""
    for key, token in _read_settings(files).items():
        if key.endswith("_token") and (text := editing.read_token_text(token)):
            yield key, text


def _list_extra_tokens(files: SideFiles) -> list[str]:
    lists = (tokens for tokens in map(_read_settings(files).get, _LISTS) if isinstance(tokens, list))
    return [text for tokens in lists for token in tokens if (text := editing.read_token_text(token))]


def _replace_files(files: SideFiles, old: Vocabulary, source: SideFiles, new: Vocabulary) -> SideFiles:
    """Take the source's files, and keep the others for as long as they describe the same tokens."""
    stale = [TOKENIZER, SPECIAL_TOKENS] if TOKENIZER_CONFIG in source else [TOKENIZER]
    if list_displaced(old, new):
        stale = list(files.tokenizer)
    elif _has_new_pieces(old, new):
        stale += [*VOCABULARY_FILES, "merges.txt"]
    result = editing.rename_tokens(files.without(stale), find_renamed(old, new)).with_files(source.tokenizer)
    settings = result.json(TOKENIZER_CONFIG)
    # transformers 4 cannot load these two spellings of transformers 5, which reads the older ones too.
    if settings.get("tokenizer_class") == "TokenizersBackend":
        result = result.patch(TOKENIZER_CONFIG, {"tokenizer_class": "PreTrainedTokenizerFast"})
    if isinstance(settings.get(_LISTS[0]), list):
        result = result.patch(TOKENIZER_CONFIG, {_LISTS[1]: _list_extra_tokens(result)}, remove=_LISTS[:1])
    return editing.with_added_tokens_listed(result)


def _with_batching_of(files: SideFiles, original: SideFiles) -> SideFiles:
    if TOKENIZER in files:
        stated = original.json(TOKENIZER)
        files = files.patch(TOKENIZER, {key: stated.get(key) for key in _BATCHING[TOKENIZER]})
    return _copy_keys(files, original, TOKENIZER_CONFIG, _BATCHING[TOKENIZER_CONFIG]) if original.tokenizer else files


def _with_longer_limit(files: SideFiles, original: SideFiles, source: SideFiles) -> SideFiles:
    """Keep `model_max_length`, which trainers lower to their longest example, unless the source raises it."""
    old, new = (side.json(TOKENIZER_CONFIG).get("model_max_length") for side in (original, source))
    is_raised = isinstance(old, int) and isinstance(new, int) and new > old
    return _copy_keys(files, source if is_raised else original, TOKENIZER_CONFIG, ("model_max_length",))


def _copy_keys(files: SideFiles, source: SideFiles, name: str, keys: tuple[str, ...]) -> SideFiles:
    """Make these keys of a JSON file as they are in the source's, which may lack them."""
    stated = source.json(name)
    return files.patch(name, {key: stated[key] for key in keys if key in stated}, set(keys) - stated.keys())
