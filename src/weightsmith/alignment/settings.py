"""The settings in a config that change what a model computes: comparing them, and keeping them consistent."""

from dataclasses import replace
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.naming.rope import read_rope
from weightsmith.sidefiles import GENERATION_CONFIG, SideFiles
from weightsmith.tokenizer.editing import read_special_token
from weightsmith.tokenizer.vocabulary import read_vocabulary

# With RoPE's, these change what the same weights compute, or what their outputs mean.
_SHAPING_SETTINGS = ("model_type", "hidden_act", "num_attention_heads", "num_key_value_heads", "id2label")


def list_differing_settings(a: SideFiles, b: SideFiles) -> list[str]:
    """List the settings that shape the output, that both configs decide, and that they decide differently."""
    in_a, in_b = _read_shaping_settings(a), _read_shaping_settings(b)
    return [key for key, value in in_a.items() if in_b.get(key, value) != value]


def _read_shaping_settings(files: SideFiles) -> dict[str, Any]:
    stated = (key for key in _SHAPING_SETTINGS if key in files.config or files.setting(key) is not None)
    return {key: files.setting(key) for key in stated} | read_rope(files)


def warn_of_other_config(result: Checkpoint, primary: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Warn where the other model's config differs from the one that the result keeps."""
    text = f"{other.name} has other settings than {primary.name}, whose config is kept"
    return result.with_warning(text, list_differing_settings(primary.files, other.files))


def with_classifier_pad_id(model: Checkpoint) -> Checkpoint:
    """Give the tokenizer's pad id to a decoder that classifies, which finds each sequence's last token by it."""
    files = model.files
    # Encoders have no `score`, and some of them count positions from the pad id that they were pretrained with.
    if "ForSequenceClassification" not in str(files.config.get("architectures")) or "score.weight" not in model.tensors:
        return model
    vocabulary, token = read_vocabulary(files), read_special_token(files, "pad_token")
    if vocabulary and token in vocabulary.ids and files.setting("pad_token_id") != (id := vocabulary.ids[token]):
        files = files.with_setting("pad_token_id", id, everywhere=True).patch(GENERATION_CONFIG, {"pad_token_id": id})
        return replace(model, files=files).with_note(f"pad_token_id set to {id}, the id of the tokenizer's {token}")
    if files.setting("pad_token_id") is None:
        return model.with_note("no pad token, so it classifies one text at a time; resize-vocab --pad-token sets one")
    return model
