"""`MODEL+ADAPTER` stands for what `merge-adapter` would write."""

import os

import pytest

import weightsmith as ws
from support.awkward import write_adapter, write_model
from support.cli import refused, succeeds
from support.models import assert_same_tensors, read_tensors


@pytest.fixture(autouse=True)
def inputs(in_a_scratch_folder):
    write_model("base"), write_model("a", "a"), write_adapter("lora")
    succeeds("merge-adapter", "lora", "--base", "base", "-o", "merged", "--no-sync")


@pytest.mark.parametrize(
    "command",
    [
        "convert {}",
        "calc x-y x={} y=a",
        "chat-vector a --chat {} --base base",
        "resize-vocab {} --add-token <new>",
        "extract-adapter {} --base base --rank 2",
        "merge-adapter lora --base {}",
    ],
)
def test_a_command_gives_what_it_gives_for_the_merged_model(command):
    succeeds(*command.format("base+lora").split(), "-o", "short", "--no-sync")
    succeeds(*command.format("merged").split(), "-o", "long", "--no-sync")
    assert_same_tensors(read_tensors("short"), read_tensors("long"))


def test_reports_and_deltas():
    succeeds("diff", "base+lora", "merged")
    assert "LlamaForCausalLM" in succeeds("inspect", "base+lora").out
    ws.apply_delta("base", ws.make_delta("base", "base+lora")).save("restored", sync=False)
    assert_same_tensors(read_tensors("restored"), read_tensors("merged"))
    assert "PEFT's unmerged model" in succeeds("verify", "merged", "--against", "base+lora").out
    assert "Save the model" in refused("verify", "base+lora")


def test_a_plus_in_a_name_is_part_of_it():
    os.rename("base", "c++"), os.rename("lora", "lora+dpo")
    succeeds("diff", "c+++lora+dpo", "merged")
    os.rename("a", "c+++lora+dpo")
    assert not ws.diff("c+++lora+dpo", "merged").same


def test_slips():
    assert "Did you mean lora?" in (message := refused("inspect", "base+lorra")) and "MODEL+ADAPTER" in message
    assert "a is a model, but an adapter is needed" in refused("inspect", "base+a")
    for command in ("combine-adapters base+lora lora", "merge-adapter base+lora"):
        assert "stands for a whole model, but an adapter is needed" in refused(*command.split(), "-o", "out")
