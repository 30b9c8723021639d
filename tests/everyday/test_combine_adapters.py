"""`combine-adapters`: PEFT's forward pass with the result, against merging the adapters, and a float64 SVD."""

import peft
import pytest
import torch

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, lora, outputs, relative_error, write_lora
from support.architectures import saved
from support.cli import refused, succeeds
from support.models import (
    EMBEDDING,
    QUERY,
    WORDS,
    edit_json,
    load_model,
    load_tokenizer,
    read_json,
    read_tensors,
    write_llama,
    write_tokenizer,
)

MODULE = QUERY.removesuffix(".weight")
pytestmark = pytest.mark.filterwarnings("error:.*adapter keys", "ignore:Setting `save_embedding_layers`")
ADDED = ("<a>", "<b>")
EXPERTS = {"targets": ["q_proj"], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
TOKENS = {"trainable_token_indices": [8, 9]}
WHOLE = {"modules_to_save": ["embed_tokens", "lm_head"]}


def load_base(added):
    model = load_model("base")
    if added:
        model.resize_token_embeddings(len(WORDS) + len(added), mean_resizing=False)
    return model


def write_adapters(configs, added=()):
    for seed, config in enumerate(configs):
        torch.manual_seed(seed)
        adapted(load_base(added), config, seed).save_pretrained(
            f"lora{seed}", save_embedding_layers=bool(added) or "auto"
        )
        if added:
            write_tokenizer(f"lora{seed}", added=added)
    return [f"lora{seed}" for seed in range(len(configs))]


def assert_same_as_merging(names, weights, added=()):
    report = ws.combine_adapters(*names, weights=weights).save("combined", sync=False)
    assert not report.warnings
    ws.merge_adapter("base", *names, weights=weights).save("long", sync=False)
    ws.merge_adapter("base", "combined").save("short", sync=False)
    before, expected = outputs(load_model("base")), outputs(load_model("long"))
    assert relative_error(outputs(load_model("short")), expected, before) < TOLERANCE
    model = peft.PeftModel.from_pretrained(load_base(added), "combined").eval()
    assert relative_error(outputs(model), expected, before) < TOLERANCE


def test_different_ranks_alphas_and_targets():
    write_llama("base")
    patterns = {"rank_pattern": {"up_proj": 1}, "alpha_pattern": {"layers.0.mlp.up_proj": 2}}
    configs = [lora(["q_proj", "embed_tokens"]), lora(r=2, use_rslora=True, **patterns), lora(["v_proj"], lora_alpha=1)]
    assert_same_as_merging(write_adapters(configs), [0.7, -0.4, 2])
    assert read_json("combined/adapter_config.json")["r"] == 5


def test_it_agrees_with_pefts_own_concatenation():
    write_llama("base")
    write_adapters([lora(["q_proj", "v_proj"]), lora(["q_proj", "up_proj"], r=2)])
    oracle = peft.PeftModel.from_pretrained(load_model("base"), "lora0", "first")
    oracle.load_adapter("lora1", "second")
    oracle.add_weighted_adapter(["first", "second"], [0.5, 1.5], "both", combination_type="cat")
    oracle.set_adapter("both")
    succeeds("combine-adapters", "lora0", "lora1", "--weight", 0.5, "--weight", 1.5, "-o", "out", "--no-sync")
    ours = peft.PeftModel.from_pretrained(load_model("base"), "out")
    assert relative_error(outputs(ours.eval()), outputs(oracle.eval()), outputs(load_model("base"))) < TOLERANCE


@pytest.mark.parametrize(
    "model_type, configs",
    [
        ("qwen3_moe", [lora(**EXPERTS), lora(r=2, **EXPERTS), lora(["k_proj"])]),
        ("gpt2", [lora(["c_attn"], fan_in_fan_out=True, bias="all"), lora(fan_in_fan_out=True, bias="all")]),
    ],
)
def test_experts_conv1d_and_biases(model_type, configs):
    saved(model_type)
    weights = [0.3, 0.7, 1][: len(configs)]
    assert_same_as_merging(write_adapters(configs), weights)


@pytest.mark.parametrize(
    "marks",
    [{"lora_B_layout": "grouped_by_expert"}, {"auto_mapping": {"unsloth_fixed": True}}],
    ids=["recorded", "left open"],
)
@pytest.mark.filterwarnings("ignore:Unexpected keyword")
def test_the_result_does_not_inherit_unsloths_layout(marks):
    """The layouts agree at rank 1, and no longer do once the factors are stacked."""
    saved("qwen3_moe")
    names = write_adapters([lora(r=1, **EXPERTS)] * 2)
    edit_json("lora0/adapter_config.json", **marks)
    assert_same_as_merging(names, [1, 1])


def test_convolutions():
    def build():
        torch.manual_seed(0)
        return torch.nn.Sequential(torch.nn.Conv2d(3, 5, 2))

    image, models = torch.randn(1, 3, 4, 4), [adapted(build(), lora(["0"], r=rank), rank) for rank in (1, 2)]
    for number, model in enumerate(models):
        model.save_pretrained(f"lora{number}")
    ws.combine_adapters("lora0", "lora1").save("out", sync=False)
    expected = models[0](image) + models[1](image) - build()(image)
    torch.testing.assert_close(peft.PeftModel.from_pretrained(build(), "out")(image), expected)


@pytest.mark.parametrize(
    "options, weights",
    [(WHOLE, [0.25, 0.75]), (TOKENS, [0.25, 0.75]), ({"targets": ["q_proj", "embed_tokens", "lm_head"]}, [1, 1])],
    ids=["modules_to_save", "trainable tokens", "factors"],
)
def test_adapters_that_added_the_same_tokens(options, weights):
    write_llama("base")
    assert_same_as_merging(write_adapters([lora(**options), lora(r=2, **options)], ADDED), weights, ADDED)
    assert load_tokenizer("combined").convert_tokens_to_ids(list(ADDED)) == [8, 9]
    assert load_model("short").get_input_embeddings().num_embeddings == 10


def test_whole_modules_that_cannot_be_added_without_the_base_are_named():
    write_llama("base")
    names = write_adapters([lora(**WHOLE), lora(**WHOLE), lora(["lm_head"])])
    message = succeeds("combine-adapters", *names[:2], "-o", "out", "--no-sync").err
    assert "weighted mean" in message and "lm_head.weight" in message
    assert "lm_head as a module to save" in refused("combine-adapters", *names[1:], "-o", "other")
    write_tokenizer("lora0", added=["<a>"]), write_tokenizer("lora1", added=["<b>"])
    assert "different tokens at the same ids" in refused("combine-adapters", *names[:2], "-o", "other")


@pytest.mark.parametrize("count, rank", [(1, 1), (1, 4), (3, 2), (3, 14)])
def test_a_lower_rank_is_the_best_one_and_the_share_is_reported(count, rank):
    shapes = {MODULE: (16, 12), "model.layers.0.mlp.up_proj": (24, 16)}
    updates = [write_lora(f"lora{seed}", shapes, seed, rank=5) for seed in range(count)]
    summary = succeeds("combine-adapters", *(f"lora{n}" for n in range(count)), "--rank", rank, "-o", "out").text
    factors, kept, whole = read_tensors("out"), 0, 0
    for module in shapes:
        left, values, right = torch.linalg.svd(sum(update[module] for update in updates), full_matrices=False)
        up, down = (factors[f"base_model.model.{module}.lora_{part}.weight"].double() for part in "BA")
        assert up.shape[1] == rank
        torch.testing.assert_close(up @ down, left[:, :rank] * values[:rank] @ right[:rank], rtol=0, atol=1e-6)
        kept, whole = kept + values[:rank].square().sum(), whole + values.square().sum()
    assert f"captures {kept / whole:.1%}" in summary
    assert read_json("out/adapter_config.json").items() >= {("r", rank), ("lora_alpha", rank)}


@pytest.mark.parametrize(
    "change, message",
    [
        ({"use_dora": True}, "use_dora True"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"peft_type": "LOHA"}, "peft_type 'LOHA'"),
        ({"new_trick": 2}, "new_trick 2"),
        ({"r": 3}, "rank 2, and the config says 3"),
        ({"task_type": "SEQ_CLS"}, "task_type is"),
    ],
)
def test_what_cannot_be_stacked_is_refused(change, message):
    for name in "ab":
        write_lora(name, {MODULE: (16, 16)}, task_type="CAUSAL_LM")
    edit_json("b/adapter_config.json", **change)
    assert message in (error := refused("combine-adapters", "a", "b", "-o", "out")) and "merge-adapter" in error


