"""The target that the mutation tests and scripts/fuzz.py share."""

import io
import pickle

import numpy as np

from support.gguf_files import to_bytes
from weightsmith import WeightsmithError
from weightsmith.codecs.ggml import GGML_TYPES
from weightsmith.formats.containers import pdparams
from weightsmith.formats.containers.detect import read_weights_file
from weightsmith.formats.gguf.container import GgufTensor, lay_out_gguf, read_gguf
from weightsmith.storage.source import memory_file
from weightsmith.tensors.stored import constant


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
    read = pdparams.read if b"numpy" in data and b"torch" not in data else read_weights_file
    return read(source).tensors.values()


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
    return files | {f"paddle {protocol}": pickle.dumps(arrays, protocol) for protocol in (2, 4)}
