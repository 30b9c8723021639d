"""Adapters from Unsloth and from older releases of PEFT, whose files mean something else than today's."""

from pathlib import Path

import pytest
from peft.tuners.tuners_utils import BaseTunerLayer

import weightsmith as ws
from support.adapters import TOLERANCE, adapted, lora, merged, outputs, relative_error
from support.architectures import saved
from support.cli import refused, succeeds
from support.models import edit_json, load_model, read_json, read_tensors, write_json, write_tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CONFIG = "adapter/adapter_config.json"
MERGE = ("merge-adapter", "adapter", "--base", "base", "-o", "out", "--overwrite")
GROUPED, RANK_MAJOR = "grouped_by_expert", "rank_major"
UNSLOTH = {"base_model_class": "MixtralForCausalLM", "unsloth_fixed": True}
BOTH = ("gate_up_proj", "down_proj")
EXPERTS = 4


def train_experts(grouped=BOTH, rank=3, **config):
    """Returns the error of the merged model. The factors of the `grouped` parameters are saved as Unsloth once did."""
    model = saved("mixtral")
    before = outputs(model)
    model = adapted(model, lora([], r=rank, target_parameters=[f"experts.{name}" for name in BOTH]))
    model.save_pretrained("adapter")
    tensors = read_tensors("adapter")
    for key, tensor in tensors.items():
        if "lora_B" in key and ("gate_up_proj" if "base_layer" in key else "down_proj") in grouped:
            tensors[key] = tensor[:, [j * EXPERTS + expert for expert in range(EXPERTS) for j in range(rank)]]
    write_tensors("adapter", tensors, "adapter_model.safetensors")
    edit_json(CONFIG, **config)
    return lambda **options: relative_error(outputs(merged(**options)), outputs(model), before)


def marker(**layouts):
    return {"unsloth_fused_expert_lora": {"parameters": {name: {"lora_B_layout": x} for name, x in layouts.items()}}}


@pytest.mark.parametrize(
    ("grouped", "config"),
    [
        (BOTH, {"lora_B_layout": GROUPED}),
        ((), {"lora_B_layout": RANK_MAJOR, "auto_mapping": UNSLOTH}),
        (BOTH, {"auto_mapping": UNSLOTH | {"lora_B_layout": GROUPED}}),
        (["down_proj"], {"lora_B_layout": RANK_MAJOR} | marker(down_proj=GROUPED)),
        (["gate_up_proj"], {"auto_mapping": UNSLOTH | marker(gate_up_proj=GROUPED, down_proj=RANK_MAJOR)}),
    ],
)
def test_a_recorded_layout_is_followed(grouped, config):
    error = train_experts(grouped, **config)
    assert error() < TOLERANCE
    assert error(expert_layout=RANK_MAJOR) < TOLERANCE


@pytest.mark.parametrize(("grouped", "right", "wrong"), [(BOTH, GROUPED, RANK_MAJOR), ((), RANK_MAJOR, GROUPED)])
def test_unsloth_without_a_marker_needs_the_layout_stated(grouped, right, wrong):
    error = train_experts(grouped, auto_mapping=UNSLOTH)
    assert f"--expert-layout {right}" in refused(*MERGE)
    with pytest.raises(ws.WeightsmithError, match=f"`expert_layout='{right}'`"):
        error()
    assert error(expert_layout=right) < TOLERANCE < 0.1 < error(expert_layout=wrong)
    assert not succeeds(*MERGE, "--expert-layout", right).err
    assert read_json("out/weightsmith.json")["history"]["parameters"]["expert_layout"] == right
    assert "not grouped." in refused(*MERGE, "--expert-layout", "grouped")


def test_other_signs_that_the_layout_is_in_doubt():
    assert train_experts(())() < TOLERANCE
    assert "nothing shows that Unsloth" in succeeds(*MERGE, "--expert-layout", GROUPED).err
    Path("adapter/README.md").write_text("---\ntags:\n- lora\n- unsloth\n---\n")
    assert "Unsloth wrote" in refused(*MERGE)
    edit_json(CONFIG, lora_B_layout=RANK_MAJOR)
    assert "overrules" in succeeds(*MERGE, "--expert-layout", GROUPED).err
    edit_json(CONFIG, **marker(down_proj="mixed"))
    assert "mixed" in refused(*MERGE)


def test_at_rank_one_the_layouts_agree():
    assert train_experts(rank=1, auto_mapping=UNSLOTH)() < TOLERANCE


def save_without_version(model):
    model.save_pretrained("adapter")
    write_json(CONFIG, {key: value for key, value in read_json(CONFIG).items() if key != "peft_version"})


GEMMA_3N = {"hidden_size_per_layer_input": 4, "laurel_rank": 4, "intermediate_size": [24, 24]}


@pytest.mark.parametrize(
    ("model_type", "kind", "settings", "options"),
    [
        ("gemma3_text", "AutoModelForCausalLM", {}, {}),
        ("gemma3_text", "AutoModelForCausalLM", {}, {"use_dora": True}),
        ("gemma3", "AutoModelForImageTextToText", {}, {}),
        ("gemma3n_text", "AutoModelForCausalLM", GEMMA_3N, {}),
        ("mbart", "AutoModelForSeq2SeqLM", {"scale_embedding": True}, {}),
    ],
)
def test_peft_before_0_18_did_not_scale_an_embeddings_update(model_type, kind, settings, options, monkeypatch):
    monkeypatch.setattr(BaseTunerLayer, "_get_embed_scale", lambda _: None)  # all that 0.18 added
    model = saved(model_type, kind, **settings)
    before = outputs(model)
    save_without_version(model := adapted(model, lora(["embed_tokens", "embed_tokens_per_layer"], **options)))
    assert "before 0.18" in succeeds(*MERGE).err
    assert relative_error(outputs(load_model("out", kind)), outputs(model), before) < TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "kind"), [("gemma2", "AutoModelForCausalLM"), ("bart", "AutoModelForSeq2SeqLM")]
)
def test_embeddings_that_did_not_scale_themselves_then(model_type, kind):
    """transformers 4 scaled Gemma 2's embeddings outside the module, and so an adapter's share too."""
    model = saved(model_type, kind)
    before = outputs(model)
    save_without_version(model := adapted(model, lora(["embed_tokens"])))
    assert "before 0.18" not in succeeds(*MERGE).err
    assert relative_error(outputs(load_model("out", kind)), outputs(model), before) < TOLERANCE


def test_tokens_trained_without_the_embeddings_scale_are_warned_about():
    save_without_version(adapted(saved("gemma3_text"), lora(["q_proj"], trainable_token_indices=[5])))
    assert "dropped an embedding's scale" in succeeds(*MERGE).err
    edit_json(CONFIG, peft_version="0.18.0")
    assert not succeeds(*MERGE).err
