"""The kernels run whatever state Numba's cache is in."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from numba.core import caching

import weightsmith as ws
from support.models import read_tensors, write_tensors
from weightsmith.kernels import floats, jit

MODULE = "from weightsmith.kernels.jit import kernel\n\n@kernel\ndef double(x):\n    return 2 * x\n"


@pytest.fixture
def run_afresh(tmp_path, monkeypatch):
    """Import and call a kernel as a new process would, and tell whether it came from the cache."""
    monkeypatch.setattr(caching.config, "CACHE_DIR", str(tmp_path / "cache"))
    (tmp_path / "doubling.py").write_text(MODULE)

    def run():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "doubling.py")
        monkeypatch.setitem(sys.modules, "doubling", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        assert module.double(np.int64(21)) == 42
        return bool(module.double.stats.cache_hits)

    return run


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda _: b"", lambda data: data[: len(data) // 2], lambda data: data[::-1]])
def test_a_damaged_cache_is_written_again(run_afresh, tmp_path, suffix, damage):
    assert not run_afresh()
    (file,) = tmp_path.rglob(f"*.{suffix}")
    file.write_bytes(damage(file.read_bytes()))
    assert [run_afresh(), run_afresh()] == [False, True]


@pytest.mark.parametrize("name", ["_load_overload", "_save_overload", "_impl_class"])
def test_a_changed_cache_interface_costs_only_the_cache(run_afresh, monkeypatch, name):
    monkeypatch.setattr(caching.FunctionCache, name, None)
    assert [run_afresh(), run_afresh()] == [False, False]


def test_missing_private_modules_have_fallbacks(run_afresh, monkeypatch):
    monkeypatch.delattr(caching, "FunctionCache")
    monkeypatch.setattr(jit, "_define_cache", jit._define_cache.__wrapped__)
    assert not run_afresh()
    monkeypatch.setitem(sys.modules, "numba.core.registry", None)
    assert floats._choose_float16_conversions() == (floats._from_float16, floats._to_float16)


def test_calc_runs_where_no_folder_can_hold_the_cache(tmp_path):
    """A file stands where each folder would be made, which stops root too."""
    package = tmp_path / "site" / "weightsmith"
    shutil.copytree(Path(ws.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (blocked := package / "kernels" / "__pycache__").touch()
    folders = dict.fromkeys(("HOME", "USERPROFILE", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(blocked))
    write_tensors("a", {"w": torch.ones(2)})
    command = sys.executable, "-m", "weightsmith", "calc", "3*a", "a=a", "-o", "out"
    subprocess.run(command, env=os.environ | folders | {"PYTHONPATH": str(package.parent)}, check=True)
    assert read_tensors("out")["w"].tolist() == [3, 3]
