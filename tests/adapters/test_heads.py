"""Classifier heads in adapters that have no task type."""

import pytest
import torch
import transformers

from support.adapters import TOLERANCE, adapted, lora, outputs, relative_error
from support.architectures import saved
from support.cli import refused, succeeds
from support.models import edit_json, read_json

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

MERGE = ("merge-adapter", "adapter", "--base", "base", "-o", "out")
CONFIG = "adapter/adapter_config.json"
CAUSAL, MASKED, BARE = "AutoModelForCausalLM", "AutoModelForMaskedLM", "AutoModel"
SEQUENCES, TOKENS = "AutoModelForSequenceClassification", "AutoModelForTokenClassification"
IMAGES, AUDIO = "AutoModelForImageClassification", "AutoModelForAudioClassification"
VIT = {"image_size": 4, "patch_size": 2}
RESNET = {"hidden_sizes": [4, 8, 8, 8], "depths": [1, 1, 1, 1]}
HUBERT = {"conv_dim": [4, 6], "conv_kernel": [3, 2], "conv_stride": [2, 1], "num_feat_extract_layers": 2}


def train(kind, labels, modules):
    model = getattr(transformers, kind).from_pretrained("base", num_labels=labels, ignore_mismatched_sizes=True)
    targets = ["q_proj", "query", "embedder.convolution"]
    (model := adapted(model, lora(targets, modules_to_save=modules))).save_pretrained("adapter")
    assert read_json(CONFIG)["task_type"] is None
    return model


def assert_merges(model, kind, inputs=None):
    succeeds(*MERGE)
    result, info = getattr(transformers, kind).from_pretrained("out", output_loading_info=True)
    assert not info["missing_keys"] and all(
        "pooler" in name or "mask_token" in name for name in info["unexpected_keys"]
    )
    assert read_json("out/config.json")["architectures"] == [type(result).__name__]
    assert relative_error(outputs(result.eval(), inputs), outputs(model, inputs)) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "before", "kind", "labels", "modules"),
    [
        ("qwen3", CAUSAL, SEQUENCES, 1, ["score"]),
        ("llama", CAUSAL, TOKENS, 3, ["score"]),
        ("llama", SEQUENCES, SEQUENCES, 1, ["score"]),
        ("bert", BARE, SEQUENCES, 1, ["classifier"]),
        ("bert", MASKED, SEQUENCES, 3, ["classifier", "pooler"]),
        ("bert", TOKENS, TOKENS, 5, ["classifier"]),
        ("roberta", MASKED, SEQUENCES, 40, ["classifier"]),  # more labels than hidden units
        ("bert", MASKED, "AutoModelForQuestionAnswering", 2, ["qa_outputs"]),
    ],
)
def test_a_head_is_known_by_its_tensors(model_type, before, kind, labels, modules):
    saved(model_type, before)
    model = train(kind, labels, modules)
    edit_json(CONFIG, auto_mapping=None)  # as when transformers saves the adapter itself
    assert_merges(model, kind)


@pytest.mark.parametrize(
    ("model_type", "before", "settings", "is_recorded"),
    [
        ("vit", IMAGES, VIT, True),
        ("vit", IMAGES, VIT, False),
        ("vit", BARE, VIT, True),
        ("vit", "AutoModelForMaskedImageModeling", VIT, True),
        ("resnet", IMAGES, RESNET, True),
        ("resnet", BARE, RESNET, True),
    ],
)
def test_image_classifiers(model_type, before, settings, is_recorded):
    saved(model_type, before, id2label=dict(enumerate("abcdefghij")), label2id=None, **settings)
    model = train(IMAGES, 3, ["classifier"])
    if not is_recorded:
        edit_json(CONFIG, auto_mapping=None)
    assert_merges(model, IMAGES, {"pixel_values": torch.randn(2, 3, 4, 4)})


def test_an_audio_classifier():
    saved("hubert", BARE, num_conv_pos_embeddings=4, **HUBERT)
    assert_merges(train(AUDIO, 3, ["projector", "classifier"]), AUDIO, {"input_values": torch.randn(1, 30)})


def test_a_head_that_could_be_for_sequences_or_tokens_is_refused():
    saved("bert", MASKED)
    model = train(TOKENS, 3, ["classifier"])
    edit_json(CONFIG, auto_mapping=None)
    assert '"task_type": "SEQ_CLS" or "TOKEN_CLS"' in refused(*MERGE)
    edit_json(CONFIG, task_type="TOKEN_CLS")
    assert_merges(model, TOKENS)
