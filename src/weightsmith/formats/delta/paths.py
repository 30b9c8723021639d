"""The names of the side files in a delta, which become paths on the machine that applies it."""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import PurePosixPath

from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.record import RECORD

# Windows drops a final dot or space, opens devices by these names, and knows files by short names such as GIT~1.
_UNSAFE_PART = re.compile(r'|\..*|.*[. ]|.*([\\:*?"<>|]|~\d).*|(con|prn|aux|nul|com\d|lpt\d|con(in|out)\$) *(\..*)?')
# Part of the format: were this to grow with the containers that we read, published deltas would stop applying.
_SUFFIX = r"\.(safetensors|bin|pt|pth|ckpt|pdparams)"
_RESERVED = {  # by version, for the first part of a name
    1: re.compile(rf".*({_SUFFIX}|\.index\.json|\.wsdelta)"),
    2: re.compile(rf"((diffusion_)?pytorch_|adapter_)?model(-\d+-of-\d+)?{_SUFFIX}|.*(\.index\.json|\.wsdelta)"),
}


def choose_version(names: Collection[str]) -> int:
    """Choose the lowest version that allows these side files, so that older releases can apply most deltas."""
    return 2 if any(_RESERVED[1].fullmatch(name.partition("/")[0].casefold()) for name in names) else 1


def check_side_files(names: Collection[str], label: str, version: int) -> None:
    """Refuse a name that could leave the output on some system, or replace the weights or another file."""
    folded = {name: unicodedata.normalize("NFC", name).casefold() for name in names}
    uses = Counter(folded[name] for name in names)
    uses.update({str(parent) for path in folded.values() for parent in PurePosixPath(path).parents})

    def is_safe(path: str) -> bool:
        parts = path.split("/")
        is_ours = parts[0] == RECORD or _RESERVED[version].fullmatch(parts[0])
        return path.isprintable() and uses[path] == 1 and not is_ours and not any(map(_UNSAFE_PART.fullmatch, parts))

    if unsafe := [repr(name) for name, path in folded.items() if not is_safe(path)]:
        raise WeightsmithError(
            f"{label} has side files that are not safe to write: {abridge(unsafe)}. A name must stay inside the "
            "folder on every system, not be hidden, and clash with no other file."
        )
