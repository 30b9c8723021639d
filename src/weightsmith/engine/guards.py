"""What is checked about the output path, so that nothing is lost."""

import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path

from weightsmith.errors import WeightsmithError, abridge, format_size
from weightsmith.formats.record import RECORD
from weightsmith.history import Origin
from weightsmith.storage.local import LocalFile, open_local_file

WORKSPACE = ".weightsmith"
NOT_CONTENT = (WORKSPACE, "lost+found", ".DS_Store", "Thumbs.db")

_WEIGHTS = re.compile(
    r"(model|pytorch_model|adapter_model|model_state)(-\d+-of-\d+)?\.(safetensors|bin|pdparams)(\.index\.json)?"
)
_USUAL_SIDE_FILE = re.compile(
    r"(\w+_)?config\.json|tokenizer\.(json|model)|vocab\.(json|txt)|merges\.txt|chat_template\.(jinja|json)"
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


def list_contents(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if entry.name not in NOT_CONTENT)


def check_replaceable(output: Path, planned: Collection[str], is_single_file: bool, overwrite: bool) -> None:
    if not output.exists():
        return
    if output.is_dir() == is_single_file:
        raise make_kind_error(output, is_single_file)
    entries = [output] if is_single_file else list_contents(output)
    if entries and not overwrite:
        raise make_occupied_error(output, is_single_file)
    if is_single_file or not entries:
        return
    names = [
        path.relative_to(output).as_posix()
        for entry in entries
        for path in (list(entry.rglob("*")) if entry.is_dir() else []) or [entry]
        if path == entry or not (path.is_dir() or path.name in NOT_CONTENT)
    ]
    check_only_a_model(output, names, planned, open_local_file(output / RECORD).json() if RECORD in names else {})


def make_kind_error(output: Path | str, is_single_file: bool) -> WeightsmithError:
    found, wanted = ("folder", "file") if is_single_file else ("file", "folder")
    return WeightsmithError(f"{output} is a {found}, and the result is a {wanted}. Choose another output path.")


def make_occupied_error(output: Path | str, is_single_file: bool) -> WeightsmithError:
    state = "exists" if is_single_file else "is not empty"
    return WeightsmithError(f"{output} {state}. Choose another output path, or give `overwrite=True`.")


def check_only_a_model(
    output: Path | str, names: Collection[str], planned: Collection[str], record: Mapping[str, object]
) -> None:
    if RECORD not in names and not any(map(_WEIGHTS.fullmatch, names)):
        raise WeightsmithError(f"{output} does not hold a model, so `overwrite=True` will not replace it.")
    recorded = record.get("files")
    ours = {RECORD, *planned, *(map(str, recorded) if isinstance(recorded, list) else ())}
    foreign = (n for n in names if n not in ours and not _WEIGHTS.fullmatch(n) and not _USUAL_SIDE_FILE.fullmatch(n))
    if tops := sorted({name.partition("/")[0] for name in foreign}):
        raise WeightsmithError(
            f"{output} holds things that weightsmith would not write, so `overwrite=True` will not replace it: "
            f"{abridge(tops)}. Move them away, or choose another output path."
        )


def check_space(output: Path, needed: int) -> None:
    free = shutil.disk_usage(next(path for path in (output, *output.parents) if path.is_dir())).free
    if needed > free:
        raise WeightsmithError(
            f"The result needs {format_size(needed)}, and the disk of {output} has {format_size(free)} free."
        )
