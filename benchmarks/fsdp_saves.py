"""A model as Trainer saves it under FSDP, from four real ranks. usage: python -m benchmarks.fsdp_saves MODEL OUT"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

RANKS = 4


def save(rank, model, output, meeting):
    dist.init_process_group("gloo", f"file://{meeting}/ranks", world_size=RANKS, rank=rank)
    mesh = DeviceMesh("cpu", range(RANKS))
    tensors = (item for file in sorted(model.glob("*.safetensors")) for item in load_file(file).items())
    shards = {name: distribute_tensor(tensor, mesh, [Shard(0)], src_data_rank=None) for name, tensor in tensors}
    dcp.save({"model": shards}, checkpoint_id=output)


if __name__ == "__main__":
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as meeting:
        torch.multiprocessing.start_processes(save, (*map(Path, sys.argv[1:]), meeting), RANKS, start_method="fork")
