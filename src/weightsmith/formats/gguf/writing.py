"""A model or a LoRA as the keys and tensors of a GGUF file."""

import json
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.codecs.blockwise import find_scheme
from weightsmith.codecs.ggml import GGML_TYPES, GgmlType, decode, encode
from weightsmith.codecs.ggml.quantisers import ENCODABLE
from weightsmith.codecs.survival import describe_lost_update
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.file_roles import is_extra_weights
from weightsmith.formats.gguf.container import GgufTensor, Metadata
from weightsmith.formats.gguf.families import EMBEDDING, EXPERTS, HEAD
from weightsmith.formats.gguf.importance import read_importance
from weightsmith.formats.gguf.mixes import MIXES, Outline, choose_type, is_matrix
from weightsmith.formats.gguf.rope import describe_rope
from weightsmith.formats.gguf.settings import (
    ARCHITECTURE,
    ORIGINAL_SETTINGS,
    QUERY_SETTINGS,
    WAY_OUT,
    Settings,
    describe_settings,
)
from weightsmith.formats.gguf.tokenizer.describing import describe_tokenizer
from weightsmith.formats.gguf.weights import GgufName, adapt_rows, find_gguf_name, to_gguf
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, Array
from weightsmith.naming.buffers import drop_stale_buffers
from weightsmith.naming.experts import fuse_experts
from weightsmith.naming.layers import TEXT, find_part, find_position
from weightsmith.naming.tying import without_shared_head
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG
from weightsmith.storage.source import Source
from weightsmith.tensors.stored import constant
from weightsmith.tensors.tensor import Tensor

_F32 = GGML_TYPES["F32"]
_VISION_PARTS = ("image_newline", "image_newline.weight")  # that lie outside the tower and the projector


class GgufModel(NamedTuple):
    checkpoint: Checkpoint  # with the tensors as they are stored, and the files that the keys come from
    metadata: Metadata
    tensors: Mapping[str, GgufTensor]


def parse_mix(text: str) -> str:
    if (mix := text.upper()) not in MIXES:
        raise WeightsmithError(f"A GGUF file cannot have `quantize={text!r}`. Its types are {', '.join(MIXES)}.")
    return mix


def prepare_gguf(model: Checkpoint, name: str, mix: str | None, importance: Source | None) -> GgufModel:
    """Convert a result whose tensors have transformers' names. `name` is what the file calls the model."""
    if model.format != "huggingface":
        raise WeightsmithError(f"This result is a {model.format} folder. For GGUF, convert it with `to='hf'`.")
    settings = Settings(model.expect(Kind.WEIGHTS, Kind.ADAPTER).files, model.label)
    others = [name for name in model.tensors if find_part(name) != TEXT or name.endswith(_VISION_PARTS)]
    model = _without(model, others).with_warning("only the text model is written, so these are left out", others)
    if model.kind is Kind.ADAPTER:
        metadata, tensors = _prepare_lora(model, settings, mix)
    else:
        model, metadata, tensors = _prepare_model(model, settings, name, mix, importance)
    used = {CONFIG, GENERATION_CONFIG, *model.files.tokenizer, *model.files.templates}
    unused = [file for file in model.files if file not in used]
    model = replace(model, tensors={name: t.data for name, t in tensors.items()}, files=model.files.without(unused))
    model = model.with_note("not written, since the output is GGUF", unused)
    model = model.with_warning(
        "weights that are left out, since GGUF has no place for them", filter(is_extra_weights, unused)
    )
    return GgufModel(model, {ARCHITECTURE: settings.family.architecture, **metadata}, tensors)


def _without(model: Checkpoint, names: list[str]) -> Checkpoint:
    dropped = set(names)
    return replace(model, tensors={name: tensor for name, tensor in model.tensors.items() if name not in dropped})


