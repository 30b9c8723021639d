"""The configs and tokenizers that trainers save beside an adapter."""

import io
from pathlib import Path

import peft
import pytest
import sentencepiece
import tokenizers
import transformers

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, outputs, relative_error, write_lora
from support.cli import succeeds
from support.models import (
    TEMPLATE,
    WORDS,
    edit_json,
    load_model,
    load_tokenizer,
    read_files,
    read_json,
    write_json,
    write_llama,
    write_tokenizer,
)

MERGE = ("merge-adapter", "lora", "--base", "base", "-o", "out")
QUERY = {"model.layers.0.self_attn.q_proj": (16, 16)}
LINEAR = {"rope_type": "linear", "factor": 4.0}
CLASSIFIER = "AutoModelForSequenceClassification"


def read_side_files(folder):
    return {
        name: data
        for name, data in read_files(folder).items()
        if name not in ("model.safetensors", "README.md", "weightsmith.json")
    }


@pytest.mark.parametrize("old_base", [False, True])
@pytest.mark.parametrize("old_adapter", [False, True])
def test_rope_is_as_in_training_and_in_the_bases_spelling(old_base, old_adapter):
    write_llama("base", config={"rope_theta": 1e4} if old_base else {"rope_parameters": {"rope_theta": 1e4}})
    before = outputs(load_model("base"))
    model = load_model("base", rope_parameters=LINEAR | {"rope_theta": 50.0}, max_position_embeddings=8192)
    model = adapted(model, peft.LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained("lora")
    model.config.save_pretrained("lora")
    if old_adapter:
        edit_json(
            "lora/config.json", rope_parameters=None, rope_theta=50, rope_scaling={"type": "linear", "factor": 4.0}
        )
    warnings = succeeds(*MERGE).err
    assert "rope_theta, rope_scaling" in warnings and "other settings" not in warnings
    result = load_model("out")
    assert relative_error(outputs(result), outputs(model), before) < TOLERANCE
    assert result.config.max_position_embeddings == 8192
    assert ("rope_parameters" in read_json("out/config.json")) != old_base
    assert ws.verify("out", base="base", adapter="lora").passed


def test_other_settings_are_reported_and_those_of_training_are_not():
    write_llama("base", config={"rms_norm_eps": 1e-6, "use_cache": True, "rope_theta": 1e4, "rope_scaling": None})
    write_lora("lora", QUERY)
    transformers.AutoConfig.from_pretrained("base", use_cache=False, dtype="bfloat16").save_pretrained("lora")
    assert not succeeds(*MERGE).err
    assert read_side_files("out") == read_side_files("base")
    edit_json("lora/config.json", rms_norm_eps=0.1)
    assert "rms_norm_eps" in succeeds(*MERGE, "--overwrite").err


@pytest.mark.parametrize("has_tokenizer", [False, True])
@pytest.mark.parametrize("base_has_file", [False, True])
def test_generation_settings_are_carried_and_the_stop_ids_joined(has_tokenizer, base_has_file):
    write_llama("base")
    edit_json("base/generation_config.json", do_sample=True, top_p=0.9)
    if not base_has_file:
        Path("base/generation_config.json").unlink()
    write_lora("lora", QUERY)
    transformers.GenerationConfig(do_sample=True, temperature=0.3, eos_token_id=7, use_cache=False).save_pretrained(
        "lora"
    )
    if has_tokenizer:
        write_tokenizer("lora")
    succeeds(*MERGE)
    config = load_model("out").generation_config
    assert (config.temperature, set(config.eos_token_id), config.bos_token_id) == (0.3, {2, 7}, 1)
    assert config.use_cache is not False and (config.top_p == 0.9) == base_has_file


def test_greedy_decoding_drops_the_bases_sampling_and_a_subtracted_adapter_brings_nothing():
    write_llama("base")
    edit_json("base/generation_config.json", do_sample=True, temperature=0.6)
    write_lora("lora", QUERY)
    write_json("lora/generation_config.json", {"do_sample": False})
    succeeds(*MERGE)
    load_model("out").generation_config.validate(strict=True)
    succeeds(*MERGE, "--overwrite", "--weight", "-1")
    assert read_side_files("out") == read_side_files("base")


@pytest.mark.parametrize("pad_id", [None, 0])
def test_a_classifier_scores_padded_batches_as_in_training(pad_id):
    write_llama("base", config={"pad_token_id": pad_id})
    tokenizer = load_tokenizer("base")
    tokenizer.pad_token = tokenizer.eos_token
    model = getattr(transformers, CLASSIFIER).from_pretrained("base", pad_token_id=tokenizer.pad_token_id)
    model = adapted(model, peft.LoraConfig(target_modules=["q_proj"], task_type="SEQ_CLS"))
    model.save_pretrained("lora")
    tokenizer.save_pretrained("lora")
    succeeds(*MERGE)
    batch = dict(load_tokenizer("out")(["a b c d", "e"], padding=True, return_tensors="pt"))
    assert relative_error(outputs(load_model("out", CLASSIFIER), batch), outputs(model, batch)) < TOLERANCE
    assert ws.verify("out", base="base", adapter="lora").passed


def write_sentencepiece_llama(folder):
    """With tokenizer.model beside tokenizer.json, and its pad token only in the old map of special tokens."""
    write_llama(folder, rows=12)
    model = io.BytesIO()
    options = {"vocab_size": 12, "model_type": "bpe", "user_defined_symbols": ["<unused0>"], "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a b c d ab cd abcd"] * 9), model_writer=model, **options
    )
    Path(folder, "tokenizer.json").unlink()
    Path(folder, "tokenizer.model").write_bytes(model.getvalue())
    edit_json(f"{folder}/tokenizer_config.json", tokenizer_class="LlamaTokenizer")
    load_tokenizer(folder).backend_tokenizer.save(f"{folder}/tokenizer.json")
    write_json(f"{folder}/special_tokens_map.json", {"pad_token": {"content": "<unk>", "lstrip": False}})


