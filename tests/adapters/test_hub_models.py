"""Real weights, and older files whose keys differ from what transformers writes today."""

import peft
import pytest
import torch
import transformers

from support import SMOL_CHAT
from support.adapters import TOLERANCE, adapted, outputs, relative_error
from support.cli import succeeds
from support.models import assert_rounded_once, load_model, load_tokenizer, read_tensors

pytestmark = [pytest.mark.hub, pytest.mark.filterwarnings("ignore")]


@pytest.mark.usefixtures("chat_model_is_served")
def test_a_lora_on_smollm2_is_float64_arithmetic_rounded_once_and_still_chats():
    model = load_model(SMOL_CHAT)
    base = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=20, target_modules="all-linear"))
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.005)
    model.save_pretrained("lora")
    succeeds("merge-adapter", "lora", "--no-sync")
    factors, result = read_tensors("lora"), read_tensors("lora_merged")
    for name, tensor in result.items():
        down, up = (factors.get(f"base_model.model.{name[:-7]}.lora_{side}.weight") for side in "AB")
        assert tensor.dtype == torch.bfloat16
        if down is None:
            assert torch.equal(tensor, base[name])
        else:
            assert_rounded_once(tensor, base[name].double() + 2.5 * up.double() @ down.double())
    model, tokenizer = load_model("lora_merged", dtype=torch.float32), load_tokenizer("lora_merged")
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=120, do_sample=False)[0]
    assert "Paris" in tokenizer.decode(answer) and answer[-1] == tokenizer.eos_token_id


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        # No base-model prefix, mask buffers, and a tied head that the adapter unties.
        ("distilbert/distilgpt2", "AutoModelForCausalLM", {"target_modules": ["c_attn", "c_proj", "wte"]}),
        ("openai-community/gpt2", "AutoModelForCausalLM", {"target_modules": ["c_proj", "lm_head"]}),
        # LayerNorm.gamma and beta, and pre-training heads that make way for a classifier.
        (
            "google-bert/bert-base-uncased",
            "AutoModelForSequenceClassification",
            {"task_type": "SEQ_CLS", "bias": "all", "modules_to_save": ["LayerNorm"]},
        ),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM", {"target_modules": "all-linear", "use_dora": True}),
    ],
)
@pytest.mark.long
def test_older_files(name, kind, options):
    auto = getattr(transformers, kind)
    model = auto.from_pretrained(name).eval()
    before = outputs(model)
    model = adapted(model, peft.LoraConfig(r=2, lora_alpha=1, **options))
    model.save_pretrained("lora", save_embedding_layers=False)
    succeeds("merge-adapter", "lora", "--no-sync")
    assert relative_error(outputs(load_model("lora_merged", kind)), outputs(model), before) < TOLERANCE