def _prepare_model(
    model: Checkpoint, settings: Settings, name: str, mix: str | None, importance: Source | None
) -> tuple[Checkpoint, Metadata, dict[str, GgufTensor]]:
    keys, (rope, tables) = describe_settings(settings), describe_rope(settings)
    model = without_shared_head(drop_stale_buffers(model))
    extra = [name for name in model.tensors if (at := find_position(name)) and at.layer >= settings.layers]
    model = _without(model, extra).with_note(f"left out, since {CONFIG} gives only {settings.layers} layers", extra)
    weights = _arrange(model, settings)
    tokenizer, notes = describe_tokenizer(model.files, weights[_top(EMBEDDING)].shape[0], name, model.label)
    model = replace(model, notes=(*model.notes, *notes))
    for text in settings.warnings:
        model = model.with_warning(text)
    types = _choose_types(weights, settings, mix, importance is not None)
    model, weighings = _match_importance(model, weights, types, importance) if importance else (model, {})
    tensors = {name: GgufTensor(_F32, constant(table)) for name, table in tables.items()}
    tensors |= {str(at): GgufTensor(types[at], encode(t, types[at], weighings.get(at))) for at, t in weights.items()}
    sizes = Counter[str]()
    for place, type in types.items():
        sizes[type.name] += weights[place].size
    commonest = sizes.most_common(1)[0][0]
    file_type = MIXES[mix or next((known for known in MIXES if known.startswith(commonest)), "F16")]
    general = {"general.type": "model", "general.file_type": file_type, "general.quantization_version": 2}
    prefixed = {f"{settings.family.architecture}.{key}": value for key, value in (keys | rope).items()}
    if lost := describe_lost_update(
        (t, partial(_requantise, types[at])) for at, t in weights.items() if types[at].is_quantised
    ):
        model = model.with_warning(f"{lost}; start from the 16-bit base, or give --quantize F16")
    original = {key: settings.values[key] for key in QUERY_SETTINGS if key in settings.values}
    original["truncate"] = settings.truncates_yarn
    return model, general | prefixed | tokenizer | {ORIGINAL_SETTINGS: json.dumps(original)}, tensors


def _top(module: str) -> GgufName:
    return GgufName(None, module, "weight")


def _arrange(model: Checkpoint, settings: Settings) -> dict[GgufName, Tensor]:
    """Give the tensors in llama.cpp's form, and refuse a model that has more or fewer than it reads."""
    family, fused = settings.family, fuse_experts(model.tensors)
    placed = {name: to_gguf(name, fused, settings) for name in fused}
    places = Counter(place for found in placed.values() for place in found)
    if homeless := [name for name, found in placed.items() if not found or places[next(iter(found))] > 1]:
        raise WeightsmithError(
            f"llama.cpp's {family.architecture} has no place for {abridge(homeless)} of {model.label}. {WAY_OUT}"
        )
    weights = {place: tensor for found in placed.values() for place, tensor in found.items()}
    modules: list[tuple[int | None, str]] = [
        (None, module) for module in family.outside if not (module == HEAD and settings.is_tied)
    ]
    modules += [(layer, module) for layer in range(min(settings.layers, len(weights))) for module in family.layer]
    wanted = [GgufName(*at, kind) for at in modules for kind in ("weight", "bias")[: 1 + settings.has_bias(at[1])]]
    if missing := [str(place) for place in wanted if place not in weights]:
        raise WeightsmithError(
            f"{model.label} lacks what llama.cpp calls {abridge(missing)}. `weightsmith inspect` shows what is missing."
        )
    if family.needs_head:
        weights.setdefault(_top(HEAD), weights[_top(EMBEDDING)])
    return dict(
        sorted(weights.items(), key=lambda item: (-1 if item[0].layer is None else item[0].layer, *item[0][1:]))
    )


def _find_stored_type(tensor: Tensor) -> GgmlType:
    if (scheme := find_scheme(tensor)) in ENCODABLE:
        return GGML_TYPES[str(scheme)]
    return GGML_TYPES[
        "F16" if tensor.dtype == FLOAT16 else "BF16" if tensor.dtype.itemsize <= BFLOAT16.itemsize else "F32"
    ]