def read_as_llama_cpp(folder):
    """Its converter reads tokenizer.model, then lays added_tokens_decoder over it."""
    model = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/tokenizer.model")
    listed = read_json(f"{folder}/tokenizer_config.json").get("added_tokens_decoder", {})
    pieces = {id: model.id_to_piece(id) for id in range(model.get_piece_size())}
    return {text: id for id, text in (pieces | {int(id): token["content"] for id, token in listed.items()}).items()}


@pytest.mark.parametrize(
    "command",
    [
        "merge-adapter lora --base base",
        "merge-adapter replaced --base base",
        "resize-vocab base --add-token <new>",
        "resize-vocab base --tokenizer tuned",
        "calc (x+y)/2 x=base y=tuned",
        "merge union.yml",
    ],
)
def test_new_and_renamed_tokens_reach_the_loaders_of_tokenizer_model(command):
    write_sentencepiece_llama("base")
    tokenizer = load_tokenizer("base")
    tokenizer.add_tokens(["<new>"])
    write_llama("tuned", 1, rows=13)
    Path("tuned/tokenizer.model").write_bytes(Path("base/tokenizer.model").read_bytes())
    tokenizer.save_pretrained("tuned")
    for folder in ("lora", "replaced"):
        write_lora(folder, QUERY)
        tokenizer.save_pretrained(folder)
        file = Path(folder, "tokenizer.json")
        file.write_text(file.read_text("utf-8").replace("<unused0>", "<tool>"), "utf-8")
    ending = {"type": "BertProcessing", "cls": ["<s>", 1], "sep": ["</s>", 2]}
    edit_json("replaced/tokenizer.json", post_processor=ending)  # so its files are taken, and the base's not edited
    Path("union.yml").write_text(
        "{merge_method: linear, models: [base, tuned], parameters: {weight: 1}, tokenizer: union}"
    )
    succeeds(*command.split(), "-o", "out")
    result = load_tokenizer("out")
    assert read_as_llama_cpp("out") == result.get_vocab() and result.get_vocab()["<new>"] == 12
    assert ("<tool>" in result.get_vocab()) == command.startswith("merge-adapter")
    assert result.pad_token == "<unk>"


