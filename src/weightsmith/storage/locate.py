"""From what the user typed to a folder of files."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.storage.hub_ids import HubId, parse_hub_address, parse_hub_id
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import Folder

WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pdparams")
GGUF_SUFFIX = ".gguf"
BUCKET_SCHEME = "s3://"

_streaming = ContextVar("streaming", default=False)


@contextmanager
def streaming(enabled: bool = True) -> Iterator[None]:
    """Hub models that are opened within this block, by you or on your behalf, are read by range, not downloaded."""
    token = _streaming.set(enabled)
    try:
        yield
    finally:
        _streaming.reset(token)


def is_in_bucket(location: str) -> bool:
    """Tell whether a location is in S3, and refuse other URLs, which as paths would name local folders."""
    if location.startswith(BUCKET_SCHEME) and location.removeprefix(BUCKET_SCHEME)[:1].isalnum():
        return True
    if re.match(r"[a-z][a-z\d+]+://|s3:/", location, re.IGNORECASE):
        raise WeightsmithError(
            f"Cannot use {location}. Give a path, a Hub id such as org/model, or s3://bucket/folder."
        )
    return False


def locate(location: str | os.PathLike[str], *, stream: bool = False) -> tuple[Folder, str | None]:
    """Find a location's folder, and the name of the file in it if the location is a file."""
    text = os.fspath(location)
    path = Path(os.path.expanduser(text))
    if not text:
        raise WeightsmithError("A model's location is empty. Is a shell variable unset?")
    address = parse_hub_address(text)
    if not address and is_in_bucket(text):
        from weightsmith.storage.s3 import locate_in_bucket

        return locate_in_bucket(text)
    if os.path.isdir(path):
        return LocalFolder(path), None
    if os.path.lexists(path):
        beside = [entry.name for entry in os.scandir(path.parent) if not entry.is_dir()]
        return LocalFolder(path.parent, sorted(beside)), path.name
    if isinstance(location, str) and (hub_id := address or _guess_hub_id(text)):
        from weightsmith.storage.hub import locate_on_hub

        try:
            return locate_on_hub(hub_id, stream or _streaming.get())
        except WeightsmithError as error:
            raise WeightsmithError(f"{error}{_suggest(path)}") from None
    raise WeightsmithError(f"{text} does not exist on this machine.{_suggest(path)}")


def _guess_hub_id(text: str) -> HubId | None:
    """Read a path that does not exist as a Hub id, unless it starts with a local folder or a weights file."""
    hub_id = parse_hub_id(text)
    if (
        not hub_id
        or hub_id.repository.endswith((*WEIGHTS_SUFFIXES, GGUF_SUFFIX))
        or (hub_id.path and os.path.isdir(hub_id.repository))
    ):
        return None
    return hub_id


def _suggest(path: Path) -> str:
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    return f" Did you mean {path.with_name(close[0])}?" if close else ""
