"""Chat vectors and arithmetic on SmolLM2, from the Hub."""

import pytest
import torch

from support import SMOL_BASE, SMOL_CHAT
from support.cli import succeeds
from support.models import assert_rounded_once, load_model, load_tokenizer, read_json, read_tensors

pytestmark = pytest.mark.hub


def hub_tensors(name):
    from huggingface_hub import hf_hub_download

    return read_tensors(hf_hub_download(name, "model.safetensors"))


def answer(folder, question):
    """Fails unless the model ends its turn by itself."""
    model, tokenizer = load_model(folder, dtype=torch.float32), load_tokenizer(folder)
    turn = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply[-1]) == "<|im_end|>"
    return tokenizer.decode(reply)


@pytest.mark.usefixtures("chat_model_is_served")
@pytest.mark.long
def test_a_chat_vector_on_a_light_fine_tune():
    subject, tokenizer = load_model(SMOL_BASE, dtype=torch.float32), load_tokenizer(SMOL_BASE)
    batch = tokenizer("Ribosomes read messenger RNA and join amino acids into proteins.", return_tensors="pt")
    optimizer = torch.optim.SGD(subject.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        subject(**batch, labels=batch["input_ids"]).loss.backward()
        optimizer.step()
    subject.bfloat16().save_pretrained("subject", max_shard_size="100MB")
    tokenizer.save_pretrained("subject")
    del subject, optimizer

    succeeds("chat-vector", "subject", "--chat", SMOL_CHAT, "--base", SMOL_BASE, "-o", "out", "--no-sync")
    subject, chat, base = read_tensors("subject"), hub_tensors(SMOL_CHAT), hub_tensors(SMOL_BASE)
    assert sum(not torch.equal(subject[name], base[name]) for name in base) > 200
    for name, tensor in read_tensors("out").items():
        assert_rounded_once(tensor, subject[name].double() + chat[name].double() - base[name].double())
    assert "Paris" in answer("out", "What is the capital of France?")
    assert len(read_json("out/weightsmith.json")["history"]["inputs"]["base"]["commit"]) == 40
