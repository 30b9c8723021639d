"""Every format that weightsmith writes, through each report."""

from dataclasses import replace

import pytest
import torch

import weightsmith as ws
from support.cli import cli, refused, succeeds
from support.models import QUERY, load_model, write_llama
from weightsmith.formats.registry import open_stored
from weightsmith.kernels.dtypes import FLOAT32
from weightsmith.reports.verify.inputs import Inputs, check


@pytest.mark.parametrize(("format", "options"), [("deepspeed", ["--pp", 2, "--tp", 2]), ("paddle", [])])
def test_another_layout_of_one_model(format, options):
    tensors = write_llama("model", dtype=torch.bfloat16)
    write_llama("turned", dtype=torch.bfloat16, extra={QUERY: tensors[QUERY].T})
    succeeds("convert", "model", "--to", format, *options, "-o", "other")
    found = ws.inspect("other")
    assert (found.format, found.parameters, found.problems) == (format, load_model("model").num_parameters(), ())
    assert ws.diff("other", "model").same_weights and ws.diff("model", "other").same_weights
    assert cli("diff", "other", "turned", "--json").json["changed"] == [QUERY]
    message = refused("verify", "other")
    assert f"in {format} format" in message and "`weightsmith convert`" in message


def test_deltas():
    write_llama("base", 0)
    write_llama("tuned", 1)
    succeeds("delta", "make", "base", "tuned", "-o", "exact")
    succeeds("calc", "b - a", "a=base", "b=tuned", "-o", "difference")
    found = ws.inspect("exact")
    assert (found.kind, found.base, found.tensors) == ("exact delta", "base", ws.inspect("tuned").tensors)
    assert "weightsmith delta apply" in refused("diff", "exact", "tuned")
    assert "weightsmith delta apply" in refused("verify", "difference")
    assert ws.diff(ws.apply_delta("base", "exact"), "tuned").same
    assert ws.diff(ws.open("tuned") - ws.open("base"), "difference").same_weights


def test_verify_refuses_a_model_that_has_no_folder_on_a_disk():
    write_llama("model")
    stored = open_stored("model")
    remote = replace(stored, history=replace(stored.history, path=None))
    with pytest.raises(ws.WeightsmithError, match="on a disk"):
        check(Inputs(remote), FLOAT32)
