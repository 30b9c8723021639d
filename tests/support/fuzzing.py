"""The target that the mutation tests and scripts/fuzz.py share."""

import io
import pickle
import tempfile
from pathlib import Path

import numpy as np

from support.gguf_files import to_bytes
from support.ranks import as_rank
from weightsmith import WeightsmithError
from weightsmith.codecs.ggml import GGML_TYPES
from weightsmith.formats import fsdp
from weightsmith.formats.containers import pdparams
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.folders import Request
from weightsmith.formats.gguf.container import GgufTensor, lay_out_gguf, read_gguf
from weightsmith.storage.source import Folder, memory_file
from weightsmith.tensors.stored import constant

# A sample of several files: what starts it, and what parts them.
DISTRIBUTED, NEXT_FILE = b"<distributed>", b"<next file>"


def read_everything(data):
    """How many elements were read, or None if the file was refused. Of a large broadcast, reads one tile."""
    try:
        tensors = _read_tensors(data)
    except WeightsmithError:
        return None
    return sum(tensor.read(next(tensor.tiles())).size for tensor in tensors)


def _read_tensors(data):
    source = memory_file("sample", data)
    if data.startswith(b"GGUF"):
        return [tensor.data for tensor in read_gguf(source)[1].values()]
    if data.startswith(DISTRIBUTED):
        return _read_distributed(data.removeprefix(DISTRIBUTED).split(NEXT_FILE))
    read = pdparams.read if b"numpy" in data and b"torch" not in data else read_weights_file
    return read(source).tensors.values()


class _MemoryFolder(Folder):
    label = name = "sample"

    def __init__(self, files):
        self.files, self.names = files, sorted(files)

    def file(self, name):
        return memory_file(name, self.files[name])


def _read_distributed(files):
    names = (".metadata", "__0_0.distcp")
    if files[0].startswith(b"PK"):
        names = [f"model_world_size_2_rank_{rank}.pt" for rank in range(2)]
    request = Request(_MemoryFolder(dict(zip(names, files, strict=False))))
    return fsdp.read(request).tensors.values() if fsdp.recognises(request) else ()


def _save_distributed(tensors):
    import torch
    from torch.distributed import checkpoint
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save({"model": tensors, "epoch": 1}, checkpoint_id=folder, no_dist=True)
        metadata = pickle.loads(Path(folder, ".metadata").read_bytes())
        metadata.storage_meta = None  # it has a random id
        chunks = [pickle.dumps(metadata), Path(folder, "__0_0.distcp").read_bytes()]
    ranks = [io.BytesIO(), io.BytesIO()]
    for rank, buffer in enumerate(ranks):
        with as_rank(rank, 2):
            mesh = DeviceMesh("cpu", [0, 1])
            cut = (distribute_tensor(t.contiguous(), mesh, [Shard(0)], src_data_rank=None) for t in tensors.values())
            torch.save(dict(zip(tensors, cut, strict=True)), buffer)
    saves = {"chunks": chunks, "ranks": [buffer.getvalue() for buffer in ranks]}
    return {name: DISTRIBUTED + NEXT_FILE.join(files) for name, files in saves.items()}


def samples():
    import safetensors.torch
    import torch

    whole = torch.arange(24.0).reshape(4, 6)
    tensors = {"whole": whole, "view": whole.T[1:], "half": torch.nn.Parameter(whole.half())}
    files = {"safetensors": safetensors.torch.save({name: t.detach().contiguous() for name, t in tensors.items()})}
    for name, as_zip in (("zip", True), ("legacy", False)):
        buffer = io.BytesIO()
        torch.save({"state_dict": tensors, "epoch": [1.5, None]}, buffer, _use_new_zipfile_serialization=as_zip)
        files[name] = buffer.getvalue()
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    metadata = {"name": "a", "count": 1, "flag": True, "tokens": ["a", "é"], "scores": np.ones(2, np.float32)}
    stored = {name: GgufTensor(GGML_TYPES["F32"], constant(np.float32(array))) for name, array in arrays.items()}
    files["gguf"] = to_bytes(*lay_out_gguf("sample.gguf", metadata, stored))
    files |= _save_distributed({name: tensor.detach() for name, tensor in tensors.items()})
    return files | {f"paddle {protocol}": pickle.dumps(arrays, protocol) for protocol in (2, 4)}
