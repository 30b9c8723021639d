"""The ways to name a model on the Hub: `org/repo/subfolder@revision`, or an address from the browser."""

import os
import re
from typing import NamedTuple
from urllib.parse import unquote

from weightsmith.errors import WeightsmithError

_REPOSITORY = r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)"
_ID = re.compile(rf"{_REPOSITORY}(/(?P<path>[^@\\]+))?(@(?P<revision>\S+))?", re.ASCII)
_HOST = r"(https?://)?(www\.)?(huggingface|hf)\.co"
_PAGE = re.compile(
    rf"(?!(datasets|spaces|papers|collections)/){_REPOSITORY}"
    r"(/(tree|blob|resolve|raw|commit)/(?P<revision>refs/(pr|convert|heads|tags)/[^/]+|[^/]+)(/(?P<path>.+))?)?",
    re.ASCII,
)


class HubId(NamedTuple):
    repository: str
    revision: str | None
    path: str  # of a folder or a file in the repository, or empty

    @property
    def prefix(self) -> str:
        return f"{self.path}/" if self.path else ""

    def __str__(self) -> str:
        name = f"{self.repository}/{self.path}" if self.path else self.repository
        return f"{name}@{self.revision}" if self.revision else name


def parse_hub_id(text: str) -> HubId | None:
    match = _ID.fullmatch(text)
    return match and _make_id(match["repository"], match["revision"], (match["path"] or "").rstrip("/"))


def parse_repository_id(text: str) -> HubId | None:
    """Read an id without a subfolder. One with a subfolder may as well be a path on another machine."""
    return hub_id if (hub_id := parse_hub_id(text)) and not hub_id.path else None


def parse_hub_address(text: str) -> HubId | None:
    """Read the address of a model's page, folder or file. Return None if the address is not the Hub's."""
    endpoint = os.environ.get("HF_ENDPOINT", "").rstrip("/")
    hosts = f"{_HOST}|{re.escape(endpoint)}" if endpoint else _HOST
    if not (address := re.fullmatch(rf"({hosts})/(?P<page>[^?#]*?)/?([?#].*)?", text)):
        return None
    if match := _PAGE.fullmatch(address["page"]):
        revision = None if match["revision"] in (None, "main") else unquote(match["revision"])
        if hub_id := _make_id(match["repository"], revision, unquote(match["path"] or "")):
            return hub_id
    raise WeightsmithError(f"{text} is not the address of a model on the Hub. Give its id, such as org/model.")


def _make_id(repository: str, revision: str | None, path: str) -> HubId | None:
    """Return None if a part would lead out of the repository's folder in the cache."""
    parts = [part for text in (revision, path) if text for part in re.split(r"[/\\]", text)]
    return None if {"", ".", ".."} & set(parts) else HubId(repository, revision, path)
