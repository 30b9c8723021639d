"""Every type and option: the merged model, loaded by transformers, gives the logits of PEFT's unmerged one."""

import re
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from peft import AdaLoraConfig, IA3Config, LoHaConfig, LoKrConfig, VeraConfig

from support.adapters import TOLERANCE, adapted, assert_contract, lora, merged, outputs, relative_error
from support.architectures import KINDS, saved, verdict
from support.cli import refused, succeeds
from support.devices import DEVICES
from support.models import HEAD, edit_json, load_model, read_json, read_tensors, reshard, write_llama
from support.tuners import CASES, configure, run_butterflies_on_cpu
from weightsmith.operations.adapters.peft.tuners import REFUSED, TUNERS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SOME = ["q_proj", "v_proj", "down_proj"]
ENDS = ["embed_tokens", "lm_head"]


def llama(tied=False):
    return saved("llama", tie_word_embeddings=tied, attention_bias=True, mlp_bias=True, num_key_value_heads=2)


ANY_LAYER = {
    "plain": lambda targets: lora(targets),
    "rslora": lambda targets: lora(targets, use_rslora=True),
    "dora": lambda targets: lora(targets, use_dora=True),
    "lora_bias": lambda targets: lora(targets, lora_bias=True),
    "bias all": lambda targets: lora(targets, bias="all"),
    "bias lora_only": lambda targets: lora(targets, bias="lora_only"),
}
LINEAR = ANY_LAYER | {
    "pissa": lambda targets: lora(targets, init_lora_weights="pissa"),
    "pissa dora rslora": lambda targets: lora(targets, init_lora_weights="pissa", use_dora=True, use_rslora=True),
    "olora": lambda targets: lora(targets, init_lora_weights="olora"),
    "gaussian": lambda targets: lora(targets, init_lora_weights="gaussian"),
    "vera": lambda targets: VeraConfig(r=5, target_modules=targets),
    "vera unsaved": lambda targets: VeraConfig(
        r=5, target_modules=targets, save_projection=False, projection_prng_key=9
    ),
    "adalora": lambda targets: AdaLoraConfig(init_r=4, target_r=2, lora_alpha=7, total_step=9, target_modules=targets),
    "ia3": lambda targets: IA3Config(target_modules=targets, feedforward_modules=targets[-1:]),
}
LYCORIS = {
    "loha": lambda targets: LoHaConfig(r=3, alpha=7, target_modules=targets, alpha_pattern={targets[0]: 2}),
    "loha tucker": lambda targets: LoHaConfig(r=3, alpha=7, target_modules=targets, use_effective_conv2d=True),
    "lokr": lambda targets: LoKrConfig(r=3, alpha=7, target_modules=targets, rank_pattern={targets[0]: 1}),
    "lokr both": lambda targets: LoKrConfig(r=1, alpha=7, target_modules=targets, decompose_both=True),
    "lokr tucker": lambda targets: LoKrConfig(r=1, alpha=7, target_modules=targets, use_effective_conv2d=True),
}
CONVOLUTION = ANY_LAYER | LYCORIS | {"ia3": LINEAR["ia3"]}
CONVOLUTION |= {name: partial(configure, name) for name in ("OFT", "BOFT", "HRA", "HIRA")}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", LINEAR | LYCORIS)
def test_linear_layers(name, device):
    assert_contract(llama(), (LINEAR | LYCORIS)[name](SOME), device=device)


@pytest.mark.parametrize("name", CASES)
def test_further_types(name, monkeypatch):
    """Attention has biases and the MLP has none. The layers are square, wide and tall."""
    run_butterflies_on_cpu(monkeypatch)
    model = saved("llama", attention_bias=True, num_key_value_heads=2, tie_word_embeddings=True)
    assert_contract(model, configure(name, [*SOME, "up_proj"]), quietly=True)


