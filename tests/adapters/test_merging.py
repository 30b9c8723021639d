"""The command as people use it: defaults, names, side files, and every way to be refused."""

import shutil
from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.adapters import write_lora
from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    HEAD,
    QUERY,
    TEMPLATE,
    WORDS,
    assert_rounded_once,
    assert_same_tensors,
    edit_json,
    load_model,
    load_tokenizer,
    read_files,
    read_json,
    read_tensors,
    write_json,
    write_llama,
    write_tensors,
    write_tokenizer,
)

MODULE = QUERY.removesuffix(".weight")
QUERIES = {f"model.layers.{layer}.self_attn.q_proj": (16, 16) for layer in range(2)}
MERGE = ("merge-adapter", "lora", "--base", "base", "-o", "out")
WEIGHTS, CONFIG = "lora/adapter_model.safetensors", "lora/adapter_config.json"


def rename_keys(path, change):
    folder, name = path.split("/")
    write_tensors(folder, {change(key): tensor for key, tensor in read_tensors(path).items()}, name)


def assert_merged(base, updates, out="out", prefix=""):
    result = read_tensors(out)
    for module, update in updates.items():
        assert_rounded_once(result[f"{prefix}{module}.weight"], base[f"{module}.weight"].double() + update)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_weights_keep_their_dtype_and_are_rounded_once(dtype):
    base, updates = write_llama("base", dtype=dtype), write_lora("lora", QUERIES)
    report = succeeds(*MERGE, "--json").json
    assert_merged(base, updates)
    result = read_tensors("out")
    assert {tensor.dtype for tensor in result.values()} == {dtype}
    untouched = [name for name in base if "q_proj" not in name]
    assert_same_tensors({name: result[name] for name in untouched}, {name: base[name] for name in untouched})
    assert report["computed"] == 2 and 0.99 < report["retained"] <= 1
    before, after = read_files("base"), read_files("out")
    assert after.keys() - before.keys() == {"README.md", "weightsmith.json"}
    assert all(after[name] == before[name] for name in before if name != "model.safetensors")


def test_a_small_update_that_rounding_eats_is_reported():
    write_llama("base", dtype=torch.bfloat16)
    write_lora("lora", QUERIES, lora_alpha=0.05)
    assert "--dtype float16 or float32" in succeeds(*MERGE).err


def test_bytes_do_not_depend_on_threads():
    write_llama("base", hidden=1024, inner=8, layers=1, dtype=torch.bfloat16)
    magnitudes = {f"{MODULE}.lora_magnitude_vector": torch.rand(1024)}
    write_lora("lora", {MODULE: (1024, 1024)}, extra=magnitudes, use_dora=True)
    for threads in (1, 3):
        ws.merge_adapter("base", "lora").save(f"out{threads}", threads=threads)
    assert_same_tensors(read_tensors("out1"), read_tensors("out3"))


def test_an_adapter_goes_on_top_of_an_expression_with_one_rounding():
    a, b = (write_llama(name, seed, dtype=torch.bfloat16) for seed, name in enumerate("ab"))
    updates = write_lora("lora", QUERIES)
    ws.merge_adapter(0.5 * ws.open("a") + 0.5 * ws.open("b"), "lora").save("out")
    assert_merged({name: (a[name].double() + b[name].double()) / 2 for name in a}, updates)


@pytest.mark.parametrize("adapter", ["lora", "lora/", WEIGHTS])
def test_the_base_and_the_output_have_defaults(adapter):
    base, updates = write_llama("base"), write_lora("lora", QUERIES, base_model_name_or_path="base")
    succeeds("merge-adapter", adapter)
    assert_merged(base, updates, "lora_merged")


def test_the_old_scripts_flags():
    base, updates = write_llama("base"), write_lora("lora", QUERIES, base_model_name_or_path="elsewhere")
    succeeds("merge-adapter", "--base_model_path", "base", "--peft_model_path", "lora")
    assert_merged(base, updates, "lora_merged")


