"""Reading and writing around the page cache, and sharing blocks. Plain reads and writes are the oracle."""

import errno
import os
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import weightsmith as ws
from weightsmith.buffers import ALIGNMENT, BufferPool, _thread, allocate
from weightsmith.storage import direct_reading, reflinks
from weightsmith.storage.direct_reading import OpenFile, TileReader
from weightsmith.storage.local import open_local_file
from weightsmith.storage.sink import FileSink

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="direct I/O is used on Linux only")
DATA = np.random.default_rng(0).bytes(20_000_003)


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(_thread, "pool", pool := BufferPool(), raising=False)
    return pool


@pytest.fixture
def read(cold, pool):
    reader = TileReader(pool)
    return lambda offset, size, least_speed=0: reader.read(cold, offset, size, least_speed, nullcontext)


def is_cached(path):
    file = OpenFile(open_local_file(path))
    return sum(file.is_cached(tenth * 2_000_000, 1 << 20) for tenth in range(10)) > 5


def evict(path):
    with open(path, "rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if is_cached(path):
        pytest.skip("this file system keeps its files in memory")


@pytest.fixture
def cold(pool):
    Path("file").write_bytes(DATA)
    evict("file")
    return open_local_file("file")


def refuse(number):
    def refusing(*_):
        raise OSError(number, os.strerror(number))

    return refusing


def test_a_buffer_comes_back_only_when_its_last_view_is_gone(pool):
    first = allocate((1024, 1024), np.float32)
    address, view = first.ctypes.data, first[5:].view(np.uint8).data
    del first
    second = allocate((1 << 20,), np.int32)
    assert second.ctypes.data != address and address % ALIGNMENT == 0
    del view
    assert allocate((1000, 1000), np.float32).ctypes.data == address
    assert pool.peak < 2.01 * second.nbytes


def test_any_range_is_read_without_filling_the_cache(read):
    generator = np.random.default_rng(1)
    ranges = [(0, 1 << 21), (len(DATA) - 300_001, 300_001), *generator.integers(200_000, 9_000_000, (20, 2)).tolist()]
    for offset, size in ranges:
        data = read(offset, size)
        assert data.tobytes() == DATA[offset : offset + size] and data.ctypes.data % 8 == 0
    assert not is_cached("file")


def test_cached_bytes_are_taken_from_the_cache(read, monkeypatch):
    Path("file").read_bytes()
    monkeypatch.setattr(TileReader, "_read_directly", refuse(errno.EIO))
    assert read(5, 1 << 21).tobytes() == DATA[5 : 5 + (1 << 21)]


def test_a_slow_disk_is_read_through_the_cache(read, monkeypatch):
    monkeypatch.setattr(direct_reading, "TRIAL", 4)
    for offset in range(0, len(DATA) - (1 << 20), 1 << 20):
        read(offset, 1 << 20, np.inf)
    assert is_cached("file")


@pytest.mark.parametrize("call", ["os.preadv", "os.open"])
def test_a_file_system_that_refuses_direct_reads(read, monkeypatch, call):
    with monkeypatch.context() as patched:
        patched.setattr(call, refuse(errno.EINVAL))
        assert read(7, 1 << 21).tobytes() == DATA[7 : 7 + (1 << 21)]


@pytest.mark.parametrize("size", [1000, len(DATA) + 1])
def test_a_file_that_changes_is_noticed(read, size):
    os.truncate("file", size)
    with pytest.raises(ws.WeightsmithError, match="changed after it was opened"):
        read(0, 1 << 21)


def write_in_pieces(seed, spare=0):
    cuts = [0, *sorted(np.random.default_rng(seed).integers(0, len(DATA), 3**seed)), len(DATA)]
    with FileSink(Path("out"), len(DATA) + spare, True, (counts := []).append) as file:
        for start, stop in zip(cuts, cuts[1:], strict=False):  # noqa: RUF007
            file.write(DATA[start:stop])
    assert sum(counts) == len(DATA)


@pytest.mark.parametrize("seed", range(6))
def test_pieces_of_any_size_are_written_around_the_cache(cold, seed):
    write_in_pieces(seed, seed * 1_000_001)  # some formats know only a bound on their size
    assert not is_cached("out") and Path("out").read_bytes() == DATA


def test_a_file_system_that_cannot_reserve_blocks(monkeypatch):
    monkeypatch.setattr(os, "posix_fallocate", refuse(errno.EINVAL))
    write_in_pieces(3)
    assert Path("out").read_bytes() == DATA


def test_writes_that_are_refused_at_first_or_cut_short(monkeypatch):
    pwrite, refusals = os.pwrite, iter([True])

    def awkward(descriptor, data, offset):
        return refuse(errno.EINVAL)() if next(refusals, False) else pwrite(descriptor, data[: 1 << 20], offset)

    monkeypatch.setattr(os, "pwrite", awkward)
    write_in_pieces(3)
    assert Path("out").read_bytes() == DATA


@pytest.mark.parametrize("first_failure", [0, 16 << 20])
def test_a_failed_write_is_reported(cold, monkeypatch, first_failure):
    pwrite = os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda *call: refuse(errno.EIO)() if call[2] >= first_failure else pwrite(*call))
    with pytest.raises(OSError, match="Input/output error"):
        write_in_pieces(2)


@pytest.mark.parametrize("sync", [True, False])
@pytest.mark.parametrize("works", [True, False])
def test_untouched_tensors_share_their_blocks(monkeypatch, sync, works):
    """The imitation demands what ioctl_ficlonerange(2) does: aligned offsets and a whole number of blocks."""
    cloned = []

    def imitate(source, offset, size, target, position):
        assert offset % ALIGNMENT == size % ALIGNMENT == position % ALIGNMENT == 0
        if works or size == ALIGNMENT:
            with open(f"/proc/self/fd/{target}", "r+b") as file:
                cloned.append(os.pwrite(file.fileno(), source.read(offset, size), position))
        return works or size == ALIGNMENT

    tensors = {
        name: np.frombuffer(DATA[: 4 * size], np.int32)
        for name, size in zip("abc", (3_000_001, 9, 2_000_000), strict=True)
    }
    save_file(tensors, "first.safetensors")
    ws.open("first.safetensors").save("second")
    monkeypatch.setattr(reflinks, "clone", imitate)
    ws.open("second").save("third", sync=sync)
    assert sum(cloned) > (19_900_000 if works else 0)
    assert Path("third/model.safetensors").read_bytes() == Path("second/model.safetensors").read_bytes()
    assert all(np.array_equal(values, tensors[name]) for name, values in load_file("third/model.safetensors").items())
