"""`verify` passes only what it has run or compared: sound, images, single scores and parts that text does not reach."""

import shutil

import peft
import pytest
import torch
import transformers

import weightsmith as ws
from support.adapters import adapted
from support.cli import cli, succeeds
from support.models import load_model, read_tensors, write_llama, write_tensors

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
SPEECH = {"vocab_size": 32, "d_model": 16, "max_source_positions": 10, "max_target_positions": 12}
SPEECH |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
for side in ("encoder", "decoder"):
    SPEECH |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 8}
BUILDERS = {
    "whisper": lambda: transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**SPEECH)),
    "vit": lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES, image_size=8, patch_size=4)),
    "wav2vec2": lambda: transformers.Wav2Vec2ForCTC(transformers.Wav2Vec2Config(**SIZES, conv_dim=[4] * 7)),
}


def write_changed(source, folder, part, factor):
    shutil.copytree(source, folder)
    tensors = read_tensors(source)
    name = next(name for name, tensor in tensors.items() if part in name and tensor.ndim == 2)
    write_tensors(folder, tensors | {name: tensors[name] * factor})


@pytest.mark.parametrize("kind", BUILDERS)
def test_sound_and_images_are_made_up(kind):
    torch.manual_seed(0)
    BUILDERS[kind]().save_pretrained("model")
    write_changed("model", "broken", "layer", torch.nan)
    write_changed("model", "other", "v_proj" if kind != "vit" else "classifier", -20)
    assert ws.verify("model").finite and "Passed" in succeeds("verify", "model", "--against", "model").out
    for arguments in (["broken"], ["broken", "--against", "model"], ["other", "--against", "model"]):
        outcome = cli("verify", *arguments)
        assert outcome.status == 1 and "Failed." in outcome.out


def test_a_model_that_cannot_be_run_does_not_pass():
    transformers.Speech2TextForConditionalGeneration(transformers.Speech2TextConfig(**SPEECH)).save_pretrained("model")
    for options in ([], ["--against", "model"]):
        outcome = cli("verify", "model", *options)
        assert outcome.status == 2 and "Not tested." in outcome.out and "model was not run" in outcome.out
    assert not cli("verify", "model", "--json").json["passed"]
    write_changed("model", "broken", "layer", torch.nan)
    assert "hold NaN" in ws.verify("broken").problems[0]


def test_a_vision_tower_is_compared_by_value():
    text = SIZES | {"vocab_size": 32, "num_key_value_heads": 1, "head_dim": 8}
    vision = SIZES | {"image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    torch.manual_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained("base")
    write_changed("base", "broken", "vision_tower", torch.nan)
    write_changed("base", "other", "vision_tower", 1.05)
    succeeds("convert", "base", "--dtype", "bfloat16", "-o", "cast")
    assert "compared by value" in succeeds("verify", "cast", "--against", "base").out
    assert "hold NaN" in ws.verify("broken").problems[0]
    assert "vision_tower" in ws.verify("other", against="base").problems[0]
    model = load_model("base", "AutoModelForImageTextToText")
    adapted(model, peft.LoraConfig(target_modules=["fc1"])).save_pretrained("lora")
    ws.merge_adapter("base", "lora").save("merged")
    assert [ws.verify(name, base="base", adapter="lora").passed for name in ("merged", "base")] == [True, False]


def test_rerankers_with_one_score_are_told_apart():
    write_llama("base")
    transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=1).save_pretrained("model")
    write_changed("model", "other", "score", 2)
    assert ws.verify("model", against="model").passed and not ws.verify("other", against="model").passed
