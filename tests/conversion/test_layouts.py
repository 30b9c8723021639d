"""Layout files of the user's own."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support.cli import refused, succeeds
from support.models import QUERY, assert_same_tensors, read_tensors, write_llama
from support.pipelines import load_layer, write_model
from weightsmith.naming.pipeline_layouts.entries import PipelineEntry
from weightsmith.naming.pipeline_layouts.schema import BUILT_IN, TensorSpec
from weightsmith.naming.pipeline_layouts.sizes import Sizes
from weightsmith.sidefiles import SideFiles
from weightsmith.tensors.stored import constant

MANUAL = Path(__file__).parents[2] / "docs" / "layouts.md"
FUSED = re.search(r"```yaml\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.DOTALL)[1]
CONVERT = ("convert", "model", "--to", "deepspeed", "--layout", "fused.yaml", "-o", "out")


def test_the_manuals_example_works_in_both_directions():
    tensors = write_llama("model", config={"model_type": "mine"})
    Path("fused.yaml").write_bytes(FUSED.replace("\n", "\r\n").encode("utf-8-sig"))
    succeeds(*CONVERT, "--tp", 2)
    halves = [tensors[f"model.layers.1.self_attn.{name}_proj.weight"].chunk(2)[1] for name in "qkv"]
    assert torch.equal(load_layer("out", 3, 1)["attention.qkv.weight"], torch.cat(halves))
    succeeds("convert", "out", "--to", "deepspeed", "-o", "whole")  # the record holds the layout
    os.remove("whole/weightsmith.json")
    assert "--layout" in refused("convert", "whole", "-o", "back")
    succeeds("convert", "whole", "--layout", "fused.yaml", "-o", "back")
    assert_same_tensors(read_tensors("back"), tensors)


@pytest.mark.parametrize("source", [["start/global_step001"], ["checkpoints", "--config", "start"]], ids=str)
def test_the_layout_comes_with_the_config(source):
    """The built-in layout would accept these shards too, and scramble them."""
    tensors = write_model("model", "mpt")
    sections = "n_heads * head_dim + kv_n_heads * head_dim + kv_n_heads * head_dim"
    Path("own.yaml").write_text(BUILT_IN["mpt"].read_text().replace(sections, "n_heads * 3 * head_dim"))
    succeeds("convert", "model", "--to", "deepspeed", "--tp", 2, "--layout", "own.yaml", "-o", "start")
    shutil.copytree("start", "checkpoints", ignore=shutil.ignore_patterns("*.json"))
    succeeds("convert", *source, "-o", "back")
    assert_same_tensors(read_tensors("back"), tensors)


def test_fusing_never_rounds():
    write_llama("model", extra={QUERY: torch.ones(16, 16).half()})
    Path("fused.yaml").write_text(FUSED)
    assert "different dtypes" in refused(*CONVERT)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("version: 1", "version: 2", "Upgrade weightsmith"),
        ("version: 1", "", "version: Field required"),
        ("version: 1", "version: [", "not valid YAML"),
        ("version: 1", "version: 1\n#" + "-" * 100_000, "limit of 100,000"),
        ("split: 1", "spilt: 1", "spilt"),
        ("split: 1", "split: 2", "split must be an axis"),
        ("index: i + 2", "index: i ** 2", "not a formula"),
        ("index: i + 2", "index: 0 * i", "cannot be reversed"),
        ("{i}", "0", "cannot be reversed"),
        ("self_attn.k_proj.weight, ", "", "one term for each"),
        ("tied_to: model.", "tied_to: ", "which it does not place"),
        ("blocks: num_hidden_layers", "blocks: depth", "needs depth"),
    ],
    ids=lambda text: text[:20],
)
def test_a_faulty_layout_is_refused(old, new, message):
    write_llama("model")
    assert old in FUSED
    Path("fused.yaml").write_text(FUSED.replace(old, new))
    assert message in refused(*CONVERT)


@given(st.lists(st.integers(1, 3), min_size=1, max_size=3), st.integers(1, 4), st.integers(0, 1), st.booleans())
def test_cutting_gives_each_rank_its_run_of_every_section(units, tp, axis, apart):
    parts = [
        np.random.default_rng(seed).random((count * tp * 2, 3)).swapaxes(0, axis) for seed, count in enumerate(units)
    ]
    shape = [" + ".join(f"{count * tp} * 2" for count in units), 3][:: -1 if axis else 1]
    whole = parts if apart else [np.concatenate(parts, axis)]
    slot = PipelineEntry(
        0, "key", ("name",) * len(whole), TensorSpec(shape=shape, split=axis), Sizes({}, SideFiles(), "model")
    )
    shards = slot.cut([constant(values) for values in whole], tp)
    for rank, shard in enumerate(shards):
        assert np.array_equal(shard.read(), np.concatenate([np.split(p, tp, axis)[rank] for p in parts], axis))
    for joined, values in zip(slot.join(shards), whole, strict=True):
        assert np.array_equal(joined.read(), values)
