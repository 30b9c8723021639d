"""A GGUF file as an input: first as it is stored, and then as the model that transformers would load."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint, Kind
from weightsmith.codecs.ggml import decode
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.cards.reading import restore_card
from weightsmith.formats.folders import Request, assemble
from weightsmith.formats.gguf import is_gguf, rope
from weightsmith.formats.gguf.container import Metadata, list_split_files, read_gguf_files
from weightsmith.formats.gguf.settings import (
    ARCHITECTURE,
    ORIGINAL_SETTINGS,
    QUERY_SETTINGS,
    Settings,
    choose_family,
    list_unused_keys,
    restore_config,
)
from weightsmith.formats.gguf.tokenizer.restoring import restore_token_ids, restore_tokenizer
from weightsmith.formats.gguf.weights import from_gguf, parse_name
from weightsmith.formats.record import RECORD_KEY
from weightsmith.formats.shards import WeightFiles
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG, TOKENIZER, SideFiles
from weightsmith.storage.source import Source, json_file, parse_json
from weightsmith.tensors.tensor import Tensor

_LARGEST_TABLE = 4096  # of RoPE's factors


def read_model(request: Request) -> Checkpoint:
    """Read the tensors under GGUF's names, with the config and the tokenizer that the keys describe."""
    entry = request.entry or _find_entry(request)
    metadata, stored, sources = read_gguf_files(request.folder, entry)
    label = sources[entry].label
    tensors = {name: decode(tensor.data, tensor.type) for name, tensor in stored.items()}
    record = {RECORD_KEY: metadata[RECORD_KEY]} if isinstance(metadata.get(RECORD_KEY), str) else {}
    kind = Kind.ADAPTER if str(metadata.get("general.type")) == "adapter" else Kind.WEIGHTS
    weights = WeightFiles(tensors, sources, record, card=restore_card(metadata))
    model = assemble(replace(request, entry=entry), weights, None, kind, "gguf")
    if kind is Kind.ADAPTER:
        return model
    configs, unused = _restore_config(metadata, tensors, label)
    files = SideFiles(configs)
    model = model.with_warning(f"keys of {model.name} that weightsmith does not know, so they are left out", unused)
    if not model.files.tokenizer:
        files = files.with_files(restore_tokenizer(metadata))
        if TOKENIZER not in files:
            text = f"the tokenizer of {model.name} could not be rebuilt; give one with `weightsmith convert --config`"
            model = model.with_warning(text)
    return replace(model, files=files.with_files(model.files))


def _find_entry(request: Request) -> str:
    names = (name for name in request.folder.names if is_gguf(name) and not name.rpartition("/")[2].startswith("."))
    if len(models := sorted({list_split_files(name)[0] for name in names})) != 1:
        raise WeightsmithError(f"{request.folder.label} holds several GGUF files: {abridge(models)}. Name one file.")
    return models[0]


def _restore_config(metadata: Metadata, tensors: dict[str, Tensor], label: str) -> tuple[dict[str, Source], list[str]]:
    """Give the config files, and the architecture's keys that they have no place for."""
    architecture = str(metadata.get(ARCHITECTURE))
    keys = {key.partition(".")[2]: value for key, value in metadata.items() if key.startswith(f"{architecture}.")}
    config, unused = {"model_type": f"{architecture} (in GGUF)"}, []
    if family := choose_family(architecture, keys):
        original = parse_json(str(metadata.get(ORIGINAL_SETTINGS, "{}")), f"{ORIGINAL_SETTINGS} in {label}")
        config = restore_config(family, keys, {name: tensor.shape for name, tensor in tensors.items()}, label)
        config |= {key: original[key] for key in QUERY_SETTINGS if key in original}
        names = (name for name in rope.TABLES if name in tensors and tensors[name].size <= _LARGEST_TABLE)
        tables = {name: tensors[name].read(dtype=FLOAT32).reshape(-1) for name in names}
        config |= rope.restore_rope(family, keys, tables, config, truncates=original.get("truncate") is True)
        unused = [f"{architecture}.{key}" for key in list_unused_keys(family, keys) if key not in rope.KEYS]
    ids = restore_token_ids(metadata)
    return {CONFIG: json_file(label, config | ids), GENERATION_CONFIG: json_file(label, ids)}, unused


def to_transformers(model: Checkpoint) -> Checkpoint:
    if model.kind is Kind.ADAPTER:
        raise WeightsmithError(
            f"{model.label} is a GGUF LoRA, which weightsmith does not read. Give the PEFT adapter that it was made "
            "from, or merge it with llama.cpp's llama-export-lora."
        )
    settings, origin = Settings(model.files, model.label), model.history.first_origin
    places = {place: tensor for name, tensor in model.tensors.items() if (place := parse_name(name))}
    # Only our own files have had their queries scaled.
    restored = list(from_gguf(places, settings, undo_factors=bool(origin.record)))
    if unknown := sorted(model.tensors.keys() - {str(place) for place, _, _ in restored} - set(rope.TABLES)):
        raise WeightsmithError(
            f"{model.label} has tensors that {settings.family.model_class} has no place for: {abridge(unknown)}. "
            "Use the model's safetensors release."
        )
    result = replace(model, tensors={name: tensor for _, name, tensor in restored}, format="huggingface")
    result = result.with_note(
        f"decoded from the blocks of {model.name}", (name for name, t in model.tensors.items() if t.computed)
    )
    return result.with_note(f"now RoPE settings in {CONFIG}", (name for name in rope.TABLES if name in model.tensors))
