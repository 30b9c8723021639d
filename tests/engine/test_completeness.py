"""The check of a result against its architecture. transformers' own loading report is the oracle."""

import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

import weightsmith as ws
from support.architectures import tiny_model
from support.cli import refused, succeeds
from support.completeness import list_saved_tensors, list_verdicts
from support.meta_models import build_small
from support.models import (
    EMBEDDING,
    HEAD,
    NORM,
    QUERY,
    assert_same_tensors,
    load_model,
    read_files,
    read_json,
    read_tensors,
    write_json,
    write_llama,
    write_tensors,
    write_tokenizer,
)
from weightsmith.naming.loading import predict_loading

UP = "model.layers.1.mlp.up_proj.weight"
SAMPLE = (
    "LlamaForCausalLM GPT2LMHeadModel BertForMaskedLM T5ForConditionalGeneration MixtralForCausalLM "
    "DeepseekV3ForCausalLM Qwen3NextForCausalLM MambaForCausalLM Zamba2ForCausalLM DoryForCausalLM "
    "Gemma3ForConditionalGeneration Qwen2_5_VLForConditionalGeneration WhisperForConditionalGeneration Wav2Vec2ForCTC "
    "ViTForImageClassification ResNetForImageClassification CLIPModel NomicBertModel"
)


def save_tiny(folder, model_type, kind="AutoModelForCausalLM", **settings):
    tiny_model(model_type, kind, **settings).save_pretrained(folder)
    return read_tensors(folder)


def list_missing(folder, kind="AutoModelForCausalLM"):
    return getattr(transformers, kind).from_pretrained(folder, output_loading_info=True)[1]["missing_keys"]


def list_warned(report):
    return {name for note in report.warnings for name in note.names}


@pytest.mark.parametrize("name", SAMPLE.split())
def test_a_sample_of_the_sweep(name):
    verdicts = [(change, verdict) for _, change, verdict, _ in list_verdicts(name, variants=2)]
    assert verdicts[:2] == [("intact", "rightly silent"), ("removed", "caught")]
    assert "FALSE ALARM" not in {verdict for _, verdict in verdicts}


@pytest.mark.parametrize(
    "name",
    ["T5ForConditionalGeneration", "BambaForCausalLM", "CanineForSequenceClassification", "Dots3NoteForCausalLM"],
)
def test_no_single_tensor_can_go_unnoticed(name):
    settings, model = build_small(name)
    shapes = {key: tuple(tensor.shape) for key, tensor in list_saved_tensors(model).items()}
    assert not predict_loading(shapes, settings).missing_keys
    assert all(
        predict_loading({n: s for n, s in shapes.items() if n != gone}, settings).missing_keys for gone in shapes
    )


@pytest.mark.parametrize(
    "options",
    [
        {"extra": {UP: None}},
        {"extra": {f"model.layers.{layer}.input_layernorm.weight": None for layer in range(2)}},
        {"extra": {HEAD: None}},
        {"config": {"num_hidden_layers": 3}},
        {"config": {"attention_bias": True}},
        {"config": {"architectures": ["LlamaForSequenceClassification"]}},
    ],
)
def test_what_transformers_would_make_up_is_named(options):
    write_llama("model", **options)
    reports = [ws.convert("model").save("out", dry_run=dry_run, sync=False) for dry_run in (True, False)]
    missing = list_missing("out", read_json("out/config.json")["architectures"][0])
    assert missing and list_warned(reports[0]) == list_warned(reports[1]) == missing
    assert "random weights" in ws.inspect("model").problems[0]


@pytest.mark.parametrize(
    "command",
    [
        "calc (a+b)/2 a=a b=b -o out",
        "calc (a+b)/2 a=a b=b -o out.safetensors",
        "chat-vector a --chat b --base c -o out",
        "resize-vocab a --add-token <x> -o out",
        "merge recipe.yml -o out",
        "delta apply a delta -o out",
    ],
)
def test_every_writing_command_checks(command):
    for seed, name in enumerate("abc"):
        write_llama(name, seed, extra={UP: None})
    Path("recipe.yml").write_text("{merge_method: linear, models: [{model: a}, {model: b}], parameters: {weight: 1}}")
    succeeds("delta", "make", "a", "b", "-o", "delta", "--no-sync")
    assert UP in succeeds(*command.split(), "--dry-run").err


