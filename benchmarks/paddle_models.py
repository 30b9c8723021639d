"""The benchmark's base as PaddleNLP saves it, in one pickle, and adapters for it.

usage: python -m benchmarks.paddle_models base|lora|vera HF_BASE OUT
"""

import json
import pickle
import sys
from pathlib import Path

import numpy as np

import weightsmith as ws
from weightsmith.api.model import to_checkpoint
from weightsmith.kernels.dtypes import BFLOAT16

RANK = 16


def adapter(method, model):
    """VeRA's B is left frozen, which needs the same SVDs as a saved one."""
    random, arrays = np.random.default_rng(0), {}
    for name, tensor in model.tensors.items():
        if name.endswith("_proj.weight"):
            (inputs, outputs), mean = tensor.shape, float(method == "vera")
            shapes = {"A": (inputs, RANK), "B": (RANK, outputs)} if method == "lora" else {"d": RANK, "b": outputs}
            for letter, shape in shapes.items():
                arrays[name.replace("weight", f"{method}_{letter}")] = random.normal(mean, 0.02, shape).astype(BFLOAT16)
    config = {"r": RANK, f"{method}_alpha": RANK, "dtype": "bfloat16"} | ({"pissa_init": True} if mean else {})
    return arrays, {f"{method}_config.json": json.dumps(config).encode()}


def main(kind, source, folder):
    model = to_checkpoint(ws.convert(source, to="paddle"))
    if kind == "base":
        arrays = {name: np.ascontiguousarray(tensor.read()) for name, tensor in model.tensors.items()}
        files = {name: file.contents() for name, file in model.files.items()}
    else:
        arrays, files = adapter(kind, model)
    folder.mkdir()
    for name, contents in files.items():
        (folder / name).write_bytes(contents)
    with (folder / f"{'' if kind == 'base' else kind + '_'}model_state.pdparams").open("wb") as file:
        pickle.dump({name: array.view(np.uint16) for name, array in arrays.items()}, file, 4)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
