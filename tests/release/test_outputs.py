"""Every writing command still writes what the release wrote. scripts/pin_outputs.py makes the pins."""

from pathlib import Path

import numpy as np
import pytest
import torch

from support.models import NORM, edit_json, read_json, read_tensors, write_tensors
from support.pins import JOBS, OUTPUTS, VALUES, describe_file, find_breaks, run_job, write_inputs

PINS = read_json(OUTPUTS)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("pins"))
        write_inputs()
    return folder


@pytest.mark.parametrize("job", JOBS | PINS)
def test_the_output_is_as_pinned(job, inputs, monkeypatch):
    monkeypatch.chdir(inputs)
    files, values = run_job(job)
    assert files.keys() == PINS[job].keys(), JOBS[job]
    assert not find_breaks(PINS[job], files), JOBS[job]
    with np.load(VALUES) as pinned:
        assert (values is not None) == (job in pinned)
        if values is not None:
            np.testing.assert_allclose(values, pinned[job], rtol=1e-5, atol=2e-6, err_msg=JOBS[job])


def test_a_description_shows_one_changed_bit_or_setting(inputs):
    tensors = read_tensors(inputs / "base")
    tensors[NORM].view(torch.int32)[0] ^= 1
    write_tensors(".", tensors)
    Path("config.json").write_bytes((inputs / "base/config.json").read_bytes())
    edit_json("config.json", tie_word_embeddings=True)
    for name in ("model.safetensors", "config.json"):
        assert describe_file(Path(name)) != describe_file(inputs / "base" / name)
