"""Reading text and chats, and holding part of them out. None of it depends on a model."""

import json
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from weightsmith.errors import WeightsmithError
from weightsmith.formats.registry import Location
from weightsmith.limits import Limit

DATA_SIZE = Limit(256_000_000, "bytes in a file of text or chats")
FEWEST_HELD_OUT = 2  # examples; one would have no standard error

Chat = Sequence[Mapping[str, Any]]
Split = Literal["all", "search", "held_out"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_ROLES = ("assistant", "user", "system", "developer", "tool")
_SHAREGPT_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
_CHAT_EXAMPLE = '{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}'


def read_passages(text: Location | Sequence[str], length: int) -> list[str]:
    """Read a text file, a JSON file of documents or a list of them, as passages of at most `length` characters."""
    is_file = isinstance(text, str | os.PathLike)
    if isinstance(text, str | os.PathLike) and Path(text).suffix.lower() not in _JSON_SUFFIXES:
        documents: Iterable[str] = [_read_file(text)]
    else:
        documents = (_parse_document(record, place) for place, record in _list_records(text, "`text`"))
    if not (passages := [passage for document in documents for passage in _cut(document, length)]):
        raise WeightsmithError(f"{text if is_file else '`text`'} holds no text, so there is nothing to score.")
    return passages


def read_chats(chat: Location | Sequence[Chat]) -> list[Chat]:
    if not (chats := [_parse_chat(record, place) for place, record in _list_records(chat, "`chat`")]):
        where = chat if isinstance(chat, str | os.PathLike) else "`chat`"
        raise WeightsmithError(f"{where} holds no chat, so there is nothing to score. A line reads {_CHAT_EXAMPLE}")
    return chats


def list_unknown_roles(chats: Sequence[Chat]) -> list[str]:
    return sorted({message["role"] for chat in chats for message in chat}.difference(_ROLES))


def select(count: int, split: Split, limit: int | None, holdout: float, shuffle: bool = False) -> list[int]:
    """Choose examples by their numbers: the first `limit`, or a random `limit`, and of those the ones in the split."""
    draws, size = random.Random(0), min(count, limit or count)
    used = draws.sample(range(count), size) if shuffle else list(range(size))
    held_out = set(draws.sample(used, int(size * holdout)))
    return sorted(index for index in used if split == "all" or (index in held_out) == (split == "held_out"))


def _read_file(location: Location) -> str:
    path = Path(location).expanduser()
    if not os.path.isfile(path):
        raise WeightsmithError(f"{os.fspath(location)[:200]} is not a file. Give the path of the data to score.")
    DATA_SIZE.check(path.stat().st_size, str(location))
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise WeightsmithError(f"{location} is not text in UTF-8. Save it as UTF-8.")
    return text


def _list_records(data: Location | Sequence[Any], label: str) -> Iterator[tuple[str, Any]]:
    """Yield each line of a JSONL file, or each item of a list, after its place."""
    if not isinstance(data, str | os.PathLike):
        yield from ((f"{label}, item {number}", record) for number, record in enumerate(data, 1))
        return
    text = _read_file(data)
    if Path(data).suffix.lower() == ".json" and not _has_value_per_line(text):
        whole = _parse_json(text, str(data))
        yield from _list_records(whole if isinstance(whole, list) else [whole], str(data))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield (place := f"{data}, line {number}"), _parse_json(line, place)


def _has_value_per_line(text: str) -> bool:
    """Tell JSONL from one value, since `datasets` and others write either to a .json file."""
    first, _, rest = text.strip().partition("\n")
    return not first or bool(rest and first.startswith(("{", "[", '"')) and first.rstrip().endswith(("}", "]", '"')))


def _parse_json(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", error)
        raise WeightsmithError(f"{place} is not valid JSON: {problem}. Write one whole object on each line.") from None


def _parse_document(record: Any, place: str) -> str:
    if not isinstance(text := record.get("text") if isinstance(record, Mapping) else record, str):
        raise WeightsmithError(f'{place} has no "text". A document reads {{"text": "..."}}; chats go to `chat`.')
    return _check_characters(text, place)


def _check_characters(text: str, place: str) -> str:
    """JSON can hold half of a surrogate pair, as where an emoji was cut in two. No tokenizer takes that."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise WeightsmithError(f"{place} has {text[error.start]!a}, which is half a character. Remove it.") from None
    return text


def _cut(document: str, length: int) -> Iterator[str]:
    """Cut at the last blank line that fits, or else at a line's end or a space."""
    start, document = 0, document.strip()
    while start < len(document):
        end = start + length
        if end < len(document):
            breaks = (document.rfind(mark, start + length // 2, end + 1) for mark in ("\n\n", "\n", " "))
            end = next((position for position in breaks if position > start), end)
        if passage := document[start:end].strip("\n"):
            yield passage
        start = end


def _parse_chat(record: Any, place: str) -> Chat:
    messages = record.get("messages") or record.get("conversations") if isinstance(record, Mapping) else record
    if not isinstance(messages, list | tuple) or not all(isinstance(message, Mapping) for message in messages):
        raise WeightsmithError(f"{place} has no list of messages. A chat reads {_CHAT_EXAMPLE}")
    chat = [_parse_message(message, place) for message in messages]
    if not any(message["role"] == "assistant" for message in chat[1:]):
        raise WeightsmithError(f'{place} has no reply to score, which is a later message with the role "assistant".')
    return chat


def _parse_message(message: Mapping[str, Any], place: str) -> Mapping[str, Any]:
    if "from" in message:
        message = {"role": message["from"], "content": message.get("value")}
    if isinstance(parts := message.get("content"), list) and all(map(_is_text_part, parts)):
        message = {**message, "content": "".join(part["text"] for part in parts)}
    if message.get("tool_calls"):
        message = {**message, "content": message.get("content") or ""}
    if not all(isinstance(message.get(key), str) for key in ("role", "content")):
        raise WeightsmithError(f'{place}: each message needs a "role" and a "content" that are text.')
    _check_characters(message["content"], place)
    role = message["role"].strip().lower()  # or a reply by "Assistant" would go unscored
    return {**message, "role": _SHAREGPT_ROLES.get(role, role)}


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)
