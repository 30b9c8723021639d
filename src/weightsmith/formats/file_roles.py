"""Which other files of a folder belong to the model and travel with it, and by which rule each of the rest stays."""

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.private import holds_secret, is_named_private
from weightsmith.formats.record import RECORD
from weightsmith.history import Note
from weightsmith.sidefiles import LICENCE_FILE, MODULE_FILE, TEMPLATE_FILES, TOKENIZER_FILE, SideFiles
from weightsmith.storage.locate import WEIGHTS_SUFFIXES
from weightsmith.storage.source import Folder, Source, memory_file

LFS_POINTER = b"version https://git-lfs"


class Rule(NamedTuple):
    """A reason to leave a file out."""

    text: str
    warning: bool = False


def _compile(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE | re.DOTALL)


_TRAINING_STATE = _compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states|training_args|trainer_state|trainer_log|sampler)"
    r"[\w-]*\.(?!py$)\w+",
    r"(optim|training_state)[\w-]*\.(pt|pth|bin)",
    r"\w+_results\.json|zero_to_\w+\.py|(training_)?args\.(json|yaml)",
)
_SAVED_ON_THE_WAY = _compile(
    r"((checkpoint|global_step|step|epoch)[-_]?\d+|last-checkpoint|runs|wandb|mlruns|logs?|tensorboard)/.*",
    r"(pytorch_model_fsdp|optimizer)_\d+/.*|pytorch_model_fsdp\w*\.bin|sharded/shard-.*",
    r"latest|.*_states\.pt|(custom_checkpoint|dl_state_dict)[\w-]*\.\w+",
)
_SYSTEM = _compile(r"(.*/)?(\.[^/]*|__pycache__|__MACOSX|lost\+found|Thumbs\.db|desktop\.ini)(/.*)?", r".*:[^/]*")
# With an adapter's config beside the merged weights, transformers would apply the adapter again.
_OTHER_WEIGHTS = _compile(
    r"[^/]*\.index(\.\w+)?\.json|params\.json|(adapter|lora|vera)_config\.json",
    r"(((diffusion_)?pytorch_|adapter_|lora_|vera_)?model(_state)?(\.(fp|bf|int)\d+)?(-\d+-of-\d+)?|consolidated[^/]*)"
    rf"({'|'.join(map(re.escape, WEIGHTS_SUFFIXES))})",
    r"[^/]*\.wsdelta",
)
_OTHER_FORMAT = _compile(
    r"(onnx|openvino|coreml|gguf|original|metal|mlx)/.*|(openvino_|ggml-)[^/]*",
    r".*\.(gguf|onnx(_data)?|h5|msgpack|ot|tflite|mlmodel|nemo|engine)",
)
_DOCUMENTATION = _compile(
    r".*\.(md|rst|pdf|html|ipynb|sh|log|csv|tsv|jsonl|bib|cff|png|jpe?g|gif|svg|webp|wav|mp3|flac|mp4)",
    r"(.*/)?(readme|events\.out\.tfevents\.[^/]*)|mergekit(_moe)?_config\.yml",
)
_TRAVELS = _compile(
    r"[^/]*\.(json|txt|jinja|py|model(\.v\d\w*)?|tiktoken|spm|codes|tokenizer)",
    r"additional_chat_templates/[^/]+\.jinja",
    LICENCE_FILE.pattern,
    MODULE_FILE.pattern,
)
_READ_BY_LOADERS = _compile(
    r"[^/]*config\.json|tekken\.json|(modeling|modular|configuration|\w*processing|feature_extraction)\w*\.py",
    TOKENIZER_FILE.pattern,
    TEMPLATE_FILES.pattern,
    MODULE_FILE.pattern,
)

