"""`edit`, against the same surgery on transformers' modules."""

from pathlib import Path

import pytest
import torch
import transformers

import weightsmith as ws
from support.adapters import outputs
from support.architectures import saved
from support.cli import refused, succeeds
from support.merging import write_recipe
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    TEMPLATE,
    assert_same_tensors,
    edit_json,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_json,
    write_llama,
)

MULTIMODAL = "AutoModelForImageTextToText"
CHAT_TOKENS = ("<|im_start|>", "<|im_end|>")


def edit(*arguments, model="base"):
    return succeeds("edit", model, *arguments, "-o", "out", "--no-sync", "--overwrite")


def test_layers_are_kept_reordered_and_repeated_with_their_kinds():
    kinds = ["sliding_attention", "full_attention", "sliding_attention", "full_attention"]
    model = saved("gemma3_text", num_hidden_layers=4, layer_types=kinds, sliding_window=2)
    report = edit("--layers", "3,0,2-", "--json").json
    order = [3, 0, 2, 3]
    model.model.layers = torch.nn.ModuleList(model.model.layers[number] for number in order)
    model.config.layer_types = [kinds[number] for number in order]
    torch.testing.assert_close(outputs(load_model("out")), outputs(model), rtol=0, atol=0)
    left_out = [name for entry in report["ledger"] if entry["fate"] == "left out" for name in entry["tensors"]]
    assert left_out and all(".layers.1." in name for name in left_out) and not report["computed"]


def test_layers_agree_with_a_passthrough_recipe():
    write_llama("base", layers=4, tied=True)
    slices = [{"sources": [{"model": "base", "layer_range": pair}]} for pair in ([0, 1], [2, 4])]
    write_recipe({"merge_method": "passthrough", "slices": slices})
    succeeds("merge", "recipe.yml", "-o", "long", "--no-sync")
    ws.edit("base", layers=[0, 2, 3]).save("short", sync=False)
    assert_same_tensors(read_tensors("short"), read_tensors("long"))
    assert read_json("short/config.json") == read_json("long/config.json")


@pytest.mark.parametrize(
    "model_type, options, model_class",
    [
        ("llava", {}, "LlamaForCausalLM"),
        ("gemma3", {}, "Gemma3ForCausalLM"),
        ("qwen3_vl", {}, "Qwen3ForCausalLM"),
        ("qwen3_vl", {"tie_word_embeddings": True}, "Qwen3ForCausalLM"),
        ("qwen3_vl_moe", {}, "Qwen3MoeForCausalLM"),
        ("qwen2_5_vl", {}, "Qwen2ForCausalLM"),
    ],
)
def test_the_text_model_gives_the_same_logits(model_type, options, model_class):
    whole = saved(model_type, MULTIMODAL, **options)
    write_json("base/preprocessor_config.json", {})
    assert not edit("--part", "text").err
    text = load_model("out")
    assert type(text).__name__ == model_class and not Path("out/preprocessor_config.json").exists()
    torch.testing.assert_close(outputs(text), outputs(whole), rtol=0, atol=1e-6)


def test_a_scale_that_the_whole_model_does_not_apply_is_turned_off():
    whole = saved("cohere2_vision", MULTIMODAL)
    assert "logit_scale" in edit("--part", "text").err
    torch.testing.assert_close(outputs(load_model("out")), outputs(whole), rtol=0, atol=1e-6)