def test_a_missing_expert_is_named_as_it_was_stored():
    tensors, expert = save_tiny("model", "mixtral"), "model.layers.1.block_sparse_moe.experts.2.w3.weight"
    assert not ws.convert("model").save("whole", dry_run=True).warnings
    del tensors[expert]
    write_tensors("model", tensors)
    assert list_warned(ws.convert("model").save("out", dry_run=True)) == {expert}


def test_a_composite_model_with_another_type_of_language_model():
    text = tiny_model("qwen2").config.to_dict()
    tensors = save_tiny("model", "llava", "AutoModelForImageTextToText", text_config=text)
    assert not ws.convert("model").save("whole", dry_run=True).warnings
    write_tensors("model", {name: t for name, t in tensors.items() if "layers.1.self_attn.k_proj.bias" not in name})
    missing = list_missing("model", "AutoModelForImageTextToText")
    assert len(missing) == 2 and list_warned(ws.convert("model").save("out", dry_run=True)) == missing


def test_a_classifier_adapter_without_its_pooler():
    kind = "AutoModelForSequenceClassification"
    save_tiny("base", "deberta-v2", "AutoModelForMaskedLM", pooler_hidden_size=32)
    config = peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query_proj"], init_lora_weights=False)
    peft.get_peft_model(getattr(transformers, kind).from_pretrained("base"), config).save_pretrained("lora")
    report = ws.merge_adapter("base", "lora").save("out", sync=False)
    assert list_warned(report) >= list_missing("out", kind) == {"pooler.dense.weight", "pooler.dense.bias"}


@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], None])
@pytest.mark.parametrize("flags", [[], ["--dry-run"]])
def test_another_models_config_is_refused(architectures, flags):
    torch.save(write_llama("small", hidden=32), "model.pt")
    write_llama("large", hidden=64, config={"architectures": architectures})
    message = refused("convert", "model.pt", "--config", "large", "-o", "out", *flags)
    assert f"{EMBEDDING} is [8, 32], not [8, 64]" in message and "--config" in message
    assert "contradict" in succeeds("convert", "model.pt", "--config", "large", "-o", "out.safetensors").err


def test_convolutions_as_mlx_orders_them_are_only_a_warning():
    tensors = save_tiny("model", "mamba")
    write_tensors("model", {name: t.movedim(2, 1) if "conv1d.weight" in name else t for name, t in tensors.items()})
    assert "conv1d.weight" in succeeds("calc", "0.5*a", "a=model", "-o", "out", "--no-sync").err


def test_an_exact_delta_restores_a_target_that_does_not_load():
    write_llama("base")
    write_llama("target", 1, config={"intermediate_size": 48})
    succeeds("delta", "make", "base", "target", "-o", "delta", "--no-sync")
    assert "contradict" in succeeds("delta", "apply", "base", "delta", "-o", "out", "--no-sync").err
    assert_same_tensors(read_tensors("out"), read_tensors("target"))
    assert read_files("out")["config.json"] == read_files("target")["config.json"]


def test_keys_that_a_config_leaves_out_have_their_defaults():
    save_tiny("model", "gpt2")
    config = read_json("model/config.json")
    write_json(
        "model/config.json", {key: config[key] for key in config if key not in ("n_inner", "tie_word_embeddings")}
    )
    assert not ws.convert("model").save("out", dry_run=True).warnings
    write_json("model/config.json", {key: config[key] for key in config if key != "n_positions"} | {"n_ctx": 4})
    assert not ws.convert("model").save("out", dry_run=True).warnings
    write_json("model/config.json", {key: config[key] for key in config if key != "vocab_size"})
    assert "not [50257, 32]" in refused("convert", "model", "-o", "out")


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["NovelForCausalLM"]},
        {"model_type": "novel"},
        {"auto_map": {"AutoModelForCausalLM": "modeling.LlamaForCausalLM"}},
    ],
)
def test_what_cannot_be_checked_is_only_noted(config):
    write_llama("model", extra={UP: None, NORM: torch.ones(3)}, config=config)
    outcome = succeeds("convert", "model", "-o", "out", "--no-sync")
    assert "not checked" in outcome.out and not outcome.err


@pytest.mark.parametrize("value", [None, "wide", [1, 2], {"a": 1}, 2.5, -1, 10**30])
@pytest.mark.parametrize(
    "key", ["vocab_size", "num_key_value_heads", "__class__", "num_hidden_layers", "architectures"]
)
def test_an_odd_setting_gives_no_traceback(key, value):
    write_llama("model", extra={HEAD: None}, config={key: value})
    succeeds("inspect", "model")


