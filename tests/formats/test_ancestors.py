"""The record's history, over many generations."""

import json
from pathlib import Path

import pytest
import torch

import weightsmith as ws
from support.adapters import write_lora
from support.cli import cli, succeeds
from support.models import QUERY, read_json, write_json, write_llama, write_tensors


def breed(generations):
    """Merge two models with each other, again and again."""
    for side in "ab":
        write_tensors(f"{side}0", {"w": torch.randn(8)})
    for number in range(1, generations + 1):
        parents = {side: f"{side}{number - 1}" for side in "ab"}
        for side, expression in (("a", "0.99*a + 0.01*b"), ("b", "0.01*a + 0.99*b")):
            ws.calc(expression, parents).save(f"{side}{number}", sync=False)


def follow(record, entry):
    """Resolve a reference as docs/formats.md says."""
    return record["ancestors"][entry["ancestor"]] if "ancestor" in entry else entry


def test_each_ancestor_is_described_once_and_none_is_lost():
    breed(40)
    sizes = [Path(f"a{number}/weightsmith.json").stat().st_size for number in (20, 40)]
    assert sizes[1] < 2.2 * sizes[0]
    record = read_json("a40/weightsmith.json")
    assert record["format_version"] == 1 and json.dumps(record).count('"parameters"') == 2 * 39 + 1
    step = record["history"]
    for number in reversed(range(40)):
        model = follow(record, step["inputs"]["ab"[number % 2]])
        assert model["name"] == f"{'ab'[number % 2]}{number}" and "fingerprint" in model
        step = follow(record, model["history"]) if number else None
    shown = succeeds("inspect", "a40").out
    assert all(name in shown for name in ("a39", "b39", "a38", "b38", "a37"))


def test_a_record_that_repeats_its_ancestors_is_folded():
    history = {"name": "root", "fingerprint": "0"}
    for number in range(10):
        parents = {side: {"name": f"{side}{number}", "fingerprint": side, "history": history} for side in "ab"}
        history = {"operation": "calc", "parameters": {}, "inputs": parents | ({"c": history} if not number else {})}
    write_tensors("old", {"w": torch.ones(2)})
    write_json(
        Path("old/weightsmith.json"), {"format_version": 1, "kind": "weights", "metadata": {}, "history": history}
    )
    (ws.open("old") * 2).save("out")
    assert Path("out/weightsmith.json").read_text().count('"a3"') == 1


def test_an_adapter_is_recognised_far_back_in_the_history():
    write_llama("base")
    write_lora("lora", {QUERY.removesuffix(".weight"): (16, 16)})
    model = ws.merge_adapter("base", "lora")
    for _ in range(40):
        model = ws.convert(model)
    model.save("merged")
    assert "ancestors" in read_json("merged/weightsmith.json")
    outcome = cli("merge-adapter", "lora", "--base", "merged", "-o", "out")
    assert "already" in outcome.err + outcome.out


@pytest.mark.parametrize(
    "ancestors",
    [
        7,
        {},
        {"x": None},
        {"x": {"ancestor": "x"}},
        {"x": {"operation": "loop", "inputs": {str(role): {"ancestor": "x"} for role in range(100)}}},
        {"x": {"name": [], "history": {"ancestor": ["x"]}, "inputs": 3}},
    ],
)
def test_damaged_references_do_no_harm(ancestors):
    write_llama("model")
    record = {"format_version": 1, "kind": "weights", "metadata": {}, "history": {"ancestor": "x"}}
    write_json(Path("model/weightsmith.json"), record | {"ancestors": ancestors})
    for folder in ("model", "out"):
        assert len(succeeds("inspect", folder).out) < 10_000
        succeeds("convert", folder, "-o", "out" if folder == "model" else "again")