def test_adapters_of_other_models_and_idle_jobs_are_refused():
    write_lora("a", {MODULE: (16, 16)}), write_lora("wide", {MODULE: (32, 32)}), write_llama("base")
    write_lora("bare", {MODULE.removeprefix("model."): (16, 16)})
    for arguments, message in {
        "a wide": f"{MODULE} in different shapes",
        "a bare": "calls them layers",
        "a base": "base is a model",
        "a --rank 2": "Nothing would change",
        "a a --weight 1": "one finite weight",
    }.items():
        assert message in refused("combine-adapters", *arguments.split(), "-o", "out")


def list_warnings(*names, weights=None):
    report = ws.combine_adapters(*names, weights=weights).save("out", dry_run=True)
    return " ".join(note.text for note in report.warnings)


def test_an_alpha_of_zero_gets_a_warning():
    write_lora("a", {MODULE: (16, 16)}), write_lora("b", {MODULE: (16, 16)}, lora_alpha=0)
    assert "lora_alpha is 0 in b" in list_warnings("a", "b")


def test_a_subtracted_adapter_has_no_part_in_untrained_new_rows():
    write_llama("base")
    assert_same_as_merging(write_adapters([lora(["q_proj"])] * 2, ADDED), [2, -1], ADDED)


def test_an_embedding_that_was_trained_by_hand_is_not_taken_for_untrained():
    embedding = write_llama("base")[EMBEDDING]
    for row in (6, 7):
        write_lora(f"row{row}", {MODULE: (16, 16)}, extra={EMBEDDING: embedding.index_fill(0, torch.tensor(row), 1)})
    assert "not the sum" in list_warnings("row6", weights=[0.5])
    write_tokenizer("row6", added=ADDED), write_tokenizer("row7", added=ADDED)
    assert "not the sum" in list_warnings("row6", "row7")
    assert not list_warnings("row6", "row7", weights=[0.5, 0.5])


def test_trained_new_rows_that_merging_would_treat_differently_get_a_warning():
    write_llama("base")
    write_adapters([lora(["q_proj"], **TOKENS), lora(["q_proj"], **TOKENS), lora(["q_proj"])], ADDED)
    assert "which rows are new" in list_warnings("lora0", "lora1", weights=[2, -1])
    assert "which rows are new" in list_warnings("lora0", "lora2")


def test_trainable_tokens_beside_a_saved_head_get_a_warning():
    write_llama("base", tied=True)
    names = write_adapters(
        [lora(["q_proj"], trainable_token_indices=[3]), lora(["q_proj"], modules_to_save=["lm_head"])]
    )
    assert "PEFT cannot load it" in list_warnings(*names)
