"""Telling what a weights file is from its first bytes; its name says nothing."""

from typing import Any

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers import safetensors, torch_file
from weightsmith.formats.containers.contents import Contents, make_damage_error
from weightsmith.storage.source import Source

_DOWNLOAD = "Download it with `hf download`, or give weightsmith the Hub id."
_IMPOSTORS = {
    b"version https://git-lfs": "a Git LFS pointer, not the weights. Run `git lfs pull` in its folder.",
    b"<": f"a web page, not the weights; a download saved an error or a login page. {_DOWNLOAD}",
    b"{": f"JSON text, not the weights; a download may have saved an error message. {_DOWNLOAD}",
    b"GGUF": "a GGUF file. Give it a name that ends in .gguf.",
}


def read_weights_file(source: Source, wanted: str | None = None) -> Contents:
    head = source.head(256)
    if head[8:9] == b"{" and head[7] == 0:
        return safetensors.read(source)
    if _is_torch_file(head):
        return torch_file.read(source, wanted)
    raise WeightsmithError(f"{source.label} is {describe_impostor(head)}")


def load_torch_file(source: Source) -> dict[Any, Any]:
    """Load the dict that a trainer saved with torch."""
    head = source.head(256)
    if not _is_torch_file(head):
        raise WeightsmithError(f"{source.label} is {describe_impostor(head)}")
    if not isinstance(contents := torch_file.load(source), dict):
        raise make_damage_error(source, "it does not hold a dict")
    return contents


def _is_torch_file(head: bytes) -> bool:
    return head.startswith(torch_file.ZIP_MAGIC) or torch_file.LEGACY_MAGIC in head[:32]


def describe_impostor(head: bytes, otherwise: str = "neither a safetensors file nor a torch checkpoint.") -> str:
    if not head.strip(b"\0"):
        return f"empty, as a download or a copy that did not finish leaves it. {_DOWNLOAD}"
    text = head.lstrip(b"\xef\xbb\xbf \t\r\n")
    known = (what for start, what in _IMPOSTORS.items() if text.startswith(start))
    return next(known, otherwise)
