"""From what the user typed to a folder of files."""

import difflib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from weightsmith.errors import WeightsmithError
from weightsmith.storage.local import LocalFolder
from weightsmith.storage.source import Folder

HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\S+))?", re.ASCII)
WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".pdparams")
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
    if is_in_bucket(text):
        from weightsmith.storage.s3 import locate_in_bucket

        return locate_in_bucket(text)
    if os.path.isdir(path):
        return LocalFolder(path), None
    if os.path.lexists(path):
        beside = [entry.name for entry in os.scandir(path.parent) if not entry.is_dir()]
        return LocalFolder(path.parent, sorted(beside)), path.name
    hub_id = HUB_ID.fullmatch(text)
    if hub_id and isinstance(location, str) and not text.endswith(WEIGHTS_SUFFIXES):
        from weightsmith.storage.hub import HubFolder

        try:
            return HubFolder(hub_id["repository"], hub_id["revision"], stream or _streaming.get()), None
        except WeightsmithError as error:
            raise WeightsmithError(f"{error}{_suggest(path)}") from None
    raise WeightsmithError(f"{text} does not exist on this machine.{_suggest(path)}")


def _suggest(path: Path) -> str:
    neighbours = os.listdir(path.parent) if os.path.isdir(path.parent) else []
    close = difflib.get_close_matches(path.name, neighbours, n=1, cutoff=0.75)
    return f" Did you mean {path.with_name(close[0])}?" if close else ""
