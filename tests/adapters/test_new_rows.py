"""Tokens that several adapters add, and tokens added to a model whose head and embedding differ in length."""

import pytest
import torch
import transformers

from support.adapters import TOLERANCE, adapted, lora, outputs, relative_error, write_lora
from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    WORDS,
    assert_rounded_once,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_llama,
    write_tokenizer,
)

pytestmark = pytest.mark.filterwarnings("ignore")

QUERY = {"model.layers.0.self_attn.q_proj": (16, 16)}
MERGE_TWO = ("merge-adapter", "a", "b", "--base", "base", "-o", "out")
MERGE = ("merge-adapter", "adapter", "--base", "base", "-o", "out")
ENDS = ["embed_tokens", "lm_head"]
VISION = "AutoModelForImageTextToText"


def write_with_tokens(folder, seed, added, rows=None, names=(EMBEDDING, HEAD), **config):
    generator = torch.Generator().manual_seed(seed)
    saved = {name: torch.randn(rows or 8 + len(added), 16, generator=generator) for name in names}
    write_lora(folder, QUERY, seed, extra=saved, modules_to_save=ENDS, **config)
    write_tokenizer(folder, added=added)
    return {name: tensor.double() for name, tensor in saved.items()}


@pytest.mark.parametrize(
    ("weights", "shares"),
    [((1, 1), (0.5, 0.5)), ((0.6, 0.2), (0.75, 0.25)), ((1, -1), (1, 0)), ((-1, -3), (0.25, 0.75))],
)
def test_a_token_that_both_added_gets_their_weighted_mean(weights, shares):
    base, a, b = write_llama("base"), write_with_tokens("a", 1, ["<x>"]), write_with_tokens("b", 2, ["<x>"])
    succeeds(*MERGE_TWO, "--weight", weights[0], "--weight", weights[1])
    assert load_model("out").config.vocab_size == len(load_tokenizer("out")) == 9
    for name in (EMBEDDING, HEAD):
        result, old = read_tensors("out")[name], base[name].double()
        assert_rounded_once(result[8], shares[0] * a[name][8] + shares[1] * b[name][8])
        assert_rounded_once(result[:8], old + weights[0] * (a[name][:8] - old) + weights[1] * (b[name][:8] - old))


def test_padding_is_not_averaged_into_a_token_and_ties_stay():
    write_llama("base", tied=True)
    tied = {"names": [EMBEDDING], "ensure_weight_tying": True}
    a, b = write_with_tokens("a", 1, ["<x>"], rows=12, **tied), write_with_tokens("b", 2, ["<x>", "<y>"], **tied)
    assert "weighted mean" in succeeds(*MERGE_TWO).out
    a, b, result = a[EMBEDDING], b[EMBEDDING], read_tensors("out")
    assert_rounded_once(result[EMBEDDING][8:], torch.stack([(a[8] + b[8]) / 2, b[9], a[10], a[11]]))
    assert HEAD not in result and load_model("out").config.tie_word_embeddings


def test_different_tokens_at_one_id_are_refused():
    write_llama("base"), write_with_tokens("a", 1, ["<x>"]), write_with_tokens("b", 2, ["<y>"])
    assert "different tokens" in refused(*MERGE_TWO)


def save_mllama():
    """As in Llama 3.2 Vision, the image token has a row in the embedding and none in the head."""
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    ids = {"vocab_size": 8, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    text = sizes | ids | {"num_attention_heads": 2, "num_key_value_heads": 2, "cross_attention_layers": [1]}
    vision = sizes | {"attention_heads": 2, "num_global_layers": 1, "image_size": 4, "patch_size": 2}
    vision |= {"intermediate_layers_indices": [0], "vision_output_dim": 32}
    config = transformers.MllamaConfig(text_config=text, vision_config=vision, image_token_index=8)
    transformers.MllamaForConditionalGeneration(config).save_pretrained("base")
    write_tokenizer("base", added=["<image>"])
    return load_model("base", VISION)


def count_rows(model):
    return len(model.get_input_embeddings().weight), len(model.lm_head.weight)


@pytest.mark.slow
def test_resize_vocab_grows_mllamas_head():
    before = save_mllama()
    assert "Nothing would change" in refused("resize-vocab", "base", "-o", "out")
    succeeds("resize-vocab", "base", "--add-token", "<x>", "-o", "out")
    after = load_model("out", VISION)
    assert count_rows(after) == (18, 10) and load_tokenizer("out").convert_tokens_to_ids("<x>") == 9
    inputs = {"input_ids": torch.tensor([[3, 8, 4]])}
    expected, logits = outputs(before, inputs), outputs(after, inputs)
    torch.testing.assert_close(logits[..., :8], expected)
    torch.testing.assert_close(logits[..., 9], expected.mean(-1))


@pytest.mark.slow
@pytest.mark.parametrize("rows", [10, 16, 20])
@pytest.mark.parametrize("options", [{"modules_to_save": ENDS}, {"targets": ENDS}])
def test_an_adapter_trained_on_a_resized_mllama(rows, options):
    model = save_mllama()
    model.resize_token_embeddings(rows, mean_resizing=False)
    inputs = {"input_ids": torch.tensor([[3, 9, 8, 4]])}
    before = outputs(model, inputs)
    model = adapted(model, lora(**{"targets": ["q_proj"]} | options))
    model.save_pretrained("adapter", save_embedding_layers=True)
    write_tokenizer("adapter", added=["<image>", "<x>"])
    assert not succeeds(*MERGE).err
    result = load_model("out", VISION)
    assert count_rows(result) == (rows + 8, rows)
    assert relative_error(outputs(result, inputs), outputs(model, inputs), before) < TOLERANCE


@pytest.mark.slow
def test_a_token_in_mllamas_spare_rows_gets_a_row_in_the_head():
    model, inputs = save_mllama(), {"input_ids": torch.tensor([[3, 9, 8, 4]])}
    before = outputs(model, inputs)
    (model := adapted(model, lora(["q_proj"], trainable_token_indices=[9]))).save_pretrained("adapter")
    write_tokenizer("adapter", added=["<image>"])
    assert not succeeds(*MERGE).err and count_rows(load_model("out", VISION)) == (16, 8)
    write_tokenizer("adapter", added=["<image>", "<x>"])
    assert "<x>" in succeeds(*MERGE, "--overwrite").err
    result = load_model("out", VISION)
    assert count_rows(result) == (18, 10)
    assert relative_error(outputs(result, inputs)[..., :8], outputs(model, inputs), before) < TOLERANCE


def test_a_head_longer_than_the_embedding_keeps_the_difference():
    head = {HEAD: torch.randn(11, 16), "lm_head.bias": torch.randn(11)}
    write_llama("base", extra=head, config={"model_type": "home-made", "architectures": ["HomeMadeForCausalLM"]})
    succeeds("resize-vocab", "base", "--add-token", "<x>", "-o", "out")
    result = read_tensors("out")
    assert [len(result[name]) for name in (EMBEDDING, *head)] == [9, 12, 12]
    assert read_json("out/config.json")["vocab_size"] == len(WORDS) + 1
    assert torch.equal(result[HEAD][:8], head[HEAD][:8])
