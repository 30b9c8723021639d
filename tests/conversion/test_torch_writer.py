import io
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from support.models import assert_same_tensors
from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers import torch_file
from weightsmith.formats.containers.torch_writer import ALIGNMENT, TorchFile
from weightsmith.storage.local import open_local_file
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.stored import zeros

DTYPES = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool"
SHAPES = [(), (0, 3), (5,), (3, 1, 7), (2200, 500)]  # the last has several tiles


def written(contents):
    file, sink = pickle.loads(pickle.dumps(TorchFile("out.pt", contents))), io.BytesIO()
    file.write(sink, SERIAL)
    assert len(sink.getvalue()) == file.size
    Path("out.pt").write_bytes(sink.getvalue())
    return "out.pt"


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_reads_every_dtype_and_shape(mmap):
    torch.manual_seed(0)
    tensors = {f"é {d}{s}": (9 * torch.rand(s)).to(getattr(torch, d)) for d in DTYPES.split() for s in SHAPES}
    torch.save(tensors, "in.pt")
    path = written(torch_file.load(open_local_file("in.pt")))
    loaded = torch.load(path, weights_only=True, mmap=mmap)
    assert_same_tensors(loaded, tensors)
    assert all(tensor.data_ptr() % ALIGNMENT == 0 for tensor in loaded.values())
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None


def test_plain_values():
    values = {"none": None, "zero": 0, "negative": -5, "large": 2**40}
    assert torch.load(written(values), weights_only=True) == values


def test_a_dtype_without_a_storage_class_is_refused_when_planning():
    with pytest.raises(WeightsmithError, match="weight is uint16"):
        _ = TorchFile("out.pt", {"weight": zeros(np.dtype("uint16"), (2,))}).size
