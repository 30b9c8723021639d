"""Names, roles and ties, where they matter beyond adapters."""

import pytest
import torch

import weightsmith as ws
from support.architectures import tiny_model
from support.models import HEAD, edit_json, load_model, read_tensors, write_llama, write_tensors
from weightsmith.naming.roles import find_roles


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_untied_masked_language_head_stores_both_its_biases(model_type):
    for name, tied in (("tied", True), ("untied", False)):
        tiny_model(model_type, "AutoModelForMaskedLM", tie_word_embeddings=tied).save_pretrained(name)
    write_tensors("untied", {n: t for n, t in read_tensors("untied").items() if not n.endswith("decoder.bias")})
    (0.5 * ws.open("tied") + 0.5 * ws.open("untied")).save("out")
    assert not load_model("out", "AutoModelForMaskedLM").config.tie_word_embeddings


def test_a_head_called_output_inside_a_language_model():
    tensors = write_llama("base")
    write_tensors("base", {f"language_model.{name.replace('lm_head', 'output')}": t for name, t in tensors.items()})
    edit_json("base/config.json", architectures=["CompositeForCausalLM"])  # to a Llama, the prefix is a wrapper's
    assert find_roles(ws.open("base")).head == "language_model.output.weight"


def test_a_language_model_is_found_beside_a_larger_vision_tower():
    base, chat, subject = (write_llama(name, seed) for seed, name in enumerate(("base", "chat", "subject")))
    tower = {f"vision_tower.{index}.weight": torch.ones(2) for index in range(50)}
    write_tensors("subject", {f"language_model.{name}": tensor for name, tensor in subject.items()} | tower)
    ws.chat_vector("subject", chat="chat", base="base").save("out")
    torch.testing.assert_close(read_tensors("out")[f"language_model.{HEAD}"], subject[HEAD] + chat[HEAD] - base[HEAD])