def test_defaults_that_do_not_exist():
    write_lora("lora", QUERIES)
    assert "names no base" in refused("merge-adapter", "lora")
    assert "-o" in refused("merge-adapter", "lora", "lora")
    assert "-o" in refused("merge-adapter", "someone/lora")
    edit_json(CONFIG, base_model_name_or_path="/gone/model")
    assert "--base" in refused("merge-adapter", "lora")
    write_lora("other", QUERIES, base_model_name_or_path="/another/model")
    assert "different bases" in refused("merge-adapter", "lora", "other", "-o", "out")


def test_models_and_adapters_in_each_others_places():
    write_llama("base")
    write_lora("lora", QUERIES)
    assert "is a model, but an adapter is needed" in refused("merge-adapter", "base", "--base", "base")
    assert "merge-adapter" in refused("merge-adapter", "lora", "--base", "lora")
    assert "lies inside the input" in refused(*MERGE[:-1], "lora/out")
    Path(CONFIG).unlink()
    assert "no adapter_config.json" in refused(*MERGE)


def test_opposite_weights_sum_the_products():
    base, first, second = write_llama("base"), write_lora("a", QUERIES, 1), write_lora("b", QUERIES, 2, rank=5)
    succeeds("merge-adapter", "a", "b", "--weight", "1", "--weight", "-1", "--base", "base", "-o", "out")
    assert_merged(base, {module: first[module] - second[module] for module in first})
    for weights in (["1"], ["1", "nan"]):
        options = (word for weight in weights for word in ("--weight", weight))
        assert "one finite weight" in refused("merge-adapter", "a", "b", *options, "--base", "base", "-o", "bad")


def test_merging_twice_is_warned_about():
    write_llama("base")
    write_lora("lora", QUERIES)
    write_lora("other", QUERIES, 1)
    assert "already" not in succeeds(*MERGE).err
    assert "already" not in succeeds("merge-adapter", "other", "--base", "out", "-o", "second").err
    shutil.copytree("lora", "copy")
    assert "already" in succeeds("merge-adapter", "copy", "--base", "second", "-o", "third").err


@pytest.mark.parametrize(
    "change",
    [
        lambda key: f"_orig_mod.{key}",
        lambda key: key.replace(".weight", ".default.weight"),
        lambda key: key.replace(".weight", ".my_adapter.weight"),
        lambda key: key.replace(".self_attn", "._fsdp_wrapped_module.self_attn"),
        lambda key: key.replace("model.layers", "model.language_model.layers"),
        lambda key: key.replace("model.model.layers", "model.language_model.model.layers"),
        lambda key: key.replace("model.model.layers", "model.layers"),
        lambda key: key.removeprefix("base_model.model."),
    ],
)
def test_keys_with_wrappers(change):
    base, updates = write_llama("base"), write_lora("lora", QUERIES)
    rename_keys(WEIGHTS, change)
    succeeds(*MERGE)
    assert_merged(base, updates)


def test_a_prefix_is_rewritten_only_when_it_is_unique():
    base, updates = write_llama("base"), write_lora("lora", QUERIES)
    nested = {f"language_model.{name}": tensor for name, tensor in base.items()}
    write_tensors("base", nested)
    edit_json("base/config.json", architectures=["CompositeForCausalLM"])  # to a Llama, the prefix is a wrapper's
    assert '"" read as "language_model."' in succeeds(*MERGE).out
    assert_merged(base, updates, prefix="language_model.")
    vision = {f"vision.{module}.weight": torch.zeros(16, 16) for module in QUERIES}
    write_tensors("base", nested | vision)
    assert "ambiguous" in refused(*MERGE, "--overwrite")
    succeeds(*MERGE, "--overwrite", "--rename", "model.=language_model.model.")
    assert_merged(base, updates, prefix="language_model.")


