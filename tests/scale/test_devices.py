import sys

import numpy as np
import pytest
import torch

from support.cli import refused, succeeds
from support.devices import DEVICES
from support.jobs import job, plain_result, without_record
from support.models import read_files
from weightsmith.kernels.backend import load_kernels, resolve_device
from weightsmith.kernels.gpu import TorchKernels

without_cuda = pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA is present")


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_device_gives_the_bits_of_the_cpu(models, device, dtype, monkeypatch):
    used, combine = [], TorchKernels.combine
    monkeypatch.setattr(TorchKernels, "combine", lambda *arguments: used.append(1) or combine(*arguments))
    options = "--scale", 0.7, "--dtype", dtype
    computed = succeeds(*job(), *options, "--device", device, "-o", "out", "--json").json["computed"]
    assert without_record(read_files("out")) == without_record(plain_result(*options))
    assert len(used) == computed


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("setting", ["highest", "medium"])
def test_products_of_any_layout_keep_their_precision(device, dtype, setting):
    values = np.random.default_rng(0).normal(size=(3, 40, 40)).astype(dtype)
    values.flags.writeable = False
    pairs = [(values, values), (values[0].T, values[1, :, ::2]), (values[0, ::-1][:1], values[0, ::-1])]
    torch.set_float32_matmul_precision(setting)
    try:
        for left, right in pairs:
            product = load_kernels(device).matmul(left, right)
            assert product.dtype == dtype
            np.testing.assert_allclose(product, left.astype(float) @ right, rtol=0, atol=200 * np.finfo(dtype).eps)
    finally:
        torch.set_float32_matmul_precision("highest")


@without_cuda
def test_cuda_is_refused_and_gpu_falls_back(models):
    assert "no CUDA GPU is available" in refused(*job(), "-o", "out", "--device", "cuda", "--dry-run")
    assert "runs on the CPU" in succeeds(*job(), "-o", "out", "--device", "gpu").err
    assert read_files("out") == plain_result()


def test_without_torch_the_extra_is_named(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    for device in ("cuda", "torch"):
        assert 'pip install ".[torch]"' in refused(*job(), "-o", "out", "--device", device)


def test_gpu_without_torch_says_that_torch_is_missing(models, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    notice = succeeds(*job(), "-o", "out", "--device", "gpu").err
    assert "torch is not installed" in notice and ".[torch]" in notice and "no CUDA GPU" not in notice


def test_devices_on_a_machine_with_two_gpus():
    assert [resolve_device(name, lambda: 2) for name in ("cpu", "gpu", "cuda:1")] == ["cpu", "cuda", "cuda:1"]
    with pytest.raises(Exception, match="only 2 found"):
        resolve_device("cuda:2", lambda: 2)


def test_a_full_gpu_is_explained(models, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchKernels, "_send", full)
    assert "fewer --threads" in refused(*job(), "-o", "out", "--device", "torch")
