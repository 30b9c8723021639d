"""What is checked about the output path, so that nothing is lost."""

import os
import re
import shutil
from collections.abc import Collection, Iterable
from pathlib import Path

from weightsmith.engine.hashes import FILE_HASHES, OpenFile, hash_file, hash_files
from weightsmith.errors import WeightsmithError, abridge, format_size, refuse
from weightsmith.formats.output import CopiedFile, OutputFile
from weightsmith.formats.record import RECORD
from weightsmith.history import Origin
from weightsmith.storage.local import LocalFile

WORKSPACE = ".weightsmith"
LOST_AND_FOUND = "lost+found"  # of a file system that is mounted at the output

# What operating systems put beside files, to describe them.
_CLUTTER = re.compile(r"\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|.*:Zone\.Identifier")
_MODEL_FILE = re.compile(
    r"(?P<weights>(model|pytorch_model|adapter_model|model_state)(-\d+-of-\d+)?\.(safetensors|bin|pdparams)"
    r"(\.index\.json)?)"
    r"|((generation|tokenizer|adapter|lora|vera|sentence_bert|(video_)?(pre)?processor)_)?config\.json"
    r"|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
    r"|special_tokens_map\.json|added_tokens\.json"
)


def list_local_files(inputs: Iterable[Origin]) -> list[LocalFile]:
    sources = (source for origin in inputs for source in (*origin.weights, *origin.side_files))
    return [source for source in sources if isinstance(source, LocalFile)]


def check_apart(output: Path, inputs: Collection[Origin]) -> None:
    """Refuse an output that overlaps an input, also through links and on file systems that ignore case."""
    target, above = _identify(output), {_identify(parent) for parent in output.parents} - {None}
    folders = (origin.path for origin in inputs if origin.path)
    for path in dict.fromkeys((*folders, *(Path(file.path) for file in list_local_files(inputs)))):
        if target and _identify(path) == target:
            relation = "is"
        elif target and target in map(_identify, path.parents):
            relation = "contains"
        elif _identify(path) in above:
            relation = "lies inside"
        else:
            continue
        raise WeightsmithError(f"The output {output} {relation} the input {path}. Choose a separate path.")


def _identify(path: Path) -> tuple[int, int] | str | None:
    if not os.path.exists(path):
        return None
    status = path.stat()
    return (status.st_dev, status.st_ino) if status.st_ino else str(path)  # some network drives have no inodes


def is_content(name: str) -> bool:
    """Tell whether a path within the output counts as part of what is there."""
    parts = name.split("/")
    return parts[0] not in (WORKSPACE, LOST_AND_FOUND) and not _CLUTTER.fullmatch(parts[-1])


def list_contents(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if is_content(entry.name))


def list_files(folder: Path, prefix: str = "") -> list[str]:
    """List the files under a folder at any depth. An empty folder, or a link to a folder, counts as a file."""
    names = []
    for entry in sorted(folder.iterdir()):
        if is_content(name := prefix + entry.name):
            inner = list_files(entry, f"{name}/") if entry.is_dir() and not entry.is_symlink() else []
            names += inner or [name]
    return names


def make_locked_error(output: Path | str) -> WeightsmithError:
    return WeightsmithError(f"Another run is writing to {output}. Wait for it, or choose another path.")


def make_kind_error(output: Path | str, is_single_file: bool) -> WeightsmithError:
    found, wanted = ("folder", "file") if is_single_file else ("file", "folder")
    return WeightsmithError(f"{output} is a {found}, and the result is a {wanted}. Choose another output path.")


def make_occupied_error(output: Path | str, is_single_file: bool) -> WeightsmithError:
    state = "exists" if is_single_file else "is not empty"
    return WeightsmithError(f"{output} {state}. Choose another output path, or give `overwrite=True`.")


def check_only_a_model(
    output: Path | str, names: Collection[str], open_file: OpenFile, planned: Collection[OutputFile]
) -> None:
    """Refuse to replace a folder if that would lose anything but a model.

    Of our own result, the files that its record lists may go, if they are unchanged. Of another model, the weights
    and the usual config and tokenizer files may. So may a file that is about to be written again with the same bytes.
    """
    recorded: dict[str, object] = {}
    if record := open_file(RECORD):
        listed, hashes = map(record.json().get, ("files", FILE_HASHES))
        replaceable = {RECORD, *(map(str, listed) if isinstance(listed, list) else ())}
        recorded = hashes if isinstance(hashes, dict) else {}  # the first release wrote none
    else:
        usual = {name: match for name in names if (match := _MODEL_FILE.fullmatch(name))}
        if not any(match["weights"] for match in usual.values()):
            raise WeightsmithError(f"{output} does not hold a model, so `overwrite=True` will not replace it.")
        replaceable = set(usual)
    copied = {file.name: file.source for file in planned if isinstance(file, CopiedFile)}
    found = hash_files([n for n in names if n in recorded or (n in copied and n not in replaceable)], open_file)
    changed = [name for name in found if name in recorded and found[name] != recorded[name]]
    foreign = [name for name in names if name not in replaceable]
    problems = []
    for suspects, text in (
        (changed, "files that were changed since they were written"),
        (foreign, "things that weightsmith did not write"),
    ):
        lost = (name for name in suspects if name not in copied or found.get(name) != hash_file(copied[name]))
        if tops := sorted({name.partition("/")[0] for name in lost}):
            problems.append(
                f"{output} holds {text}, so `overwrite=True` will not replace it: {abridge(tops)}. "
                "Move them away, or choose another output path."
            )
    refuse(problems)


def check_space(output: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.is_dir())).free
    if needed > free:
        raise WeightsmithError(
            f"The result needs {format_size(needed)}, and the disk of {output} has {format_size(free)} free."
        )