@pytest.mark.parametrize(
    "name",
    [
        *("DEFT", "GRALORA hybrid", "HIRA", "VBLORA", "PVERA unsaved", "RANDLORA", "TINYLORA unsaved", "UNILORA"),
        *("FOURIERFT", "WAVEFT db3", "FROD"),
    ],
)
def test_further_types_on_layers_that_are_stored_transposed(name):
    config = configure(name, ["c_attn", "c_proj", "c_fc"])
    config.fan_in_fan_out = True
    assert_contract(saved("gpt2"), config)


@pytest.mark.parametrize("name", ["OFT", "HIRA", "TINYLORA"])
def test_further_types_on_embeddings(name):
    assert not assert_contract(llama(tied=True), configure(name, ["embed_tokens", "q_proj"])).config.tie_word_embeddings


def test_every_type_of_peft_is_tested_or_refused_and_is_in_the_docs():
    tested = {build(SOME).peft_type.value for build in (LINEAR | LYCORIS).values()} | {n.split()[0] for n in CASES}
    assert tested == TUNERS.keys() and tested.isdisjoint(REFUSED)
    assert tested | REFUSED.keys() == {kind.value for kind in peft.PeftType}
    page = (Path(__file__).parents[2] / "docs/adapter-types.md").read_text(encoding="utf-8")
    sections = dict(re.findall(r"^## (.*)\n((?:(?!## ).*\n)*)", page, re.MULTILINE))
    for heading, types in (("Types that merge", tested), ("Types that are refused", REFUSED.keys())):
        assert set(re.findall(r"`([A-Z][A-Z0-9_]+)`", sections[heading])) == types


@pytest.mark.parametrize("name", LINEAR)
def test_layers_that_are_stored_transposed(name):
    """attn.c_proj is square, so only the layer's class tells."""
    config = LINEAR[name](["c_attn", "c_proj", "c_fc"])
    config.fan_in_fan_out = True
    assert_contract(saved("gpt2"), config)


def test_a_flag_that_the_last_layer_left_is_not_believed():
    assert_contract(saved("gpt2"), lora(["c_proj", "lm_head"]))
    assert not read_json("adapter/adapter_config.json")["fan_in_fan_out"]


@pytest.mark.parametrize("name", CONVOLUTION)
def test_convolutions(name, monkeypatch):
    run_butterflies_on_cpu(monkeypatch)
    kind = "AutoModel"
    config = transformers.ConvNextConfig(num_stages=2, hidden_sizes=[12, 24], depths=[1, 1], patch_size=2)
    transformers.ConvNextModel(config).save_pretrained("base")
    model = load_model("base", kind)
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained("base")
    targets = ["patch_embeddings", "downsampling_layer.1"]
    assert_contract(model, CONVOLUTION[name](targets), kind, {"pixel_values": torch.randn(1, 3, 8, 8)})


@pytest.mark.parametrize("name", ["plain", "dora", "loha tucker", "lokr"])
def test_one_dimensional_convolutions(name):
    sizes = {"conv_dim": [4, 6], "conv_kernel": [3, 2], "conv_stride": [2, 1], "num_feat_extract_layers": 2}
    model = saved("hubert", "AutoModel", conv_bias=True, num_conv_pos_embeddings=4, **sizes)
    targets = ["conv_layers.0.conv", "conv_layers.1.conv"]
    assert_contract(model, CONVOLUTION[name](targets), "AutoModel", {"input_values": torch.randn(1, 30)})


def test_three_dimensional_convolutions():
    model = saved("videomae", "AutoModel", image_size=4, patch_size=2, num_frames=2)
    inputs = {"pixel_values": torch.randn(1, 2, 3, 4, 4)}
    assert_contract(model, lora(["projection"], use_dora=True), "AutoModel", inputs)


def test_patterns_match_the_end_of_a_name_and_the_first_wins():
    patterns = {"rank_pattern": {"1.self_attn.q_proj": 5, "proj": 9}, "alpha_pattern": {"[qv]_proj": 2, "v_proj": 40}}
    model = adapted(llama(), lora(SOME, **patterns))
    model.save_pretrained("adapter")
    unmerged = peft.PeftModel.from_pretrained(load_model("base"), "adapter")
    assert relative_error(outputs(merged()), outputs(unmerged), outputs(load_model("base"))) < TOLERANCE