def test_tensors_that_the_table_does_not_list_are_kept():
    tensors = write_llama("model", extra={"model.layers.2.eh_proj.weight": torch.ones(2, 2), "v_head": torch.ones(1)})
    assert not succeeds("convert", "model", "-o", "out", "--no-sync").err
    assert_same_tensors(read_tensors("out"), tensors)


def test_names_of_another_convention_are_not_written_quietly():
    tensors = write_llama("model")
    write_tensors("model", {name.replace(".weight", ".kernel"): tensor for name, tensor in tensors.items()})
    assert "would find 0 of the 21 parameters" in succeeds("convert", "model", "-o", "out", "--no-sync").err


@pytest.mark.parametrize("command", ["convert a", "calc (a+b)/2 a=a b=b"])
def test_a_model_with_its_lora_layers_inside_is_refused(command):
    for seed, name in enumerate("ab"):
        write_llama(name, seed)
        model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), load_model(name))
        write_tensors(name, model.state_dict())
    message = refused(*command.split(), "-o", "out")
    assert QUERY.replace("weight", "base_layer.weight") in message and "merge-adapter" in message


def test_a_zero_save_with_lora_layers_inside_is_still_converted():
    write_llama("model")
    model = peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["q_proj"]), load_model("model"))
    Path("save").mkdir()
    torch.save({"module": model.state_dict()}, "save/mp_rank_00_model_states.pt")
    assert "adapter's layers" in succeeds("convert", "save", "--config", "model", "-o", "out", "--no-sync").err


def test_experts_as_mlx_stores_them_are_refused():
    tensors = save_tiny("model", "qwen3_moe")
    for first in [name for name in tensors if ".experts.0." in name]:
        experts = [tensors.pop(first.replace(".experts.0.", f".experts.{expert}.")) for expert in range(4)]
        tensors[first.replace("experts.0", "switch_mlp")] = torch.stack(experts)
    write_tensors("model", tensors)
    assert "mlx-lm" in refused("convert", "model", "--to", "hf", "-o", "out")
    assert "experts.gate_up_proj" in succeeds("calc", "0.5*a", "a=model", "-o", "out", "--no-sync").err


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("how", ["flag", "dtype", "out_dtype"])
@pytest.mark.parametrize("model_type, kind", [("glm4_moe", "AutoModelForCausalLM"), ("t5", "AutoModelForSeq2SeqLM")])
def test_what_transformers_keeps_in_float32_stays_so(model_type, kind, how, dtype):
    for name, shift in (("a", 0.0), ("b", 0.002)):
        tensors = save_tiny(name, model_type, kind)
        biases = {key: 7 + shift + torch.arange(4) / 1000 for key in tensors if "e_score_correction_bias" in key}
        write_tensors(name, {key: tensor + shift for key, tensor in tensors.items()} | biases)
        write_tokenizer(name)
    setting, flags = ("", ["--dtype", dtype]) if how == "flag" else (f"{how}: {dtype}", [])
    Path("recipe.yml").write_text(
        f"merge_method: linear\nmodels: [{{model: a}}, {{model: b}}]\nparameters: {{weight: 1}}\n{setting}"
    )
    summary = succeeds("merge", "recipe.yml", "-o", "out", "--no-sync", *flags).out
    getattr(transformers, kind).from_pretrained("a", dtype=dtype).save_pretrained("oracle")
    result, expected = read_tensors("out"), {name: tensor.dtype for name, tensor in read_tensors("oracle").items()}
    assert {name: tensor.dtype for name, tensor in result.items()} == expected
    assert ("as transformers keeps them" in summary) == (torch.float32 in expected.values())
    assert read_json("out/config.json")["dtype"] == dtype
    for name, bias in biases.items():
        assert torch.allclose(result[name], bias - 0.001, atol=1e-5)


@pytest.mark.slow
def test_the_check_needs_no_torch():
    write_llama("model", extra={UP: None})
    program = "import sys, weightsmith as ws; assert ws.inspect('model').problems; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "openai/whisper-tiny",
        "google/vit-base-patch16-224",
        "sentence-transformers/all-MiniLM-L6-v2",
    ],
)
def test_real_models_raise_no_alarm(name):
    report = ws.convert(ws.open(name, stream=True)).save("out", dry_run=True)
    assert not report.warnings and not any("not checked" in note.text for note in report.notes)
