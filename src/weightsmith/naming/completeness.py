"""The check of a model against its own architecture, for every result before it is written and for `inspect`."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import abridge, pluralise, refuse
from weightsmith.history import TRAINERS_FORMATS, Note, list_origins
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.naming.expected import MOST_LAYERS
from weightsmith.naming.layers import find_position
from weightsmith.naming.loading import LoadingInfo, predict_loading
from weightsmith.naming.peft import ROOT
from weightsmith.naming.roles import find_roles
from weightsmith.naming.structure import LAYER_COUNTS, Structure
from weightsmith.naming.tying import TIE_SETTING
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.stored import zeros

HARDLY_ANY = 0.1  # of a model's parameters

_PEFT_LAYER = ".base_layer."
_HAS_HEAD = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


class Finding(NamedTuple):
    note: Note
    way_out: str = ""  # only a finding that has one refuses a result


def check_result(result: Checkpoint, may_refuse: bool) -> Checkpoint:
    """Refuse a result that transformers cannot load, and note what it would not find."""
    is_trainers_save = any(origin.format in TRAINERS_FORMATS for origin in list_origins(result.history))
    findings = list(list_findings(result, guess=is_trainers_save, is_trainers_save=is_trainers_save))
    if may_refuse:
        refuse(
            f"In the result, {note.text}:\n  {abridge(note.names)}\n{way_out}" for note, way_out in findings if way_out
        )
    for note, _ in findings:
        result = result.with_note(note.text, note.names or None, warning=note.warning)
    return result


def list_findings(model: Checkpoint, guess: bool, is_trainers_save: bool = False) -> Iterator[Finding]:
    """Compare the tensors with the config's class. With `guess`, look for large gaps in an unknown one too."""
    info = predict_loading({name: tensor.shape for name, tensor in model.tensors.items()}, model.files.config)
    if not info and CONFIG in model.files:
        yield Finding(Note(f"not checked for missing or misshapen tensors, since {_explain_unchecked(model)}"))
    question = "; was the save made with exclude_frozen_parameters, or under other names?" if is_trainers_save else ""
    if adapted := _list_adapted(model, info):
        text = "these lie inside an adapter's layers, where transformers does not look for them"
        way_out = "Give the model to `weightsmith merge-adapter`, which merges the adapter into the weights around it."
        if is_trainers_save or not info:  # a trainer leaves nothing else
            yield _warn(f"{text}; `weightsmith merge-adapter` makes a model of them", adapted)
        else:
            yield _warn(text, adapted, way_out)
    elif wrapped := _list_wrapped(model, info):
        yield _warn("these are the names of a model inside a wrapper, such as PEFT's, and not transformers'", wrapped)
    elif info and _finds_hardly_any(info):
        found = f"{len(info.loaded):,} of the {len(info.loaded) + len(info.missing_keys):,} parameters"
        text = f"transformers would find {found} of {info.model.model_class}, and make up the rest{question}"
        yield _warn(text, info.missing_keys)
    elif info:
        if info.missing_keys:
            gaps = "".join(f"; {gap}" for gap in _describe_gaps(info))
            text = f"missing, so transformers would give {info.model.model_class} random weights for them"
            yield _warn(text + gaps + question, info.missing_keys)
        if info.mismatched_keys:
            yield _describe_mismatches(Structure(model), info)
    elif guess and (gaps := "; ".join(_guess_gaps(Structure(model)))):
        yield _warn(gaps + question, ())


def _warn(text: str, names: Iterable[str], way_out: str = "") -> Finding:
    return Finding(Note(text, tuple(names), warning=True), way_out)


def _explain_unchecked(model: Checkpoint) -> str:
    if model.files.config.get("auto_map"):
        return "the model has its own code"
    if model.files.config.get("quantization_config"):
        return "the model is quantised"
    return "weightsmith does not know its architecture with these settings"


def _finds_hardly_any(info: LoadingInfo) -> bool:
    """Tell whether the tensors are mostly named for something else."""
    return len(info.loaded) < HARDLY_ANY * min(len(info.missing_keys), len(info.unexpected_keys))