def _choose_types(
    weights: Mapping[GgufName, Tensor], settings: Settings, mix: str | None, has_importance: bool
) -> dict[GgufName, GgmlType]:
    experts = next((tensor.shape[0] for place, tensor in weights.items() if place.module in EXPERTS), 0)
    group = settings.heads // int(settings.read_number("num_key_value_heads", int))
    outline = Outline(
        settings.family.architecture, settings.layers, group, experts, _top(HEAD) in weights, has_importance
    )
    types = {}
    for place, tensor in weights.items():
        stored = _find_stored_type(tensor)
        if not is_matrix(place, tensor.shape):
            types[place] = _F32
        elif not mix or (stored.name == "MXFP4" and mix.startswith("Q")):  # which loses nothing, in 4 bits
            types[place] = stored if tensor.shape[-1] % stored.block_values == 0 else GGML_TYPES["F16"]
        else:
            types[place] = choose_type(mix, place, tensor.shape, outline)
    return types


def _match_importance(
    model: Checkpoint, weights: Mapping[GgufName, Tensor], types: Mapping[GgufName, GgmlType], source: Source
) -> tuple[Checkpoint, dict[GgufName, Array]]:
    listed, quantised = read_importance(source), [place for place, type in types.items() if type.is_quantised]
    found = {place: listed[str(place)] for place in quantised if str(place) in listed}
    misfits = [str(at) for at, values in found.items() if values.size * weights[at].shape[-2] != weights[at].size]
    if misfits or listed.keys().isdisjoint(map(str, weights)):
        raise WeightsmithError(
            f"{source.label} was made for another model: it does not fit {abridge(misfits) or 'any tensor'}. "
            "Make one for this model with llama-imatrix."
        )
    lacking = (str(place) for place in quantised if place not in found and place.layer is not None)
    model = model.with_note("quantised with an importance matrix" if found else "the importance matrix was not needed")
    return model.with_warning("not in the importance matrix, so quantised without it", lacking), found


def _requantise(type: GgmlType, tensor: Tensor) -> Tensor:
    return decode(encode(tensor, type), type)


def _prepare_lora(adapter: Checkpoint, settings: Settings, mix: str | None) -> tuple[Metadata, dict[str, GgufTensor]]:
    """Take `MODULE.lora_a` and `MODULE.lora_b`, whose product is the update. With an alpha of 0, so does llama.cpp."""
    if mix and mix.startswith("Q"):
        raise WeightsmithError("A LoRA is not quantised. Leave `quantize` out, or give F16, BF16 or F32.")
    tensors, homeless = {}, []
    for name, tensor in adapter.tensors.items():
        module, _, factor = name.rpartition(".")
        place = find_gguf_name(f"{module}.weight", settings)
        if not place or (place.module in (EMBEDDING, HEAD) and settings.is_tied):
            homeless.append(module)
            continue
        _check_fits(place, factor, tensor, settings)
        tensor = adapt_rows(place, tensor, settings) if factor == "lora_b" else tensor
        type = GGML_TYPES[mix] if mix else _find_stored_type(tensor)
        tensors[f"{place}.{factor}"] = GgufTensor(type, encode(tensor, type))
    if homeless or not tensors:
        raise WeightsmithError(
            f"llama.cpp cannot apply a LoRA to {abridge(dict.fromkeys(homeless)) or 'a vision tower'}: it "
            "takes none for experts or tied embeddings. Merge it instead, with "
            "`weightsmith merge-adapter` and an output in .gguf."
        )
    return {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": 0.0}, tensors


def _check_fits(place: GgufName, factor: str, tensor: Tensor, settings: Settings) -> None:
    """Another model's config would reorder the rows of q and k wrongly, and llama.cpp could not tell."""
    keys = settings.head_size * int(settings.read_number("num_key_value_heads", int))
    outputs = {"attn_q": settings.heads * settings.head_size, "attn_k": keys, "attn_v": keys}
    outputs |= dict.fromkeys(("attn_output", "ffn_down"), settings.hidden)
    if (place.layer or 0) >= settings.layers or (
        factor == "lora_b" and outputs.get(place.module, tensor.shape[0]) != tensor.shape[0]
    ):
        raise WeightsmithError(
            f"The LoRA for {place} in {settings.label} does not fit the base's config. Give the model that it was "
            "trained on with `config`."
        )