def test_an_adapter_in_a_bin_file():
    assert_contract(llama(), lora(use_dora=True), safe_serialization=False)
    assert Path("adapter/adapter_model.bin").exists()


def test_adalora_after_pruning():
    model = adapted(llama(), LINEAR["adalora"](["q_proj"]))
    kept = {0: [True, False, True, False], 1: [False] * 4}
    pattern = {f"model.layers.{layer}.self_attn.q_proj.lora_E.default": mask for layer, mask in kept.items()}
    for name, mask in pattern.items():
        model.base_model.model.get_parameter(name).data *= torch.tensor(mask)[:, None]
    model.peft_config["default"].rank_pattern = pattern
    model.save_pretrained("adapter")
    assert relative_error(outputs(merged()), outputs(model), outputs(load_model("base"))) < TOLERANCE


EMBEDDINGS = {
    "embedding": lambda: lora(["embed_tokens"]),
    "head": lambda: lora(["lm_head"]),
    "both": lambda: lora([*ENDS, "q_proj"]),
    "both dora": lambda: lora(ENDS, use_dora=True),
    "head pissa": lambda: lora(["lm_head"], init_lora_weights="pissa"),
    "kept tied": lambda: lora(["embed_tokens"], ensure_weight_tying=True),
    "saved embedding": lambda: lora(SOME, modules_to_save=["embed_tokens"]),
    "saved head": lambda: lora(SOME, modules_to_save=["lm_head", "norm"]),
    "saved both": lambda: lora(SOME, modules_to_save=list(ENDS)),
    "saved and kept tied": lambda: lora(SOME, modules_to_save=["embed_tokens"], ensure_weight_tying=True),
    "tokens": lambda: lora(SOME, trainable_token_indices=[5, 3]),
    "tokens in the head": lambda: lora(SOME, trainable_token_indices={"lm_head": [5, 3]}),
    "tokens in both": lambda: lora(SOME, trainable_token_indices={"embed_tokens": [5, 3], "lm_head": [5, 3]}),
    "tokens apart": lambda: lora(SOME, trainable_token_indices={"embed_tokens": [5, 3], "lm_head": [4]}),
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("saves_embeddings", [False, True])
@pytest.mark.parametrize("name", EMBEDDINGS)
def test_embeddings_and_heads(name, saves_embeddings, tied):
    result = assert_contract(llama(tied), EMBEDDINGS[name](), save_embedding_layers=saves_embeddings)
    stays_tied = tied and name in ("kept tied", "saved and kept tied", "tokens", "tokens in both")
    assert result.config.tie_word_embeddings == stays_tied == (HEAD not in read_tensors("merged"))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("rows", [100, 130])
@pytest.mark.parametrize("name", ["both", "saved embedding", "saved both", "tokens"])
def test_resized_vocabularies(name, rows, tied):
    model = llama(tied)
    model.resize_token_embeddings(rows, mean_resizing=False)
    assert assert_contract(model, EMBEDDINGS[name]()).config.vocab_size == rows


@pytest.mark.parametrize(
    ("model_type", "kind", "targets"),
    [
        ("bert", "AutoModelForMaskedLM", ["word_embeddings", "query"]),
        ("gemma3", "AutoModelForImageTextToText", ["embed_tokens"]),
        ("gemma3", "AutoModelForImageTextToText", ["lm_head"]),
        ("mistral3", "AutoModelForImageTextToText", ["embed_tokens"]),  # tied at the top level only
        ("t5", "AutoModelForSeq2SeqLM", ["embed_tokens"]),
        ("t5", "AutoModelForSeq2SeqLM", ["lm_head"]),
        ("bart", "AutoModelForSeq2SeqLM", ["decoder.embed_tokens"]),
        ("gpt2", "AutoModelForCausalLM", ["wte"]),
    ],
)
def test_other_ties(model_type, kind, targets):
    result = assert_contract(saved(model_type, kind), lora(targets), kind)
    if not result.config.is_encoder_decoder:
        assert not result.config.tie_word_embeddings and not result.config.get_text_config().tie_word_embeddings


def zamba(model_type):
    """The last two layers run one block, which is stored once and tied by tie_word_embeddings."""
    sizes = {"attention_hidden_size": 64, "attention_head_dim": 16, "mamba_headdim": 8, "num_hidden_layers": 3}
    layers = {"layers_block_type": ["linear_attention", "hybrid", "hybrid"], "hybrid_layer_ids": [1, 2]}
    model = saved(model_type, n_mamba_heads=8, use_mamba_kernels=False, **layers, **sizes)
    assert not any("layers.2.shared" in name for name in read_tensors("base"))
    return model


@pytest.mark.parametrize("model_type", ["zamba", "zamba2"])
@pytest.mark.parametrize("is_bare", [False, True])
def test_an_update_to_one_use_of_a_shared_block_is_refused(model_type, is_bare):
    model = zamba(model_type)
    adapted(model.model if is_bare else model, lora(r".*layers\.1\..*q_proj")).save_pretrained("adapter")
    assert "also uses in other layers" in refused("merge-adapter", "adapter", "--base", "base")


@pytest.mark.parametrize("model_type", ["zamba", "zamba2"])
def test_shared_blocks_stay_tied_when_the_head_is_updated(model_type):
    assert assert_contract(zamba(model_type), lora(["lm_head", "linear"])).config.tie_word_embeddings


def test_updates_to_the_further_tied_tokens_of_idefics_are_refused():
    model = saved("idefics", "AutoModelForImageTextToText", additional_vocab_size=4, tie_word_embeddings=True)
    assert model.lm_head.additional_fc.weight is model.model.embed_tokens.additional_embedding.weight
    adapted(model, lora(["additional_embedding"])).save_pretrained("adapter")
    assert "also uses in other layers" in refused("merge-adapter", "adapter", "--base", "base")


def test_updates_to_the_tied_codebooks_of_bark_are_refused():
    config = transformers.BarkFineConfig(num_layers=1, num_heads=2, hidden_size=8, block_size=8)
    (model := transformers.BarkFineModel(config)).save_pretrained("base")
    assert model.lm_heads[0].weight is model.input_embeds_layers[1].weight
    adapted(model, lora(["input_embeds_layers.1"])).save_pretrained("adapter")
    assert "also uses in other layers" in refused("merge-adapter", "adapter", "--base", "base")


def test_an_embedding_whose_ties_are_not_in_the_table_is_refused():
    """Marian ties its head and both its embeddings to `shared` as it is built."""
    model = saved("marian", "AutoModelForSeq2SeqLM", decoder_start_token_id=0)
    adapted(model, lora(["shared", "q_proj"])).save_pretrained("adapter")
    assert "tied to it" in refused("merge-adapter", "adapter", "--base", "base")


@pytest.mark.parametrize(
    ("model_type", "before", "task", "kind"),
    [
        ("llama", "AutoModelForCausalLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("gpt2", "AutoModelForCausalLM", "TOKEN_CLS", "AutoModelForTokenClassification"),
        ("roberta", "AutoModelForMaskedLM", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("distilbert", "AutoModel", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("bert", "AutoModelForSequenceClassification", "SEQ_CLS", "AutoModelForSequenceClassification"),
        ("bert", "AutoModelForMaskedLM", "QUESTION_ANS", "AutoModelForQuestionAnswering"),
    ],
)
def test_new_heads(model_type, before, task, kind):
    saved(model_type, before)
    labels = 2 if task == "QUESTION_ANS" else 5
    model = getattr(transformers, kind).from_pretrained("base", num_labels=labels, ignore_mismatched_sizes=True)
    result = assert_contract(model, lora(["q_proj", "c_attn", "query", "q_lin"], task_type=task), kind)
    assert read_json("merged/config.json")["architectures"] == [type(result).__name__]
    assert result.config.num_labels == labels


def test_a_pooler_that_the_base_lacks_comes_with_the_head():
    saved("bert", "AutoModelForMaskedLM")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("base")
    config = lora(["query"], task_type="SEQ_CLS", modules_to_save=["pooler"])
    assert_contract(model, config, "AutoModelForSequenceClassification")


@pytest.mark.parametrize("model_type", ["t5", "bart", "bert"])
def test_resized_vocabularies_with_several_ties(model_type):
    kind = "AutoModelForMaskedLM" if model_type == "bert" else "AutoModelForSeq2SeqLM"
    model = saved(model_type, kind)
    model.resize_token_embeddings(130, mean_resizing=False)
    assert_contract(model, lora(["q", "q_proj", "query"]), kind)


def test_layers_that_are_one_tensor_on_disk():
    model = saved(
        "dinov2", "AutoModel", use_swiglu_ffn=True, out_features=None, out_indices=None, image_size=4, patch_size=2
    )
    assert any("weights_in" in name for name in read_tensors("base"))
    config = lora(["up_proj", "gate_proj"], use_dora=True, bias="lora_only")
    assert_contract(model, config, "AutoModel", {"pixel_values": torch.randn(1, 3, 4, 4)})


@pytest.mark.parametrize("model_type", ["mixtral", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("parameters", [["gate_up_proj"], ["down_proj"], ["gate_up_proj", "down_proj"]])
@pytest.mark.parametrize("inner", [16, 24, 32])  # the first and the last make one of the two square
def test_fused_experts(model_type, parameters, inner):
    model = saved(model_type, intermediate_size=inner, moe_intermediate_size=inner)
    reshard("base", 3)
    targets = [f"experts.{name}" for name in parameters]
    assert_contract(model, lora([], target_parameters=targets, alpha_pattern={"down_proj": 2}))


def test_square_experts_from_an_unknown_release_are_refused():
    model = saved("mixtral", intermediate_size=32)
    adapted(model, lora([], target_parameters=["experts.down_proj"])).save_pretrained("adapter")
    edit_json("adapter/adapter_config.json", peft_version=None)
    assert "square" in refused("merge-adapter", "adapter", "--base", "base")


def test_several_adapters_of_several_types_add_their_own_effects():
    base = write_llama("base", dtype=torch.float64)
    configs = [
        lora(SOME),
        lora(SOME, use_dora=True),
        LINEAR["ia3"](SOME),
        LINEAR["pissa"](SOME),
        EMBEDDINGS["saved both"](),
    ]
    weights, expected = [1, -1, 0.5, 2, -0.25], {name: tensor.clone() for name, tensor in base.items()}
    for index, (config, weight) in enumerate(zip(configs, weights, strict=True)):
        model = adapted(load_model("base", dtype=torch.float32), config, seed=index)
        model.save_pretrained(f"a{index}")
        for name, tensor in model.merge_and_unload().state_dict().items():
            expected[name] += weight * (tensor - base[name])
    options = (word for weight in weights for word in ("--weight", weight))
    succeeds("merge-adapter", *(f"a{index}" for index in range(5)), *options, "--base", "base", "-o", "out")
    torch.testing.assert_close(read_tensors("out"), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        *(("causal", name) for name in ("llama", "qwen3", "gemma3_text", "gpt2", "gpt_neox", "mpt")),
        *(("causal", name) for name in ("mixtral", "qwen3_moe", "gpt_oss")),
        *(("image-text", name) for name in ("gemma3", "llava", "qwen2_vl")),
        ("seq2seq", "t5"),
        ("classification", "bert"),
    ],
)
def test_named_architectures(task, model_type):
    outcome, remark = verdict(model_type, KINDS[task])
    assert outcome == "match", remark