@pytest.mark.parametrize("words", [WORDS, (*WORDS, "f")])
def test_trainings_truncation_and_padding_stay_behind(words):
    write_llama("base")
    edit_json("base/tokenizer_config.json", model_max_length=64, padding_side="left")
    write_lora("lora", QUERY)
    write_tokenizer("lora", words)
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        "lora", pad_token="</s>", model_max_length=4, padding_side="right"
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<new>"]})
    tokenizer("a b", truncation=True, padding="max_length", max_length=4)
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.backend_tokenizer.enable_padding(length=4)
    tokenizer.save_pretrained("lora")
    succeeds(*MERGE)
    raw, result = tokenizers.Tokenizer.from_file("out/tokenizer.json"), load_tokenizer("out")
    assert [len(raw.encode(text).ids) for text in ("a " * 9, "a")] == [9, 1]
    assert (result.model_max_length, result.padding_side, result.pad_token) == (64, "left", "</s>")
    assert result.get_vocab() == tokenizer.get_vocab() and "<new>" in result.all_special_tokens
    settings = read_json("out/tokenizer_config.json")  # as transformers 4 needs them
    assert settings["tokenizer_class"] == "PreTrainedTokenizerFast" and "extra_special_tokens" not in settings


@pytest.mark.parametrize("write", [write_llama, write_sentencepiece_llama])
@pytest.mark.parametrize(
    "template", [TEMPLATE, [{"name": "default", "template": "a"}, {"name": "tools", "template": "b"}]]
)
def test_a_tokenizer_that_was_only_saved_again_changes_no_file(write, template):
    write("base")
    edit_json("base/tokenizer_config.json", chat_template=template, unk_token="<unk>")
    edit_json("base/generation_config.json", eos_token_id=[2, 7])
    write_lora("lora", QUERY)
    load_tokenizer("base").save_pretrained("lora")
    assert not succeeds(*MERGE).err
    assert read_side_files("out") == read_side_files("base")


def test_the_defaults_of_a_tokenizers_class_are_no_change_but_its_options_are():
    config = transformers.GPT2Config(vocab_size=5, n_embd=16, n_layer=1, n_head=2, bos_token_id=4, eos_token_id=4)
    transformers.GPT2LMHeadModel(config).save_pretrained("base")
    transformers.GPT2Tokenizer({"a": 0, "b": 1, "Ġ": 2, "ab": 3, "<|endoftext|>": 4}, [("a", "b")]).save_pretrained(
        "base"
    )
    write_json("base/tokenizer_config.json", {"model_max_length": 1024})
    write_lora("lora", {"transformer.h.0.attn.c_proj": (16, 16)})
    load_tokenizer("base").save_pretrained("lora")
    succeeds(*MERGE)
    assert read_side_files("out") == read_side_files("base")
    transformers.AutoTokenizer.from_pretrained("base", add_prefix_space=True).save_pretrained("lora")
    succeeds(*MERGE, "--overwrite")
    assert load_tokenizer("out").encode("ab") == [2, 3]


def test_a_tokenizer_that_splits_otherwise_is_taken():
    write_llama("base")
    write_lora("lora", QUERY)
    write_tokenizer("lora")
    edit_json("lora/tokenizer.json", normalizer={"type": "Replace", "pattern": {"String": "a"}, "content": "b"})
    succeeds(*MERGE)
    assert load_tokenizer("out").encode("a") == load_tokenizer("lora").encode("a") != load_tokenizer("base").encode("a")


def test_another_chat_template_is_taken_with_a_warning():
    write_llama("base", template="{% if tools %}{{ tools }}{% endif %}{{ messages }}")
    write_lora("lora", QUERY)
    write_tokenizer("lora", template="{{ messages }}")
    assert "chat template of lora differs from the base's" in succeeds(*MERGE).err
    assert load_tokenizer("out").chat_template == "{{ messages }}"
