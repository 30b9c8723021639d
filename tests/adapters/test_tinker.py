"""Tinker's adapters. The oracle adds each product to the parameter in memory, whatever the files call it."""

import pytest
import torch

from support.adapters import merged
from support.architectures import saved
from support.cli import refused
from support.models import edit_json, load_model, read_json, write_json, write_tensors

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

RANK, SCALE = 2, 3
MERGE = ("merge-adapter", "adapter", "--base", "base")


class Training:
    """Draws factors for views of a model's parameters, and updates the model by them."""

    def __init__(self, model):
        self.model, self.tensors = model.requires_grad_(False), {}

    def adapt(self, module, weight, shared=None):
        """`weight` is [outputs, inputs], after any experts. All experts have the same `shared` factor."""
        *experts, outputs, inputs = weight.shape
        factors = {"A": torch.randn(*experts, RANK, inputs) / 10, "B": torch.randn(*experts, outputs, RANK) / 10}
        if shared:
            factors[shared] = factors[shared][:1]
        weight += SCALE * factors["B"] @ factors["A"]
        self.tensors |= {f"base_model.model.model.{module}.lora_{n}.weight": t for n, t in factors.items()}

    def adapt_experts(self, module, gate, up, down):
        for name, weight, shared in (("w1", gate, "A"), ("w3", up, None), ("w2", down, "B")):
            self.adapt(f"{module}.{name}", weight, shared)

    def save(self):
        write_tensors("adapter", self.tensors, "adapter_model.safetensors")
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK * SCALE, "target_modules": "all-linear"}
        write_json("adapter/adapter_config.json", config | {"task_type": "CAUSAL_LM"})

    def check(self, kind="AutoModelForCausalLM"):
        self.save()
        torch.testing.assert_close(merged(kind, quietly=True).state_dict(), self.model.state_dict())


def train_qwen3_moe(tied=False):
    training = Training(model := saved("qwen3_moe", tie_word_embeddings=tied))
    layer, model.lm_head.weight = model.model.layers[1], torch.nn.Parameter(model.lm_head.weight.clone(), False)
    training.adapt("unembed_tokens", model.lm_head.weight)
    training.adapt("layers.1.self_attn.q_proj", layer.self_attn.q_proj.weight)
    experts = layer.mlp.experts
    training.adapt_experts("layers.1.mlp.experts", *experts.gate_up_proj.chunk(2, 1), experts.down_proj)
    return training


@pytest.mark.parametrize("tied", [False, True])
def test_separate_experts_and_the_head(tied):
    train_qwen3_moe(tied).check()


def test_gpt_oss_with_square_experts():
    training = Training(model := saved("gpt_oss", intermediate_size=32))
    layer = model.model.layers[0]
    training.adapt("layers.0.attn.o_proj", layer.self_attn.o_proj.weight)
    gate_up, down = layer.mlp.experts.gate_up_proj.mT, layer.mlp.experts.down_proj.mT
    training.adapt_experts("layers.0.mlp.experts", gate_up[:, ::2], gate_up[:, 1::2], down)
    training.check()


def train_qwen3_5():
    training = Training(model := saved("qwen3_5_moe", "AutoModelForImageTextToText"))
    layer = model.model.language_model.layers[0]
    attention, experts = layer.linear_attn, layer.mlp.experts
    heights = [attention.key_dim, attention.key_dim, attention.value_dim]
    for name, rows in zip("qkv", attention.in_proj_qkv.weight.split(heights), strict=True):
        training.adapt(f"layers.0.linear_attn.in_proj_{name}", rows)
    training.adapt("layers.0.linear_attn.in_proj_z", attention.in_proj_z.weight)
    training.adapt("unembed_tokens", model.lm_head.weight)
    training.adapt_experts("layers.0.mlp.experts", *experts.gate_up_proj.chunk(2, 1), experts.down_proj)
    return training


@pytest.mark.parametrize("is_fused_on_disk", [False, True])
def test_a_vision_model_with_split_attention(is_fused_on_disk):
    training = train_qwen3_5()
    if is_fused_on_disk:
        load_model("base", "AutoModelForImageTextToText").save_pretrained("base", save_original_format=False)
    training.check("AutoModelForImageTextToText")


def test_nemotron():
    training = Training(model := saved("nemotron_h", layers_block_type=["mamba", "moe"]))
    mamba, experts = model.model.layers[0].mixer, model.model.layers[1].mixer.experts
    width = mamba.intermediate_size
    training.adapt("layers.0.mixer.gate_proj", mamba.in_proj.weight[:width])
    training.adapt("layers.0.mixer.x_proj", mamba.in_proj.weight[width : 2 * width])
    training.adapt("layers.0.mixer.out_proj", mamba.out_proj.weight)
    training.adapt("lm_head", model.lm_head.weight)
    training.adapt("layers.1.mixer.experts.w1", experts.up_proj, "A")
    training.adapt("layers.1.mixer.experts.w2", experts.down_proj, "B")
    empty = (f"base_model.model.model.layers.1.mixer.experts.w3.lora_{factor}.weight" for factor in "AB")
    training.tensors |= {key: torch.zeros(0) for key in empty}
    training.check()


def test_what_leaves_the_update_in_doubt_is_refused():
    training = train_qwen3_5()
    training.save()
    config = read_json(path := "adapter/adapter_config.json")
    edit_json(path, r=4)
    assert "the config says 4" in refused(*MERGE)
    write_json(path, {key: value for key, value in config.items() if key != "lora_alpha"})
    assert 'no "lora_alpha"' in refused(*MERGE)
    whole = training.tensors
    training.tensors = {key: tensor[:3] if ".w3." in key else tensor for key, tensor in whole.items()}
    training.save()
    assert "fit nothing" in refused(*MERGE)
    training.tensors = {key: tensor for key, tensor in whole.items() if "in_proj_k" not in key}
    training.save()
    assert "where its rows start" in refused(*MERGE)
