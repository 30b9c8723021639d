"""A mixture-of-experts model with very many, very small tensors.

usage: python -m benchmarks.many_tensors COUNT SEED OUT
"""

import sys

import numpy as np

from weightsmith.api.model import to_model
from weightsmith.checkpoint import Checkpoint
from weightsmith.history import Origin
from weightsmith.sidefiles import SideFiles
from weightsmith.storage.source import json_file
from weightsmith.tensors.stored import constant

count, seed, output = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
values = constant(np.random.default_rng(seed).standard_normal((4, 4), np.float32))
tensors = {f"model.layers.{i // 1000}.mlp.experts.{i % 1000}.up_proj.weight": values for i in range(count)}
files = SideFiles({"config.json": json_file("config.json", {})})
to_model(Checkpoint("many", tensors, files, Origin("many"))).save(output, max_shard_size="128kB", sync=False, threads=1)
