"""Which other files of a folder belong to the model and travel with it."""

import json
import re
from collections.abc import Collection

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.record import RECORD
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import Folder, Source, memory_file

_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state|trainer_log|sampler)"
    r"[\w-]*\.\w+|\w+_results\.json|zero_to_\w+\.py|(training_)?args\.(json|yaml)"
)
_TRAVELS = re.compile(
    r"[^/.][^/]*\.(json|txt|jinja|py|model(\.v\d\w*)?|tiktoken|spm|codes|tokenizer)"
    r"|(licen[sc]e|notice|copying|use_policy)[^/]*"
    r"|additional_chat_templates/[^/]+\.jinja"
    r"|\d+_[a-z]+/[^/]+",  # the modules of a sentence-transformers model
    re.IGNORECASE,
)
# These describe other weights than the ones we write. With the adapter's config, transformers would apply it again.
_STAYS = re.compile(r".*\.index(\.\w+)?\.json|params\.json|(adapter|lora|vera)_config\.json")


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(name))


def read_side_files(folder: Folder, also: Collection[str] = ()) -> SideFiles:
    def travels(name: str) -> bool:
        stays = name == RECORD or _STAYS.fullmatch(name) or is_training_state(name)
        return name in also or bool(_TRAVELS.fullmatch(name) and not stays)

    return SideFiles({name: folder.file(name) for name in folder.names if travels(name)})


def list_unused(folder: Folder, used: Collection[str]) -> list[str]:
    """List the entries at the top of the folder from which nothing is used."""
    tops = {re.sub(r"/.*", "/", name) for name in folder.names if not name.startswith(".")}
    return sorted(tops - {re.sub(r"/.*", "/", name) for name in used} - {RECORD})


def to_plain_utf8(files: SideFiles) -> SideFiles:
    """Remove byte order marks, which transformers rejects in JSON and would print at the start of a template."""
    return SideFiles(
        {name: _to_plain(file) if name.endswith((".json", ".jinja", ".txt")) else file for name, file in files.items()}
    )


def _to_plain(file: Source) -> Source:
    head = file.head(64)
    if head.startswith(b"version https://git-lfs"):
        raise WeightsmithError(f"{file.label} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    if (encoding := json.detect_encoding(head)) == "utf-8":
        return file
    limits.JSON_FILE.check(file.size, file.label)
    return memory_file(file.label, file.contents().decode(encoding, "replace").encode())
