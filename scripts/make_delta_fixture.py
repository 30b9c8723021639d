"""Write a base, a target and the delta between them, with every feature of the exact format.

usage: python scripts/make_delta_fixture.py OUT

This made tests/fixtures/delta/v1, which stands for the deltas that people have published: never replace it.
Give each new version of the format a folder of its own.
"""

import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from weightsmith.api.model import to_model, to_stored_checkpoint
from weightsmith.operations.delta import exact

CHUNK_ELEMENTS = 96  # so that small tensors have several chunks

torch.manual_seed(0)
folder = Path(sys.argv[1])


def pair(shape, dtype):
    values = torch.randn(shape)
    return values.to(dtype), (values + 0.02 * torch.randn(shape)).to(dtype)


def patterns(dtype):
    return torch.randint(256, (20 * dtype.itemsize,), dtype=torch.uint8).view(dtype)


odd = torch.tensor([0.0, -0.0, torch.nan, torch.inf, -torch.inf, 1e-7, 7e4, 1.00390625, 1.01171875])
embedding = pair((10, 24), torch.bfloat16)
pairs = {
    "model.embed_tokens.weight": (embedding[0][:8], embedding[1]),
    "long_rows": pair((2, 2, 100), torch.float16),
    "float32": pair((30, 4), torch.float32),
    "float64": pair(10, torch.float64),
    "float8": pair(40, torch.float8_e4m3fn),
    "scalar": pair((), torch.float32),
    "empty": pair((0, 3), torch.float32),
    "unchanged": (torch.arange(200, dtype=torch.int16),) * 2,
    "mask": (torch.rand(12) < 0.5, torch.rand(12) < 0.5),
    "reshaped": (torch.ones(6), torch.ones(2, 3)),
    "wider_and_shorter": (torch.ones(5, 3), torch.ones(3, 5)),
    "narrowed_to_bfloat16": (odd, odd.bfloat16()),
    "narrowed_to_float16": (odd.double(), odd.half()),
    "widened": (odd.half(), odd),
    **{f"patterns_{t.itemsize}": (patterns(t), patterns(t)) for t in (torch.int8, torch.half, torch.float, torch.long)},
}
base = {name: tensors[0] for name, tensors in pairs.items()} | {"removed": torch.ones(2)}
target = {name: tensors[1] for name, tensors in pairs.items()} | {"added": odd, "lm_head.weight": embedding[1]}
files = {
    "config.json": b'\xef\xbb\xbf{"dtype": "float64"}\r\n',
    "LICENSE": bytes(range(256)),
    "merges.txt": b"",
    "additional_chat_templates/tools.jinja": b"{{ tools }}",
}

(folder / "target" / "additional_chat_templates").mkdir(parents=True)
for path, tensors in (("base.safetensors", base), ("target/model.safetensors", target)):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / path)
for name, contents in files.items():
    (folder / "target" / name).write_bytes(contents)

tuned = to_stored_checkpoint(folder / "target")
tied = replace(tuned, tensors={**tuned.tensors, "lm_head.weight": tuned.tensors["model.embed_tokens.weight"]})
with tempfile.TemporaryDirectory() as scratch:
    to_model(exact.make(to_stored_checkpoint(folder / "base.safetensors"), tied, CHUNK_ELEMENTS)).save(scratch)
    (folder / "delta.wsdelta").write_bytes(Path(scratch, "delta.wsdelta").read_bytes())
