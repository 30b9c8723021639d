"""Gathering the facts. A part that cannot be read becomes a problem, so that the rest is still shown."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.blockwise import find_scheme
from weightsmith.errors import WeightsmithError
from weightsmith.formats.file_roles import to_plain_utf8
from weightsmith.formats.registry import normalise_checkpoint
from weightsmith.formats.shards import INDEX
from weightsmith.history import Origin, list_origins
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.naming.paddle import ADAPTER_CONFIGS
from weightsmith.naming.peft import ADAPTER_CONFIG
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import Structure
from weightsmith.naming.tying import USUAL_HEAD
from weightsmith.reports.folding import fold_names
from weightsmith.reports.inspect.problems import check_architecture, describe_finding, find_problems, implies_head
from weightsmith.reports.inspect.result import Group, Inspection, StopToken
from weightsmith.sidefiles import SideFiles
from weightsmith.tensors.tensor import Tensor
from weightsmith.tokenizer.chat import read_chat_template, read_stop_ids
from weightsmith.tokenizer.vocabulary import read_vocabulary

Value = TypeVar("Value")

_ADAPTER_SETTINGS = (
    "peft_type r lora_alpha vera_alpha use_rslora use_dora pissa_init rank_pattern "
    "alpha_pattern target_modules target_parameters modules_to_save task_type"
)


def survey(stored: Checkpoint) -> Inspection:
    unreadable: list[str] = []

    def attempt(read: Callable[[], Value]) -> Value | None:
        try:
            return read()
        except WeightsmithError as error:
            unreadable.append(str(error))
            return None

    def is_readable(name: str) -> bool:
        file = SideFiles({name: stored.files[name]})
        is_settings = name.endswith(("config.json", "special_tokens_map.json", "chat_template.json"))
        return attempt(lambda: to_plain_utf8(file).json(name) if is_settings else to_plain_utf8(file)) is not None

    broken = [name for name in stored.files if not is_readable(name)]
    readable = replace(stored, files=to_plain_utf8(stored.files.without(broken)))
    model = attempt(lambda: normalise_checkpoint(readable)) or readable.with_note(
        "the parameters are counted as they are stored"
    )
    files, origin = readable.files, list_origins(stored.history)[0]
    vocabulary = attempt(lambda: read_vocabulary(files))
    ties = _list_ties(stored, structure := Structure(model))
    findings = check_architecture(model)
    repeats = {name for tie in ties for name in [name for name in tie if name in model.tensors][1:]}
    weights = (t for name, t in model.tensors.items() if name not in repeats and not is_stale_buffer(name, t))
    dtypes: Counter[str] = Counter()
    for tensor in stored.tensors.values():
        dtypes[_describe_tensor(tensor)[0]] += tensor.size
    adapter = next((files.json(name) for name in (ADAPTER_CONFIG, *ADAPTER_CONFIGS) if name in files), {})
    base = adapter.get("base_model_name_or_path") or (stored.delta and stored.delta.base)
    quantisation = files.setting("quantization_config")
    return Inspection(
        name=stored.name,
        commit=origin.commit,
        kind=stored.kind.value,
        format=origin.format,
        architecture=_name_architecture(files),
        base=base if isinstance(base, str) else None,
        parameters=sum(tensor.size for tensor in weights),
        dtypes=dict(dtypes.most_common()),
        files=_list_weights_files(origin),
        tensors=tuple(
            Group(pattern, len(names), *_describe_tensor(stored.tensors[names[0]]))
            for pattern, names in fold_names(
                stored.tensors, lambda name: _describe_tensor(stored.tensors[name])
            ).items()
        ),
        ties=ties,
        quantisation=str(quantisation.get("quant_method", "unnamed")) if isinstance(quantisation, dict) else None,
        adapter={key: adapter[key] for key in _ADAPTER_SETTINGS.split() if adapter.get(key)},
        rows=structure.roles.rows or None,
        tokens=len(vocabulary.tokens) if vocabulary else None,
        added_tokens=len(vocabulary.added) if vocabulary else None,
        chat_template=read_chat_template(files),
        stop_tokens=tuple(
            StopToken(id, vocabulary.tokens.get(id) if vocabulary else None) for id in read_stop_ids(files, vocabulary)
        ),
        record=origin.record,
        notes=(*model.notes, *(note for note, _ in findings if not note.warning)),
        problems=(
            *unreadable,
            *find_problems(stored, structure, vocabulary),
            *(describe_finding(finding) for finding in findings if finding.note.warning),
        ),
    )


def _describe_tensor(tensor: Tensor) -> tuple[str, tuple[int, ...]]:
    return find_scheme(tensor) or tensor.dtype.name, tensor.shape


def _name_architecture(files: SideFiles) -> str | None:
    classes = files.config.get("architectures")
    found = classes[0] if isinstance(classes, list) and classes else files.config.get("model_type")
    return found if isinstance(found, str) else None


def _list_weights_files(origin: Origin) -> dict[str, int]:
    return {source.label: source.size for source in origin.weights if not source.label.endswith(INDEX)}


def _list_ties(stored: Checkpoint, model: Structure) -> tuple[tuple[str, ...], ...]:
    """List the names that share their storage, and the head where it is the embedding."""
    head = None if model.roles.head else find_roles(stored.tensors).head
    head = head or (USUAL_HEAD if implies_head(model) else None)
    groups = (names for tensor, names in model.ties.shared_storage.items() if tensor.size)
    groups = ([*names, head] if head and model.roles.embedding in names else names for names in groups)
    return tuple(tuple(names) for names in groups if len(names) > 1)
