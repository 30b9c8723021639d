"""The Hub's metadata at the top of an input's card. Anyone may have written it, so what does not parse says nothing."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from weightsmith.errors import WeightsmithError
from weightsmith.formats.cards import CARD
from weightsmith.history import Origin, Step, list_origins
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.storage.hub_ids import parse_repository_id
from weightsmith.storage.source import Folder

HUB = "https://huggingface.co"
LONGEST_METADATA = 1 << 18  # bytes; some cards list hundreds of scores there
_METADATA = re.compile(r"\s*---\s*\n(.*?)\n---", re.DOTALL)
_KEPT = re.compile(r"^(license|license_name|license_link|base_model|library_name):.*(\n[ \t-].*)*", re.MULTILINE)
_BASE_ADDRESS = re.compile(r"general\.base_model\.\d+\.repo_url")
_LICENCE_ID = re.compile(r"[a-z0-9][a-z0-9.-]{0,79}")


class Licence(NamedTuple):
    id: str  # from the Hub's list, where "other" stands for all that it lacks
    name: str | None = None
    link: str | None = None

    def __str__(self) -> str:
        return self.name or self.id


class Credit(NamedTuple):
    """What a card should say of one input."""

    name: str
    hub_id: str | None
    ancestors: tuple[str, ...]  # the Hub's models that it is, or was made from
    licences: tuple[Licence, ...]


Credits = Mapping[Origin, Credit]


def read_card(folder: Folder) -> str:
    """Return the few lines of the card's metadata that a result inherits."""
    with suppress(WeightsmithError, OSError):
        if CARD in folder.names and not folder.is_special(CARD):
            text = folder.file(CARD).head(LONGEST_METADATA).decode("utf-8-sig", "replace").replace("\r\n", "\n")
            if metadata := _METADATA.match(text):
                return "\n".join(match[0] for match in _KEPT.finditer(metadata[1]))
    return ""


def restore_card(keys: Mapping[str, Any]) -> str:
    """Return the same metadata from the keys of a GGUF file."""
    texts = {key: value for key, value in keys.items() if isinstance(value, str)}
    stated = {
        "license": [name.strip() for name in texts.get("general.license", "").split(",")],
        "license_name": texts.get("general.license.name"),
        "license_link": texts.get("general.license.link"),
        "base_model": [url.removeprefix(f"{HUB}/") for key, url in texts.items() if _BASE_ADDRESS.fullmatch(key)],
    }
    return json.dumps(stated)  # this JSON is YAML too


def credit_inputs(history: Step | Origin) -> Credits:
    return {origin: _credit(origin) for origin in list_origins(history)}


def _credit(origin: Origin) -> Credit:
    stated = _parse(origin.card)
    hub_id = "/".join(origin.name.split("/")[:2]) if origin.commit else None  # a card can name no subfolder
    if not origin.weights:
        ancestors: list[str] = []  # it gave only a config or a tokenizer
    elif ADAPTER_CONFIG in origin.side_files_by_name or stated.get("library_name") == "peft":
        ancestors = []  # PEFT writes there whatever path the base was loaded from
    else:
        ancestors = [hub_id] if hub_id else [name for name in _list_texts(stated.get("base_model")) if is_hub_id(name)]
    ids = filter(_LICENCE_ID.fullmatch, (text.lower() for text in _list_texts(stated.get("license"))))
    name = next(filter(_LICENCE_ID.fullmatch, _list_texts(stated.get("license_name"))), None)
    link = next((text for text in _list_texts(stated.get("license_link")) if re.fullmatch(r"https://\S+", text)), None)
    licences = (Licence(id, name, link) if id == "other" else Licence(id) for id in ids if id != "unknown")
    return Credit(origin.name, hub_id, tuple(ancestors), tuple(licences))


def is_hub_id(name: str) -> bool:
    hub_id = parse_repository_id(name)
    return bool(hub_id and "/" in name and not hub_id.revision and not os.path.exists(name))


def _parse(metadata: str) -> dict[str, Any]:
    if not metadata:
        return {}
    import yaml

    with suppress(yaml.YAMLError, RecursionError):
        return stated if isinstance(stated := yaml.load(metadata, yaml.BaseLoader), dict) else {}
    return {}


def _list_texts(value: Any) -> list[str]:
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, str)]
