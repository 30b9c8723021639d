"""Real distributed jobs, each run once for all tests, and single ranks of jobs too large to run."""

import os
from contextlib import contextmanager

from filelock import FileLock

ON_LOOPBACK = {
    **dict.fromkeys(("TORCHDYNAMO_DISABLE", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"), "1"),
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "MASTER_ADDR": "127.0.0.1",
}


def run_once(tmp_path_factory, name, train):
    """Return the folder that `train` filled, in this process or in another of pytest's. It ends by touching `done`."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / name
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            train(folder)
    assert (folder / "done").exists(), "".join(log.read_text()[-3000:] for log in folder.glob("*.log"))
    return folder


@contextmanager
def as_rank(rank, world_size):
    """Let torch shard and save as this rank would. Nothing is sent, so only what needs no other rank is right."""
    from torch import distributed
    from torch.distributed.tensor.debug import _clear_sharding_prop_cache
    from torch.testing._internal.distributed.fake_pg import FakeStore

    distributed.init_process_group("fake", store=FakeStore(), rank=rank, world_size=world_size)
    try:
        yield
    finally:
        distributed.destroy_process_group()
        _clear_sharding_prop_cache()  # or the next rank would get this one's mesh
