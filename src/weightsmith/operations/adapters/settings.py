"""The settings that an adapter brings in a config.json or a generation_config.json."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightsmith.alignment.settings import list_differing_settings, with_classifier_pad_id
from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.rope import read_rope, with_rope
from weightsmith.sidefiles import CONFIG, GENERATION_CONFIG
from weightsmith.tokenizer.chat import read_stop_ids, with_stop_ids

# Keys that tell how a model was trained or saved, that follow the merged tensors, or that are compared by meaning.
_NOT_COMPARED = re.compile(
    r"^_|_version$|dtype|dropout|pdrop|layerdrop|^init|_cache$|checkpointing|recompute|parallel|fuse|flash|^output_"
    r"|loss|^return_dict|^architectures|^auto_map|quantization|label|^problem_type|_token_id|vocab_size"
    r"|^tie_word|rope_(theta|scaling|parameters)$|^sliding_window$"
)
# Trainers turn the cache off, and the stop ids are joined, not replaced.
_NOT_CARRIED = re.compile(r"_.*|.*_version|use_cache|eos_token_id")
_LENGTH = "max_position_embeddings"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "typical_p")
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id")


def with_settings_of(merged: Checkpoint, adapters: Sequence[Checkpoint]) -> Checkpoint:
    """Take the adapters' RoPE and generation settings, the first one's where they differ, and report the rest."""
    original = merged
    for adapter in reversed(adapters):
        merged = _with_generation_config(merged, adapter)
    if source := next((adapter for adapter in adapters if with_rope_of(original, adapter) is not original), None):
        merged = with_rope_of(merged, source)
    for adapter in adapters:
        text = f"the {CONFIG} of {adapter.name} has other settings than the result; copy any that training relied on"
        merged = merged.with_warning(text, _list_differences(merged, adapter))
    return with_classifier_pad_id(merged)


def with_rope_of(model: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    """Take the RoPE base and scaling that the adapter was trained with, and the context length that goes with them."""
    differing, trained = list_differing_settings(model.files, adapter.files), read_rope(adapter.files)
    changed = [key for key in differing if key in ("rope_theta", "rope_scaling")]
    if not changed or "model_type" in differing:
        return model
    rope = read_rope(model.files) | trained
    files = with_rope(model.files, rope.get("rope_theta"), rope.get("rope_scaling"))
    if (length := adapter.files.setting(_LENGTH)) not in (None, files.setting(_LENGTH)):
        files = files.with_setting(_LENGTH, length)
        changed.append(_LENGTH)
    text = f"taken from the {CONFIG} of {adapter.name}; to keep the base's settings, remove that file"
    return replace(model, files=files).with_warning(text, changed)


def _list_differences(merged: Checkpoint, adapter: Checkpoint) -> list[str]:
    kept, trained = merged.files, adapter.files
    shaping = [key for key in list_differing_settings(kept, trained) if key != "id2label"]
    return list(dict.fromkeys([*shaping, *_compare_sections(kept.config, trained.config)]))


def _compare_sections(kept: Mapping[str, Any], trained: Mapping[str, Any]) -> Iterator[str]:
    """Yield the keys that both state differently. One that only one states is usually a default, spelt out."""
    for key, value in trained.items():
        # Qwen's configs state a window that they do not use, and transformers saves it as null.
        is_window = key == "sliding_window" and kept.get("use_sliding_window", True)
        if key not in kept or kept[key] == value or (_NOT_COMPARED.search(key) and not is_window):
            continue
        if isinstance(value, dict) and isinstance(kept[key], dict):
            yield from _compare_sections(kept[key], value)
        else:
            yield key


def _with_generation_config(merged: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    files, given = merged.files, adapter.files.json(GENERATION_CONFIG)
    if not given:
        return merged
    settings = files.json(GENERATION_CONFIG)
    if GENERATION_CONFIG not in files:  # once there is such a file, transformers no longer takes these from the config
        settings = {key: files.setting(key) for key in _TOKEN_IDS if files.setting(key) is not None}
    changes = {key: value for key, value in given.items() if value != settings.get(key)}
    changes = {key: value for key, value in changes.items() if not _NOT_CARRIED.fullmatch(key)}
    if changes:
        # transformers rejects sampling settings beside greedy decoding, and may rebuild a file that is marked derived.
        stale = ["_from_model_config", *(k for k in _SAMPLING if given.get("do_sample") is False and k not in given)]
        files = files.with_json(GENERATION_CONFIG, settings | changes).patch(GENERATION_CONFIG, {}, remove=stale)
    stops, trained_stops = read_stop_ids(files, None), read_stop_ids(adapter.files, None)
    if not set(trained_stops) <= set(stops):
        files = with_stop_ids(files, [*trained_stops, *stops])
        changes["eos_token_id"] = trained_stops
    return replace(merged, files=files).with_note(f"generation settings from {adapter.name}", changes)