def test_a_prefix_that_means_something_else_needs_a_rename():
    base, updates = write_llama("base"), write_lora("lora", QUERIES)
    rename_keys(WEIGHTS, lambda key: key.replace("model.model.layers", "model.vision.layers"))
    assert "--rename" in refused(*MERGE)
    assert "OLD=NEW" in refused(*MERGE, "--rename", "vision")
    succeeds(*MERGE, "--rename", "vision=model")
    assert_merged(base, updates)


def test_experts_that_an_older_release_kept_apart():
    expert = "model.layers.0.block_sparse_moe.experts.1.w3"
    names = (f"model.layers.0.block_sparse_moe.experts.{index}.w{n}.weight" for index in (0, 1) for n in (1, 2, 3))
    config = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "intermediate_size": 16}
    base = write_llama("base", extra={name: torch.randn(16, 16) for name in names}, config=config)
    updates = write_lora("lora", {expert: (16, 16)})
    succeeds(*MERGE)
    assert_merged(base, updates)


def test_a_layer_that_is_tied_to_others_is_refused():
    config = {"model_type": "diffusion_gemma", "architectures": ["DiffusionGemmaModel"]}
    write_llama("base", tied=True, extra={"decoder.layers.0.q_proj.weight": torch.ones(16, 16)}, config=config)
    write_lora("lora", {"decoder.layers.0.q_proj": (16, 16)})
    assert "also uses in other layers" in refused(*MERGE)


def test_an_unknown_architecture_goes_by_the_flag():
    base = write_llama("base", config={"model_type": "home-made"})
    updates = write_lora("lora", QUERIES, fan_in_fan_out=True)
    succeeds(*MERGE)
    assert_merged(base, {module: update.T for module, update in updates.items()})


@pytest.mark.parametrize(
    ("shapes", "extra", "message"),
    [
        ({"model.layers.2.self_attn.q_proj": (16, 16)}, {}, "model.layers 0-1"),
        ({}, {"v_head.summary.weight": torch.ones(1, 16)}, "v_head.summary"),
        ({}, {f"{MODULE}.lora_B.weight": None}, "lora_B is missing"),
        ({}, {f"{MODULE}.lora_magnitude_vector": torch.ones(16)}, "config does not explain"),
        ({}, {f"{MODULE}.lora_A.weight": torch.ones(0)}, "ZeRO-3"),
        ({}, {f"{MODULE}.lora_A.other.weight": torch.ones(2, 16)}, "several adapters"),
        ({}, {f"{MODULE}.lora_A.weight": torch.full((2, 16), torch.nan)}, "NaN"),
        ({}, {"model.norm.weight": torch.ones(15)}, "[15]"),
        ({}, {EMBEDDING: torch.ones(8, 15)}, "[8, 15]"),
        ({}, {EMBEDDING: torch.ones(6, 16)}, "cut real tokens"),
        ({"model.layers.0.mlp.up_proj": (16, 24)}, {}, "the weight is [24, 16]"),
        ({"model.norm": (16, 16)}, {}, "not a matrix"),
        ({}, {f"{module}.lora_B.weight": torch.zeros(16, 2) for module in QUERIES}, "Nothing would change"),
    ],
)
def test_tensors_that_cannot_be_merged(shapes, extra, message):
    write_llama("base")
    write_lora("lora", QUERIES | shapes, extra=extra)
    assert message in refused(*MERGE)


def test_zero_factors_beside_a_trained_module_are_warned_about():
    write_llama("base")
    zeros = {f"{module}.lora_B.weight": torch.zeros(16, 2) for module in QUERIES}
    write_lora("lora", QUERIES, extra=zeros | {HEAD: torch.ones(8, 16)}, modules_to_save=["lm_head"])
    assert "all zero" in succeeds(*MERGE).err


