"""llama-imatrix's files: the mean squared activation of each matrix's input columns, with a row for each expert."""

import struct

import numpy as np

from weightsmith import limits
from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.container import MAGIC, read_gguf
from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.storage.source import Source


def read_importance(source: Source) -> dict[str, Array]:
    """Read a flat vector for each matrix, by its GGUF name."""
    limits.IMPORTANCE_MATRIX.check(source.size, source.label)
    try:
        with np.errstate(all="ignore"):
            found = _read_gguf_form(source) if source.head(4) == MAGIC else _read_old_form(source.contents())
    except (ValueError, KeyError, struct.error):
        found = {}
    if not found:
        raise WeightsmithError(f"{source.label} is not an importance matrix. Make one with llama-imatrix.")
    if bad := [name for name, values in found.items() if not np.all((values >= 0) & (values < np.inf))]:
        raise WeightsmithError(f"{source.label} has NaN, infinite or negative values for {bad[0]}. Make it again.")
    return found


def _read_gguf_form(source: Source) -> dict[str, Array]:
    tensors, found = read_gguf(source)[1], {}
    for name in (key.removesuffix(".in_sum2") for key in tensors if key.endswith(".in_sum2")):
        counts = tensors[f"{name}.counts"].data.read(dtype=FLOAT32).reshape(-1, 1)
        sums = tensors[f"{name}.in_sum2"].data.read(dtype=FLOAT32).reshape(len(counts), -1)
        found[name] = np.where(counts > 0, sums / counts, np.float32(1)).reshape(-1)  # an expert may never have run
    return found


def _read_old_form(data: bytes) -> dict[str, Array]:
    found, at = {}, 4
    for _ in range(*struct.unpack_from("<i", data)):
        (length,) = struct.unpack_from("<I", data, at)
        name, calls, count = struct.unpack_from(f"<{length}siI", data, at + 4)
        found[name.decode()] = np.frombuffer(data, FLOAT32, count, at + 12 + length) / np.float32(max(calls, 1))
        at += 12 + length + 4 * count
    return found