def _list_wrapped(model: Checkpoint, info: LoadingInfo | None) -> list[str]:
    """List the names that would be right without some prefix."""
    if wrapped := [name for name in model.tensors if name.startswith(ROOT)]:
        return wrapped
    if not (info and _finds_hardly_any(info)):
        return []
    return [name for name in model.tensors if any(map(info.model.knows, _list_endings(name)))]


def _list_endings(name: str) -> Iterator[str]:
    while name := name.partition(".")[2]:
        yield name


def _list_adapted(model: Checkpoint, info: LoadingInfo | None) -> list[str]:
    if model.files.config.get("auto_map"):  # some models' own code has such layers
        return []
    return [name for name in (info.unexpected_keys if info else model.tensors) if _PEFT_LAYER in name]


def _describe_gaps(info: LoadingInfo) -> Iterator[str]:
    """Point out the large parts among the missing parameters, which a shortened list of names would hide."""
    shapes = info.shapes
    roles = find_roles({name: zeros(FLOAT32, (1, 1)) for name in info.missing_keys})  # by their names alone
    if roles.embedding:
        yield "they include the embedding"
    if roles.head:
        yield "it would have a random head"
    expected, held = _group_layers(shapes), _group_layers(info.loaded)
    for stack, layers in _group_layers(info.missing_keys).items():
        if absent := layers & expected.get(stack, set()) - held.get(stack, set()):
            yield _describe_absent_layers(len(expected[stack]), sorted(absent))


def _group_layers(names: Iterable[str]) -> dict[str, set[int]]:
    stacks: dict[str, set[int]] = {}
    for position in filter(None, map(find_position, names)):
        stacks.setdefault(position.stack, set()).add(position.layer)
    return stacks


def _describe_absent_layers(stated: int, absent: Sequence[int]) -> str:
    held = f"the weights hold {stated - len(absent):,}, without block {abridge(map(str, absent))}"
    return f"{CONFIG} gives {pluralise(stated, 'layer')}, and {held}"


def _describe_mismatches(model: Structure, info: LoadingInfo) -> Finding:
    text = f"these shapes contradict {CONFIG}, so transformers cannot load {info.model.model_class}"
    if any(mismatch.name == model.roles.matrix for mismatch in info.mismatched_keys):
        text += "".join(f"; {gap}" for gap in _compare_rows(model))
    way_out = (
        f"Is it another model's config? Correct {CONFIG}, or take the right one with `weightsmith convert --config "
        "MODEL`. To write the tensors without a config, give an output that ends in .safetensors."
    )
    # MLX orders the axes of convolutions differently, and loads such a model all the same.
    is_reordered = all(len(a) > 2 and Counter(a) == Counter(b) for _, a, b in info.mismatched_keys)
    return _warn(text, map(str, info.mismatched_keys), "" if is_reordered else way_out)


def _compare_rows(model: Structure) -> Iterator[str]:
    rows, stated = model.roles.rows, model.files.setting("vocab_size")
    # A few architectures give the embedding spare rows, and only the head the stated number.
    if rows and type(stated) is int and not any(stated in tensor.shape for tensor in model.tensors.values()):
        yield f"{CONFIG} has vocab_size {stated:,} and the embedding has {rows:,} rows"


def needs_head(model: Structure) -> bool:
    return str(model.architecture.model_class).endswith(_HAS_HEAD)


def _guess_gaps(model: Structure) -> Iterator[str]:
    """Look for the parts that a language model of any type has."""
    roles = model.roles
    if model.files.setting("vocab_size") and not roles.embedding and (roles.head or needs_head(model)):
        yield "the embedding seems to be missing"
    if needs_head(model) and roles.embedding and not roles.head and model.files.setting(TIE_SETTING) is False:
        yield f"no head is stored and {TIE_SETTING} is false, so the model would load with a random head"
    stated = next(filter(None, map(model.files.setting, ("num_hidden_groups", *LAYER_COUNTS))), None)  # ALBERT's first
    held = max(model.stacks.values(), key=len, default={})
    if type(stated) is int and held and len(held) < stated <= MOST_LAYERS:
        yield _describe_absent_layers(stated, [layer for layer in range(stated) if layer not in held])
    yield from _compare_rows(model)