def test_an_empty_adapter_and_an_idle_one_among_others():
    write_llama("base")
    write_lora("lora", {})
    assert "no tensors" in refused(*MERGE)
    write_lora("lora", QUERIES, lora_alpha=0)
    write_lora("other", QUERIES)
    assert "lora changes nothing" in refused(*MERGE, "other")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "OFT"}, "before 0.16"),
        ({"peft_type": "FROM_THE_FUTURE"}, "merge_and_unload"),
        ({"peft_type": "PREFIX_TUNING"}, "keep it unmerged"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 2]]}, "passthrough"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"use_qalora": True}, "use_qalora"),
        ({"from_the_future": 0}, "from_the_future"),
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "corda", "loftq", "lora_ga", "new")),
        ({"r": 4}, "the config says 4"),
        ({"lora_alpha": None}, "should be a number"),
        ({"r": "2"}, "should be a number"),
        ({"use_rslora": "false"}, "true or false"),
        ({"use_dora": True}, "lora_magnitude_vector is missing"),
        ({"lora_bias": True}, "needs a bias"),
        ({"alpha_pattern": {"(": 1}}, "regular expression"),
        ({"trainable_token_indices": [1]}, "no rows"),
    ],
)
def test_options_that_cannot_be_honoured(options, message):
    write_llama("base")
    write_lora("lora", QUERIES, **options)
    assert message in refused(*MERGE)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(encoding):
    base, updates = write_llama("base"), write_lora("lora", QUERIES)
    Path(CONFIG).write_bytes(Path(CONFIG).read_text().replace(",", ",\r\n").encode(encoding))
    succeeds(*MERGE)
    assert_merged(base, updates)


def test_unknown_options_that_are_unset_are_harmless():
    base, updates = write_llama("base"), write_lora("lora", QUERIES, a=None, b=False, c={}, d=[], e="")
    succeeds(*MERGE)
    assert_merged(base, updates)


def test_layers_that_the_adapter_should_have_are_warned_about():
    write_llama("base", layers=3)
    write_lora("lora", QUERIES, target_modules=["q_proj"])
    assert "model.layers.2.self_attn.q_proj.weight" in succeeds(*MERGE).err
    edit_json(CONFIG, layers_to_transform=[0, 1])
    assert not succeeds(*MERGE, "--overwrite").err