_BY_HAND = "copy them by hand if the model needs them"
OTHER_WEIGHTS = Rule("other weights than those in use, or their index or config")
UNREADABLE = Rule(f"could not be read; {_BY_HAND}", True)
TRAINING_STATE = Rule("training state")
TOO_LARGE = Rule(f"weights so large that they may be another copy of the model; {_BY_HAND}", True)
_UNKNOWN = Rule(f"unknown files, which may hold weights or settings; {_BY_HAND}", True)
_PRIVATE = Rule("these look like tokens or keys", True)
_OUTSIDE = Rule(f"links that lead out of the folder; {_BY_HAND}", True)
_NOT_REGULAR = Rule("not regular files")
_STAYING = (
    (_compile(re.escape(RECORD)), Rule("the input's own record")),
    (_SYSTEM, Rule("hidden, or kept by the system")),
    (_TRAINING_STATE, TRAINING_STATE),
    (_SAVED_ON_THE_WAY, TRAINING_STATE),
    (_OTHER_WEIGHTS, OTHER_WEIGHTS),
    (_OTHER_FORMAT, Rule("the model in another format")),
)


@dataclass
class SortedFiles:
    """Every file of a folder but its main weights."""

    side_files: dict[str, Source] = field(default_factory=dict)
    extra_weights: list[str] = field(default_factory=list)  # not opened yet, since that may be a download
    left_out: dict[str, Rule] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)


def is_training_state(name: str) -> bool:
    return bool(_TRAINING_STATE.fullmatch(name))


def is_extra_weights(name: str) -> bool:
    """Tell whether a side file holds weights, as a projector or a sentence-transformers module does."""
    return name.endswith(WEIGHTS_SUFFIXES)


def sort_files(folder: Folder, used: Collection[str] = (), also: Collection[str] = ()) -> SortedFiles:
    """Sort the files other than those that are `used` already. Those in `also` travel whatever their names."""
    files, leaking = SortedFiles(), []
    is_view = any(map(folder.find_outside_target, used))  # on a store such as DVC's, where every file is a link
    for name in (name for name in folder.names if name not in used):
        is_needed = name in also or is_extra_weights(name) or bool(_READ_BY_LOADERS.fullmatch(name))
        rule = None if name in also else _find_rule(name)
        if rule := rule or _check_safe_to_copy(folder, name, is_needed, is_view):
            files.left_out[name] = rule
        elif is_extra_weights(name) and not MODULE_FILE.fullmatch(name):
            files.extra_weights.append(name)
        elif (has_secret := holds_secret(name, file := folder.file(name))) and not is_needed:
            files.left_out[name] = _PRIVATE
        else:
            files.side_files[name] = file
            leaking += [name] if has_secret else []
    if leaking:
        text = f"loaders need these files of {folder.name}, but each holds a token or key; remove it before you publish"
        files.notes.append(Note(text, tuple(leaking), warning=True))
    return files


def _find_rule(name: str) -> Rule | None:
    if rule := next((rule for pattern, rule in _STAYING if pattern.fullmatch(name)), None):
        return rule
    if is_named_private(name) and not _READ_BY_LOADERS.fullmatch(name):
        return _PRIVATE
    if not name.endswith("/") and (_TRAVELS.fullmatch(name) or (is_extra_weights(name) and "/" not in name)):
        return None
    return Rule("documentation, logs or data, about the input") if _DOCUMENTATION.fullmatch(name) else _UNKNOWN


def _check_safe_to_copy(folder: Folder, name: str, is_needed: bool, is_view: bool) -> Rule | None:
    if folder.is_special(name):
        return _NOT_REGULAR
    target = folder.find_outside_target(name)
    if not target:
        return None
    # People share a tokenizer or a whole model between folders by linking to the files of the same names.
    has_same_name = target.as_posix().endswith(f"/{name}")
    is_followed = (has_same_name and (is_needed or is_view)) or (is_needed and is_view)
    return None if is_followed else _OUTSIDE


def to_plain_utf8(files: SideFiles) -> SideFiles:
    """Remove byte order marks, which transformers rejects in JSON and would print at the start of a template."""
    return SideFiles(
        {name: _to_plain(file) if name.endswith((".json", ".jinja", ".txt")) else file for name, file in files.items()}
    )


def _to_plain(file: Source) -> Source:
    head = file.head(64)
    if head.startswith(LFS_POINTER):
        raise WeightsmithError(f"{file.label} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    if (encoding := json.detect_encoding(head)) == "utf-8":
        return file
    limits.JSON_FILE.check(file.size, file.label)
    return memory_file(file.label, file.contents().decode(encoding, "replace").encode())
