from pathlib import Path

import pytest
import torch

from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    TEMPLATE,
    WORDS,
    assert_rounded_once,
    edit_json,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_llama,
    write_tokenizer,
)

COMMAND = ("resize-vocab", "model", "-o", "out")


def mean(tensor, real=8):
    return tensor[:real].double().mean(0)


@pytest.mark.parametrize("tied", [False, True])
def test_added_tokens_and_padding_start_at_the_mean(tied):
    model = write_llama("model", tied=tied, dtype=torch.bfloat16)
    outcome = succeeds(*COMMAND, "--add-token", "<é>", "--add-token", "a", "--add-token", "xy", "--pad-to-multiple", 4)
    assert outcome.err.endswith("ordinary tokens already, which text may split: a\n")
    result, old_head = load_model("out"), model.get(HEAD, model[EMBEDDING])
    assert (result.config.vocab_size, result.config.tie_word_embeddings) == (12, tied)
    for new, old in ((result.model.embed_tokens.weight, model[EMBEDDING]), (result.lm_head.weight, old_head)):
        assert torch.equal(new[:8], old)
        assert_rounded_once(new[8:], mean(old).expand(4, -1))
    assert load_tokenizer("out")("a<é>xy")["input_ids"] == [3, 8, 9]


def test_padding_rows_are_left_out_of_the_mean_and_reused():
    model = write_llama("model", rows=12, extra={"lm_head.bias": torch.randn(12)})
    succeeds(*COMMAND, "--add-token", "<new>")
    for name in (EMBEDDING, HEAD, "lm_head.bias"):
        new = read_tensors("out")[name]
        assert_rounded_once(new[8], mean(model[name]))
        assert torch.equal(new[:8], model[name][:8]) and torch.equal(new[9:], model[name][9:])


def test_growing_to_another_tokenizer_moves_rows_and_ids_by_text():
    model = write_llama("model")
    write_tokenizer("new", ("<unk>", "<s>", "f", *"abcde", "</s>"), ["<im_start>", "<im_end>"], TEMPLATE, "<im_end>")
    succeeds(*COMMAND, "--tokenizer", "new")
    result = load_model("out")
    assert torch.equal(result.lm_head.weight[[0, 1, 8, 3, 4, 5, 6, 7]], model[HEAD])
    assert_rounded_once(result.lm_head.weight[[2, 9, 10]], mean(model[HEAD]).expand(3, -1))
    assert result.generation_config.eos_token_id == [10, 8]
    assert load_tokenizer("out").chat_template == TEMPLATE


def test_a_tokenizer_that_outgrew_its_model():
    model = write_llama("model", added=["<pad>"], rows=8)
    succeeds(*COMMAND)
    assert_rounded_once(load_model("out").lm_head.weight[8], mean(model[HEAD]))


def test_nothing_is_cut():
    write_llama("model")
    write_tokenizer("small", WORDS[:-1])
    assert "lacks tokens of model: e" in refused(*COMMAND, "--tokenizer", "small")


@pytest.mark.parametrize(("token", "id", "rows"), [("<pad>", 8, 9), ("</s>", 2, 8)])
def test_the_pad_token(token, id, rows):
    write_llama("model")
    succeeds(*COMMAND, "--pad-token", token)
    result = load_model("out")
    assert (
        load_tokenizer("out").pad_token_id == result.config.pad_token_id == result.generation_config.pad_token_id == id
    )
    assert result.config.vocab_size == rows


def test_bert_with_its_tied_head_bias():
    import transformers

    config = transformers.BertConfig(
        vocab_size=8, hidden_size=12, num_hidden_layers=1, num_attention_heads=2, intermediate_size=20
    )
    original = transformers.BertForMaskedLM(config).eval()
    torch.nn.init.normal_(original.cls.predictions.bias)
    original.save_pretrained("model")
    write_tokenizer("model")
    succeeds(*COMMAND, "--add-token", "new")
    ids = torch.tensor([[1, 3, 4]])
    before, after = original(ids).logits, load_model("out", "AutoModelForMaskedLM")(ids).logits
    torch.testing.assert_close(after, torch.cat([before, before.mean(-1, keepdim=True)], -1))


def test_the_size_goes_to_a_nested_config():
    write_llama("model", config={"text_config": {"vocab_size": 8}, "vision_config": {"vocab_size": 5}})
    succeeds(*COMMAND, "--pad-to-multiple", 16)
    config = read_json("out/config.json")
    assert (config["text_config"]["vocab_size"], config["vision_config"]["vocab_size"]) == (16, 5)


def test_refusals():
    write_llama("model", rows=10, extra={"token_prior": torch.ones(10)})
    assert "Nothing would change" in refused(*COMMAND, "--add-token", "a")
    assert "at least 1" in refused(*COMMAND, "--pad-to-multiple", 0)
    assert "token_prior" in refused(*COMMAND, "--pad-to-multiple", 64)
    Path("model/tokenizer.json").unlink()
    assert "no tokenizer" in refused(*COMMAND, "--add-token", "new")


def test_every_key_that_states_the_size_or_an_id_follows():
    config = {"vocab_size_per_layer_input": 8, "decoder": {"vocab_size": 8}, "image_token_index": 3}
    write_llama("model", config=config)
    write_tokenizer("new", ("<unk>", "<s>", "</s>", "<pad>", *"abcde"))
    edit_json("new/tokenizer_config.json", pad_token="<pad>")
    succeeds(*COMMAND, "--tokenizer", "new")
    expected = {"vocab_size_per_layer_input": 9, "decoder": {"vocab_size": 9}, "image_token_index": 4}
    assert (expected | {"pad_token_id": 3}).items() <= read_json("out/config.json").items()


def test_a_size_that_the_config_counts_differently_is_refused():
    write_llama("model", rows=10, config={"vocab_size": 8})
    assert "cannot tell" in refused(*COMMAND, "--pad-to-multiple", 64)


def test_tokens_that_get_their_id_only_on_loading_are_not_taken_for_padding():
    write_llama("model", rows=9)
    edit_json("model/tokenizer_config.json", pad_token="<pad>")
    assert "<pad>" in refused(*COMMAND, "--add-token", "new")
    load_tokenizer("model").save_pretrained("model")
    succeeds(*COMMAND, "--add-token", "new")
    assert load_tokenizer("out")("<pad>new")["input_ids"] == [8, 9]


def test_a_bare_tokenizer_json():
    write_llama("model")
    write_tokenizer("new", added=["<new>"])
    Path("new/tokenizer_config.json").unlink()
    Path("new/other.json").touch()
    assert "usual names" in refused(*COMMAND, "--tokenizer", "new/other.json")
    succeeds(*COMMAND, "--tokenizer", "new/tokenizer.json")
    assert (load_tokenizer("out").eos_token, len(load_tokenizer("out"))) == ("</s>", 9)