def test_a_config_as_qwen2_vl_was_published_with_and_a_processors_template():
    whole = saved("qwen2_vl", MULTIMODAL)
    config = read_json("base/config.json")
    text = {key: value for key, value in config.pop("text_config").items() if key != "rope_parameters"}
    write_json("base/config.json", text | config | {"rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}})
    write_json("base/chat_template.json", {"chat_template": "{{ messages[0].content[0].image }}"})
    assert "list of parts" in edit("--part", "text", "--layers", "0-").err
    torch.testing.assert_close(outputs(load_model("out")), outputs(whole), rtol=0, atol=1e-6)
    assert Path("out/chat_template.jinja").exists() and not Path("out/chat_template.json").exists()


def test_dropping_and_renaming_repair_a_checkpoint():
    good = write_llama("good")
    broken = {name.replace(".mlp.", ".ffn."): tensor for name, tensor in good.items()} | {
        "v_head.weight": torch.ones(1, 16)
    }
    write_llama("base", extra=dict.fromkeys(good) | broken)
    assert not edit("--drop", "v_head.*", "--rename", "ffn=mlp").err
    assert_same_tensors(load_model("out").state_dict(), good)
    write_llama("compiled", extra=dict.fromkeys(good) | {f"_orig_mod.{name}": t for name, t in good.items()})
    assert "renamed or left out already" in refused("edit", "compiled", "--rename", "_orig_mod.=", "-o", "other")
    assert "random weights" in edit("--drop", NORM, model="good").err


def test_settings_reach_what_transformers_reads():
    write_llama("base", added=CHAT_TOKENS, config={"rope_parameters": {"rope_type": "default", "rope_theta": 100}})
    settings = "rope_theta=5e5 rms_norm_eps=1e-3 do_sample=True temperature=0.5 pad_token=<unk> chat_template=chatml"
    outcome = edit(*(word for setting in settings.split() for word in ("--set", setting)))
    assert "rms_norm_eps is new" in outcome.err
    model, tokenizer = load_model("out"), load_tokenizer("out")
    assert (model.config.rope_parameters["rope_theta"], model.config.rms_norm_eps) == (5e5, 1e-3)
    generation = model.generation_config
    assert (generation.temperature, generation.pad_token_id, generation.eos_token_id) == (0.5, 0, [2, 9])
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "<|im_start|>user\na<|im_end|>\n" and tokenizer.pad_token == "<unk>"
    assert_same_tensors(read_tensors("out"), read_tensors("base"))


def test_stop_tokens_and_a_template_from_a_file():
    write_llama("base", added=("<im_start>", "<im_end>"))
    Path("mine.jinja").write_bytes(f"\ufeff{TEMPLATE}\r\n".encode())
    edit("--set", 'stop_tokens=["<im_end>", "e"]', "--set", f"chat_template={Path('mine.jinja').resolve()}")
    tokenizer = load_tokenizer("out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("<im_end>", f"{TEMPLATE}\n")
    assert transformers.GenerationConfig.from_pretrained("out").eos_token_id == [9, 7]
    assert "mine.jinja" not in Path("out/weightsmith.json").read_text()


def test_untying_stores_the_head_and_tying_drops_it():
    tensors = write_llama("base", tied=True)
    edit("--set", "tie_word_embeddings=false")
    assert_same_tensors(read_tensors("out"), tensors | {HEAD: tensors[EMBEDDING]})
    assert not load_model("out").config.tie_word_embeddings
    assert dict(ws.edit("out", settings={"tie_word_embeddings": True})).keys() == tensors.keys()


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--layers 0,2", "has no layer 2. It has 2 layers in model.layers, 0-1"),
        ("--layers 0-999999999", "has no layer 999999999"),
        ("--layers 1-0", "runs backwards"),
        ("--layers 0:2", "Cannot read '0:2' in --layers"),
        ("--layers 0-1", "Nothing would change"),
        ("--drop lm_head", "Did you mean --drop '*lm_head*'?"),
        ("--drop *", "leaves nothing"),
        ("--rename decoder=model", "has 'decoder' in it"),
        ("--rename up_proj=gate_proj", "two tensors for each of these names: model.layers.0.mlp.gate_proj.weight"),
        ("--part text", "beside other parts"),
        ("--part vision", "only text"),
        ("--set hidden_size=32 --set use_cache=false", "error: hidden_size=32 contradicts the tensors"),
        ("--set num_hidden_layers=1", "num_hidden_layers=1 contradicts"),
        ("--set num_hidden_layers=3", "Choose layers with --layers"),
        ("--set num_key_value_heads=4", "k_proj.weight is [8, 16], not [16, 16]"),
        ("--set attention_bias=true", "q_proj.bias would be missing"),
        ("--set model_type=gpt2", "no class of gpt2"),
        ("--set vocab_size=99", "resize-vocab"),
        ("--set num_key_value_heads=null", "would not give the size of"),
        ("--set max_position_embeddings=1.5", "takes a whole number"),
        ("--set rope_scaling=yarn", "takes an object"),
        ("--set top_k=many", "takes a number"),
        ("--set pad_token_id=[1,2]", "takes an id"),
        ("--set generation_config.eos_token_id=8", "8 is not the id"),
        ("--set tokenizer_config.eos_token=<end>", "has no token <end>"),
        ("--set chat_template={%if(x)%}", "not valid Jinja"),
        ("--set tie_word_embeddings=true", "lm_head.weight differs from the embedding"),
        ("--set eos_token_id=8", "8 is not the id"),
        ("--set stop_tokens=<end>", "has no token <end>"),
        ("--set dtype=float16", "Use --dtype"),
        ("--set hidden_size=big", "takes a number"),
        ("--set rms_norm_eps=NaN", "NaN"),
        ("--set text_config.x=1", "no section text_config"),
        ("--set chat_template=chatlm", "takes alpaca, chatml"),
        ("--set hidden_size", "--set expects KEY=VALUE"),
    ],
)
def test_refusals_name_their_cause(arguments, message):
    write_llama("base")
    assert message in refused("edit", "base", *arguments.split(), "-o", "out")


def test_contradictions_in_biases_and_in_an_unknown_architecture():
    saved("llama", attention_bias=True)
    assert "bias would not be loaded" in refused("edit", "base", "--set", "attention_bias=false", "-o", "out")
    heads = "--set", "num_attention_heads=2", "--set", "num_key_value_heads=2", "--set", "head_dim=16"
    assert "only with the heads of training" in edit(*heads).err
    edit_json("base/config.json", model_type="novel")
    for setting in ("hidden_size=48", "num_hidden_layers=5"):
        assert f"{setting} contradicts" in refused("edit", "base", "--set", setting, "-o", "out")
    edit("--set", "max_position_embeddings=77")


def test_resize_vocab_adds_special_tokens():
    write_llama("base")
    special = ("--add-special-token", "<tool>", "--add-special-token", "e")
    succeeds("resize-vocab", "base", "--add-token", "word", *special, "-o", "out", "--no-sync")
    tokenizer = load_tokenizer("out")
    assert (ids := tokenizer.encode("a word <tool> e")) == [3, 8, 9, 7]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "a word"
    assert load_model("out").config.vocab_size == 10


def test_numbers_get_the_types_that_transformers_demands():
    write_llama("base", config={"max_position_embeddings": 64, "rms_norm_eps": 1e-5})
    edit(
        "--set", "max_position_embeddings=1e4", "--set", "rms_norm_eps=0", "--set", "generation_config.eos_token_id=[2]"
    )
    config = load_model("out").config
    assert (config.max_position_embeddings, config.rms_norm_eps) == (10_000, 0)


def test_a_key_with_its_section_takes_effect_or_gets_a_warning():
    saved("gemma3", MULTIMODAL)
    assert not edit("--set", "text_config.rope_theta=55", "--set", "text_config.tie_word_embeddings=false").err
    model = load_model("out", MULTIMODAL)
    assert model.config.text_config.rope_parameters["full_attention"]["rope_theta"] == 55
    assert model.lm_head.weight is not model.get_input_embeddings().weight
    assert "did you mean image_size?" in edit("--set", "vision_config.imag_size=64").err


def test_a_template_replaces_the_one_that_transformers_prefers_and_may_have_its_tags():
    write_llama("base", template=TEMPLATE)
    template = "{% for m in messages %}{%- generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
    edit("--set", f"tokenizer_config.chat_template={template}")
    assert load_tokenizer("out").apply_chat_template([{"role": "user", "content": "a"}] * 2, tokenize=False) == "a"


def test_settings_that_contradict_the_experts():
    saved("qwen3_moe")
    for setting, message in {
        "num_experts_per_tok=5": "only 4 experts",
        "mlp_only_layers=[1]": "layer 1 has experts",
        "decoder_sparse_step=2": "layer 0 has experts",
    }.items():
        assert message in refused("edit", "base", "--set", setting, "-o", "out")
    assert not edit("--set", "num_experts_per_tok=4").err


def test_layers_may_be_given_in_several_flags():
    write_llama("base", layers=3)
    edit("--layers", "2,", "--layers", "0")
    assert_same_tensors(read_tensors("out"), dict(ws.edit("base", layers=[2, 0]).state_dict()))
