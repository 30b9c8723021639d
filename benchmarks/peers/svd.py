"""PiSSA's factors of random bfloat16 matrices: by our top-r SVD, or by LAPACK's full one in float32, as in PaddleNLP.

usage: python -m benchmarks.peers.svd top|full ROWS COLUMNS RANK COUNT
"""

import sys
import time

import numpy as np
import scipy.linalg

from weightsmith.kernels.dtypes import BFLOAT16
from weightsmith.tensors.evaluator import open_evaluator
from weightsmith.tensors.spectra import TopSingular
from weightsmith.tensors.stored import constant


def top(matrix, rank):
    with open_evaluator() as evaluator:
        return TopSingular(constant(matrix), rank).evaluate(evaluator)[1]


def full(matrix, rank):
    return scipy.linalg.svd(matrix.astype(np.float32), full_matrices=False, overwrite_a=True)[1][:rank]


if __name__ == "__main__":
    rows, columns, rank, count = map(int, sys.argv[2:])
    matrix = np.random.default_rng(0).standard_normal((rows, columns), np.float32).astype(BFLOAT16)
    for _ in range(count):
        started = time.perf_counter()
        values = {"top": top, "full": full}[sys.argv[1]](matrix, rank)
        print(f"{time.perf_counter() - started:.2f} s; singular values {values[0]:.4f} to {values[-1]:.4f}")
