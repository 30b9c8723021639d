"""SmolLM2 and its chat model."""

import pytest
import torch

from support import SMOL_BASE, SMOL_CHAT
from support.cli import succeeds
from support.merging import recipe_of, write_recipe
from support.models import load_model, load_tokenizer

pytestmark = [pytest.mark.hub, pytest.mark.slow]


@pytest.mark.parametrize(
    "recipe",
    [
        recipe_of("ties", {f"{SMOL_CHAT}@main": {"weight": 1, "density": 0.8}}, SMOL_BASE),
        recipe_of("slerp", {SMOL_CHAT: {}}, SMOL_BASE, t=[{"filter": "mlp", "value": [0.7, 0.9]}, {"value": 0.8}]),
    ],
    ids=["ties", "slerp"],
)
@pytest.mark.usefixtures("chat_model_is_served")
def test_a_merge_answers_a_question_and_stops(recipe):
    succeeds("merge", write_recipe(recipe), "out", "--no-sync")
    model, tokenizer = load_model("out", dtype=torch.float32), load_tokenizer("out")
    question = [{"role": "user", "content": "What is the capital of France? Answer in one word."}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    answer = tokenizer.decode(model.generate(**prompt, max_new_tokens=150)[0, prompt["input_ids"].shape[1] :])
    assert "Paris" in answer and answer.endswith("<|im_end|>"), answer
