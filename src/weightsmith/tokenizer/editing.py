"""Adding and renaming tokens, in every file that lists them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from weightsmith.sidefiles import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION_CONFIG,
    SPECIAL_TOKENS,
    TOKENIZER,
    TOKENIZER_CONFIG,
    SideFiles,
)
from weightsmith.storage.source import memory_file
from weightsmith.tokenizer.vocabulary import SENTENCEPIECE_FILES, Vocabulary, read_vocabulary

_DECODER = "added_tokens_decoder"
_ID_KEYS = ("_token_id", "_token_ids", "_token_index", "suppress_tokens", "bad_words_ids")


class Token(NamedTuple):
    text: str
    flags: Mapping[str, bool]


def with_tokens(files: SideFiles, vocabulary: Vocabulary, tokens: Mapping[int, Token]) -> SideFiles:
    """Make each an added token at its id. One that had that id is renamed; new ids must follow without gaps."""
    if not tokens:
        return files
    old = {id: vocabulary.tokens[id] for id in tokens if id in vocabulary.tokens}
    files = rename_tokens(files, {text: tokens[id].text for id, text in old.items() if text != tokens[id].text})
    entries = {id: {"content": token.text, **token.flags} for id, token in sorted(tokens.items())}
    if TOKENIZER in files:
        contents = files.json(TOKENIZER)
        added = {token["id"]: token for token in contents.get("added_tokens") or ()}
        # transformers also adds the tokens that only the other files list. They have to come first.
        known = {vocabulary.ids[text]: {"content": text, **flags} for text, flags in vocabulary.added.items()}
        added = {id: {"id": id, **entry} for id, entry in (known | added | entries).items()}
        files = files.with_json(TOKENIZER, contents | {"added_tokens": [added[id] for id in sorted(added)]})
    if (decoder := files.json(TOKENIZER_CONFIG).get(_DECODER)) is not None:
        decoder |= {str(id): entry for id, entry in entries.items()}
        files = files.patch(TOKENIZER_CONFIG, {_DECODER: decoder})
    if ADDED_TOKENS in files or TOKENIZER not in files:
        listed = files.json(ADDED_TOKENS) | {token.text: id for id, token in tokens.items() if id not in old}
        files = files.with_json(ADDED_TOKENS, listed)
    if TOKENIZER not in files and not decoder:  # the old files have no flags, only this list
        special = [token.text for token in tokens.values() if token.flags["special"]]
        settings = files.json(SPECIAL_TOKENS) | files.json(TOKENIZER_CONFIG)
        listing = [*(settings.get("additional_special_tokens") or ()), *special]
        files = with_special_token(files, "additional_special_tokens", listing) if special else files
    return with_added_tokens_listed(files)


def with_added_tokens_listed(files: SideFiles) -> SideFiles:
    """List the added tokens of tokenizer.json for the loaders that read other files, as llama.cpp's converter does."""
    settings = files.json(TOKENIZER_CONFIG)
    needs_decoder = _DECODER in settings or any(name in files for name in SENTENCEPIECE_FILES)
    if TOKENIZER not in files or not (vocabulary := read_vocabulary(files)):
        return files
    added = sorted((vocabulary.ids[text], text) for text in vocabulary.added if text in vocabulary.ids)
    if needs_decoder:
        if _DECODER not in settings:  # transformers reads the map, and lets it win, only while there is no such list
            settings |= {role: _without_flags(value) for role, value in files.json(SPECIAL_TOKENS).items()}
        decoder = {str(id): {"content": text, **vocabulary.added[text]} for id, text in added}
        files = files.with_json(TOKENIZER_CONFIG, settings | {_DECODER: decoder | (settings.get(_DECODER) or {})})
    first = min(files.json(ADDED_TOKENS).values(), default=vocabulary.size)
    return files.patch(ADDED_TOKENS, {text: id for id, text in added if id >= first})


def _without_flags(tokens: Any) -> Any:
    return list(map(_without_flags, tokens)) if isinstance(tokens, list) else read_token_text(tokens) or tokens


def rename_tokens(files: SideFiles, names: Mapping[str, str]) -> SideFiles:
    def swap(value: Any) -> Any:
        if isinstance(value, dict):
            return {swap(key): swap(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return [swap(inner) for inner in value]
        return names.get(value, value) if isinstance(value, str) else value

    for name in files if names else ():
        if name in (TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, ADDED_TOKENS, "vocab.json"):
            files = files.with_json(name, swap(files.json(name)))
        elif name == "vocab.txt":
            lines = (swap(line.decode()) + "\n" for line in files[name].contents().splitlines())
            files = files.with_files({name: memory_file(name, "".join(lines).encode())})
        elif name in SENTENCEPIECE_FILES and files[name].head(1) == b"\n":  # tiktoken's files share the name
            from sentencepiece.sentencepiece_model_pb2 import ModelProto

            model = ModelProto.FromString(files[name].contents())
            for piece in model.pieces:
                piece.piece = swap(piece.piece)
            files = files.with_files({name: memory_file(name, model.SerializeToString())})
    return files


def read_special_token(files: SideFiles, role: str) -> str | None:
    """Read the text of `eos_token`, `pad_token` and the like."""
    return read_token_text(files.json(TOKENIZER_CONFIG).get(role) or files.json(SPECIAL_TOKENS).get(role))


def read_token_text(token: Any) -> str | None:
    """Read a token that a config gives as text, or as an object with flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def with_special_token(files: SideFiles, role: str, text: str | list[str]) -> SideFiles:
    if text == read_special_token(files, role):
        return files
    settings = files.json(TOKENIZER_CONFIG) | {role: text}
    return files.with_json(TOKENIZER_CONFIG, settings).patch(SPECIAL_TOKENS, {role: text})


def with_token_id(files: SideFiles, key: str, id: int | list[int] | None) -> SideFiles:
    """Set `eos_token_id` or the like in both configs."""
    return files.with_setting(key, id).patch(GENERATION_CONFIG, {key: id})


def with_ids_moved(files: SideFiles, old: Vocabulary, new: Vocabulary) -> SideFiles:
    """Make the token ids in both configs name the same tokens in another vocabulary."""
    return with_ids_changed(files, lambda id: id if (found := new.find(id, old)) is None else found)


def with_ids_changed(files: SideFiles, change: Callable[[int], int | None]) -> SideFiles:
    """Change the token ids in both configs. One that becomes None leaves its list, and so does a sequence with one."""

    def changed(value: Any, is_sequence: bool = False) -> Any:
        if not isinstance(value, list):
            return change(value) if type(value) is int else value
        items = [changed(item, is_sequence=True) for item in value]
        kept = [item for item in items if item is not None]
        return kept if kept == items else None if is_sequence else kept or None

    for name in (CONFIG, GENERATION_CONFIG):
        files = files.with_values(name, lambda key, value: changed(value) if key.endswith(_ID_KEYS) else value)
    return files
