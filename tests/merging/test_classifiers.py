"""Classifiers merged over the model of another class that they were trained from."""

import pytest
import torch
import transformers

from support.cli import refused, succeeds
from support.merging import recipe_of, reference, tuned, write_recipe
from support.models import QUERY, edit_json, load_model, read_tensors, write_llama, write_tensors, write_tokenizer

KIND = "AutoModelForSequenceClassification"
WEIGHTED = {"a": {"weight": 1}, "b": {"weight": 3}}


def write_classifier(folder, seed, labels=3):
    torch.manual_seed(seed)
    getattr(transformers, KIND).from_pretrained("base", num_labels=labels).save_pretrained(folder)
    write_tensors(folder, tensors := tuned(read_tensors(folder), seed))
    write_tokenizer(folder)
    edit_json(f"{folder}/tokenizer_config.json", pad_token="</s>")
    return tensors


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(("method", "share"), [("ties", 0.75), ("task_arithmetic", 0.75), ("model_stock", 0.5)])
def test_the_heads_are_averaged_and_the_rest_merged_by_the_method(method, share, tied):
    models = {"base": write_llama("base", tied=tied), "a": write_classifier("a", 1), "b": write_classifier("b", 2)}
    recipe = recipe_of(method, WEIGHTED, "base")
    succeeds("merge", write_recipe(recipe), "out")
    result = load_model("out", KIND)
    assert result.config.architectures == ["LlamaForSequenceClassification"] and result.config.pad_token_id == 2
    torch.testing.assert_close(
        result.score.weight, models["a"]["score.weight"].lerp(models["b"]["score.weight"], share)
    )
    exact = reference(recipe, {name: tensors[QUERY] for name, tensors in models.items()})
    torch.testing.assert_close(result.state_dict()[QUERY], torch.from_numpy(exact).float())


def test_slices_a_single_classifier_and_the_ways_out():
    write_llama("base")
    head = write_classifier("a", 1)["score.weight"]
    sources = [{"model": name, "layer_range": [0, 2]} for name in ("base", "a")]
    recipe = {"merge_method": "slerp", "base_model": "base", "slices": [{"sources": sources}], "parameters": {"t": 0.5}}
    succeeds("merge", write_recipe(recipe), "out")
    assert torch.equal(load_model("out", KIND).score.weight, head)
    write_classifier("b", 2, labels=2)
    assert "score.weight [3, 16] / [2, 16]" in refused("merge", write_recipe(recipe_of("ties", WEIGHTED, "base")), "no")
    succeeds("merge", "recipe.yml", "causal", "--exclude", "score.*")
    load_model("causal")


def test_encoders_over_a_masked_language_model():
    config = transformers.BertConfig(vocab_size=8, hidden_size=12, num_hidden_layers=1, intermediate_size=8)
    transformers.BertForMaskedLM(config).save_pretrained("base")
    a, b = write_classifier("a", 1), write_classifier("b", 2)
    succeeds("merge", write_recipe(recipe_of("dare_ties", WEIGHTED, "base", density=0.5)), "out")
    result = load_model("out", KIND).state_dict()
    for name in ("bert.pooler.dense.weight", "classifier.bias"):
        torch.testing.assert_close(result[name], a[name].lerp(b[name], 0.75))
