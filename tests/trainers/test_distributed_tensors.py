"""DTensors on meshes of more ranks than the tests can run. torch itself cuts and pickles each rank's share."""

import math
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import weightsmith as ws
from support.cli import refused
from support.ranks import as_rank

OUT = ("-o", "out.safetensors")


def save_ranks(folder, sizes, make_state, also_chunks=False):
    Path(folder).mkdir()
    for rank in range(world := math.prod(sizes)):
        with as_rank(rank, world):
            state = make_state(init_device_mesh("cpu", sizes, mesh_dim_names=tuple("abc"[: len(sizes)])), rank)
            torch.save(state, Path(folder, f"model_world_size_{world}_rank_{rank}.pt"))
            if also_chunks:
                dcp.save(state, checkpoint_id=f"{folder}-chunks", use_collectives=False)


def read(location):
    return {name: torch.from_numpy(tensor.read().copy()) for name, tensor in ws.open(location).items()}


def cut(whole, mesh, *placements):
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


@settings(max_examples=25)
@given(
    shape=st.lists(st.integers(1, 7), min_size=2, max_size=3),
    axes=st.lists(st.tuples(st.integers(1, 3), st.sampled_from([None, 0, 1, -1])), min_size=1, max_size=2),
)
def test_any_placement_is_joined(tmp_path_factory, shape, axes):
    folder, whole = tmp_path_factory.mktemp("ranks") / "save", torch.arange(math.prod(shape)).reshape(shape).float()
    placements = [Replicate() if dim is None else Shard(dim) for _, dim in axes]
    save_ranks(folder, tuple(size for size, _ in axes), lambda mesh, _: {"w": cut(whole, mesh, *placements)})
    assert torch.equal(read(folder)["w"], whole)


def test_fsdp_with_replicas_over_tensor_parallelism():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(5, 12), nn.Linear(12, 7))

    def shard(mesh, _):
        plan = {"0": ColwiseParallel(), "1": RowwiseParallel()}
        model = fully_shard(parallelize_module(build(), mesh["c"], plan, src_data_rank=None), mesh=mesh["a", "b"])
        assert isinstance(model[0].weight.placements[1], _StridedShard)
        return model.state_dict()

    save_ranks("save", (2, 3, 2), shard, also_chunks=True)
    for folder in ("save", "save-chunks"):
        torch.testing.assert_close(read(folder), dict(build().state_dict()), rtol=0, atol=0)


def test_the_sharded_tensors_of_fsdp1():
    whole = torch.arange(10.0).reshape(5, 2)

    def shard(_, rank):
        places = [sharded_tensor.ShardMetadata([3 * r, 0], [3 - r, 2], f"rank:{r}/cpu") for r in range(2)]
        metadata = sharded_tensor.ShardedTensorMetadata(places, whole.shape)
        local = [sharded_tensor.Shard(whole[3 * rank : 3 * rank + 3].clone(), places[rank])]
        return {"w": sharded_tensor.ShardedTensor._init_from_local_shards_and_global_metadata(local, metadata)}

    save_ranks("save", (2,), shard)
    assert torch.equal(read("save")["w"], whole)


@pytest.mark.parametrize("is_buffer", [False, True])
def test_replicas_that_differ_are_named(is_buffer):
    def make_state(mesh, rank):
        whole = torch.ones(4, 2) + (rank == 3)
        return {"w": whole if is_buffer else cut(whole, mesh, Replicate(), Shard(0))}

    save_ranks("save", (2, 2), make_state)
    message = refused("convert", "save", *OUT)
    assert "w differs between" in message and "model_world_size_4_rank_3.pt" in message


@pytest.mark.parametrize("placement", [Partial(), _StridedShard(0, split_factor=2)], ids=["sum", "interleaved"])
def test_placements_that_are_not_plain_pieces_are_refused(placement):
    save_ranks("save", (2,), lambda mesh, _: {"w": DTensor.from_local(torch.ones(4, 2), mesh, [placement])})
    assert "full_tensor" in refused("convert", "save", *OUT)


@pytest.mark.parametrize(("ranks", "placement"), [(1, Shard(0)), (2, Replicate())])
def test_a_whole_dtensor_in_an_ordinary_file_is_read(ranks, placement):
    whole = torch.arange(6.0).reshape(3, 2)
    with as_rank(0, ranks):
        torch.save({"w": nn.Parameter(cut(whole, init_device_mesh("cpu", (ranks,)), placement))}, "model.bin")
    assert torch.equal(read("model.bin")["w"], whole)


def test_saves_of_two_world_sizes_in_one_folder():
    for ranks in (1, 2):
        save_ranks(f"{ranks}", (ranks,), lambda mesh, _: {"w": cut(torch.ones(4), mesh, Shard(0))})
    Path("1/model_world_size_1_rank_0.pt").rename("2/model_world_size_1_rank_0.pt")
    assert "several saves" in refused("convert", "2", *OUT)
    assert read("2/model_world_size_2_rank_1.pt")["w"].tolist() == [1] * 4


def edit_metadata(change):
    dcp.save({"w": torch.arange(6.0).reshape(2, 3).T, "v": torch.ones(3, 2)}, checkpoint_id="save", no_dist=True)
    metadata = pickle.loads(Path("save/.metadata").read_bytes())
    change(metadata)
    Path("save/.metadata").write_bytes(pickle.dumps(metadata))


def test_chunks_of_one_length_and_two_forms():
    edit_metadata(lambda _: None)
    assert read("save")["w"].tolist() == [[0, 3], [1, 4], [2, 5]] and read("save")["v"].sum() == 6


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.storage_data.popitem(), "do not make it whole"),
        (lambda m: setattr(m.state_dict_metadata["w"], "size", torch.Size([4, 2])), "[3, 2] of [4, 2]"),
        (lambda m: setattr(m.state_dict_metadata["w"].chunks[0], "sizes", torch.Size([2, 3])), "not the one"),
        (lambda m: [setattr(p, "relative_path", "../other") for p in m.storage_data.values()], "lacks ../other"),
        (lambda m: [setattr(p, "transform_descriptors", ["zstd"]) for p in m.storage_data.values()], "compressed"),
        (lambda m: setattr(m, "storage_data", None), "does not describe"),
    ],
)
def test_metadata_that_does_not_fit_its_chunks(change, message):
    edit_metadata(change)
    assert message in refused("convert", "save", *OUT)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_code_in_the_metadata_runs():
    edit_metadata(lambda metadata: setattr(metadata, "storage_meta", Touches()))
    assert read("save").keys() == {"v", "w"} and not Path("ran").exists()