def test_new_heads_must_agree_and_take_their_labels_from_the_adapters_config():
    write_llama("base", dtype=torch.bfloat16)
    head = {"score.weight": torch.randn(2, 16)}
    for seed, (name, extra) in enumerate(
        {"lora": head, "same": head, "other": {"score.weight": torch.ones(2, 16)}}.items()
    ):
        write_lora(name, QUERIES, seed, extra=extra, task_type="SEQ_CLS")
        write_json(f"{name}/config.json", {"id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0, "yes": 1}})
    assert "each bring their own score.weight" in refused(*MERGE, "other")
    succeeds(*MERGE, "same")
    model = load_model("out", "AutoModelForSequenceClassification")
    assert model.config.id2label == {0: "no", 1: "yes"}
    assert torch.equal(model.score.weight, head["score.weight"].bfloat16())


def write_chat_lora(folder, seed=0, added=("<im_start>", "<im_end>")):
    rows = {name: torch.randn(10, 16, generator=torch.Generator().manual_seed(seed)) for name in (EMBEDDING, HEAD)}
    write_lora(folder, QUERIES, extra=rows, modules_to_save=["embed_tokens", "lm_head"])
    write_tokenizer(folder, added=added, template=TEMPLATE, eos=added[1])
    return rows


def test_new_rows_tokenizer_template_and_stop_tokens_come_from_the_adapter():
    write_llama("base", template="{{ messages }}")
    Path("base/tokenizer.model").write_bytes(b"kept")
    rows = write_chat_lora("lora")
    succeeds(*MERGE)
    model, tokenizer = load_model("out"), load_tokenizer("out")
    assert torch.equal(model.lm_head.weight, rows[HEAD]) and model.config.vocab_size == len(tokenizer) == 10
    assert tokenizer.chat_template == TEMPLATE and tokenizer.eos_token_id == 9
    assert model.config.eos_token_id == model.generation_config.eos_token_id == [9, 2]
    assert Path("out/tokenizer.model").read_bytes() == b"kept"
    assert not Path("out/adapter_config.json").exists()


def test_a_weight_scales_old_rows_and_takes_new_ones_whole():
    base, rows = write_llama("base"), write_chat_lora("lora")
    other = write_lora("other", {"lm_head": (8, 16)}, 1)
    succeeds(*MERGE, "other", "--weight", "0.25", "--weight", "2")
    head = read_tensors("out")[HEAD]
    assert_rounded_once(head[:8], 0.75 * base[HEAD].double() + 0.25 * rows[HEAD][:8].double() + 2 * other["lm_head"])
    assert torch.equal(head[8:], rows[HEAD][8:])


def test_adapters_that_add_different_rows_or_tokens_are_refused():
    write_llama("base")
    write_chat_lora("lora")
    write_chat_lora("other", 1)
    Path("other/tokenizer.json").unlink()
    assert "different rows" in refused(*MERGE, "other")
    write_chat_lora("other", added=("<im_end>", "<im_start>"))
    assert "different tokens" in refused(*MERGE, "other")


def test_an_adapter_that_cut_the_padding_cuts_the_head_too():
    base = write_llama("base", rows=16)
    write_lora("lora", QUERIES, extra={EMBEDDING: base[EMBEDDING][:8]})
    succeeds(*MERGE)
    assert torch.equal(load_model("out").lm_head.weight, base[HEAD][:8])


def test_tokens_without_rows_get_the_mean_and_a_warning():
    base = write_llama("base")
    write_lora("lora", QUERIES)
    write_tokenizer("lora", added=["<pad>"])
    assert "untrained: <pad>" in succeeds(*MERGE).err
    torch.testing.assert_close(load_model("out").lm_head.weight[8], base[HEAD].mean(0))


@pytest.mark.parametrize("inline", [False, True])
def test_the_bases_template_stays_when_the_adapter_has_none(inline):
    write_llama("base", template=None if inline else "{{ messages }}")
    if inline:
        edit_json("base/tokenizer_config.json", chat_template="{{ messages }}")
    write_lora("lora", QUERIES)
    write_tokenizer("lora")
    succeeds(*MERGE)
    assert load_tokenizer("out").chat_template == "{{ messages }}"


def test_a_template_alone_is_carried_over():
    write_llama("base", added=["<im_start>", "<im_end>"], template="{{ messages }}")
    write_lora("lora", QUERIES)
    write_json("lora/tokenizer_config.json", {"chat_template": TEMPLATE, "eos_token": "<im_end>"})
    succeeds(*MERGE)
    assert load_tokenizer("out").chat_template == TEMPLATE
    assert read_json("out/generation_config.json")["eos_token_id"] == [9, 2]


def test_a_renamed_reserved_slot_a_swap_and_an_unrelated_tokenizer():
    write_llama("base", added=["<reserved_0>", "<reserved_1>"])
    write_lora("lora", QUERIES)
    write_tokenizer("lora", added=["<im_start>", "<im_end>"], template=TEMPLATE, eos="<im_end>")
    outcome = succeeds(*MERGE)
    assert not outcome.err and "<reserved_1> -> <im_end>" in outcome.out
    assert load_tokenizer("out").eos_token_id == 9
    shutil.rmtree("lora")
    write_lora("lora", QUERIES)
    write_tokenizer("lora", words=(*WORDS[:3], *"bacde"))
    assert "other tokens" in succeeds(*MERGE, "--overwrite").err
    write_tokenizer("lora", words=(*WORDS[:3], *"vwxyz"))
    assert "unrelated" in refused(*MERGE, "--overwrite")
