"""GGUF files made with the container alone, for the tests of what lies below whole models."""

import io
from pathlib import Path

import numpy as np

from weightsmith.codecs.ggml import GGML_TYPES
from weightsmith.formats.gguf.container import GgufTensor, lay_out_gguf
from weightsmith.tensors.evaluator import SERIAL
from weightsmith.tensors.stored import constant


def to_bytes(file):
    sink = io.BytesIO()
    file.write(sink, SERIAL)
    assert sink.tell() == file.size
    return sink.getvalue()


def write_gguf(name, metadata, tensors, max_size=None):
    """Return the paths of the files."""
    files = lay_out_gguf(name, metadata, tensors, max_size)
    for file in files:
        Path(file.name).write_bytes(to_bytes(file))
    return [Path(file.name) for file in files]


def make_llama(rows, width=32):
    """The keys and tensors of a Llama of one layer, with no tokenizer."""
    metadata = {
        "general.architecture": "llama",
        "llama.block_count": 1,
        "llama.context_length": 512,
        "llama.embedding_length": width,
        "llama.feed_forward_length": width,
        "llama.attention.head_count": 1,
        "llama.attention.layer_norm_rms_epsilon": 1e-5,
    }
    matrices = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    shapes = {"token_embd": (rows, width), "output": (rows, width)}
    shapes |= dict.fromkeys(("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), (width,))
    shapes |= {f"blk.0.{name}": (width, width) for name in matrices}
    random = np.random.default_rng(0)
    arrays = {f"{name}.weight": random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
    return metadata, {name: GgufTensor(GGML_TYPES["F32"], constant(array)) for name, array in arrays.items()}
