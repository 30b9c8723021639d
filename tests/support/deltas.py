"""A second reader of exact deltas, written from docs/delta-format.md with nothing of weightsmith's."""

import itertools
import json
import math
import struct
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import xxhash
import zstandard

FLOATS = {"BF16": ml_dtypes.bfloat16, "F16": np.float16, "F32": np.float32, "F64": np.float64}
digest = xxhash.xxh3_128_digest


def stored(path):
    """Each tensor of a safetensors file as (dtype, shape, bytes)."""
    tensors = safetensors.deserialize(Path(path).read_bytes())
    return {name: (tensor["dtype"], tensor["shape"], bytes(tensor["data"])) for name, tensor in tensors}


def split(path, version=1):
    """The payloads, the table's rows and the index."""
    data = Path(path).read_bytes()
    table_size, index_size, checksum, magic = struct.unpack("<QQ16s8s", data[-40:])
    ending = data[-40 - table_size - index_size : -40]
    assert (data[:12], magic, digest(ending)) == (_header(version), b"\x89WSDELTA", checksum)
    rows = list(struct.iter_unpack("<I16s16s16s", ending[:table_size]))
    edges = list(itertools.accumulate((row[0] for row in rows), initial=12))
    assert edges[-1] == len(data) - 40 - len(ending)
    return [data[a:b] for a, b in itertools.pairwise(edges)], rows, json.loads(ending[table_size:])


def join(path, payloads, rows, index, version=1):
    """The inverse of `split`, which mends the payloads' sizes and hashes and the footer."""
    table = b"".join(struct.pack("<I", len(p)) + digest(p) + r[2] + r[3] for p, r in zip(payloads, rows, strict=True))
    text = json.dumps(index).encode()
    footer = struct.pack("<QQ", len(table), len(text)) + digest(table + text) + b"\x89WSDELTA"
    Path(path).write_bytes(_header(version) + b"".join(payloads) + table + text + footer)


def restore(base, path, version=1):
    """The tensors in the form of `stored`, and the side files."""
    payloads, rows, index = split(path, version)
    chunks, tensors, files = zip(payloads, rows, strict=True), {}, {}
    for entry in index["tensors"]:
        out = np.zeros(entry["shape"], _word(entry["dtype"]))
        for box in _boxes(entry["shape"], index["chunk_elements"]):
            payload, (_, *hashes) = next(chunks)
            prediction, used = _prediction(entry, base, box, np.zeros_like(out[box]))
            out[box] = _decode(payload, prediction.reshape(-1)).reshape(prediction.shape) if payload else prediction
            assert hashes == [digest(payload), digest(used), digest(out[box].tobytes())]
        tensors |= dict.fromkeys(entry["names"], (entry["dtype"], entry["shape"], out.tobytes()))
    for entry in index["files"]:
        frames = itertools.islice(chunks, len(_boxes([entry["size"]], index["chunk_elements"])))
        files[entry["name"]] = b"".join(zstandard.decompress(payload) for payload, _ in frames)
    return tensors, files


def _header(version):
    return b"\x89WSDELTA" + struct.pack("<I", version)


def _word(tag):
    return np.dtype("u1" if tag == "BOOL" or "8" in tag.partition("_")[0] else f"u{int(tag[-2:]) // 8}")


def _boxes(shape, elements):
    if 0 in shape:
        return []
    steps = [max(1, min(size, elements // math.prod(shape[axis + 1 :]))) for axis, size in enumerate(shape)]
    axes = [[slice(at, min(at + step, n)) for at in range(0, n, step)] for n, step in zip(shape, steps, strict=True)]
    return [(*box, ...) for box in itertools.product(*axes)]


def _prediction(entry, base, box, zeros):
    if entry["base"] is None:
        return zeros, b""
    tag, shape, data = base[entry["base"]["name"]]
    values = used = np.frombuffer(data, _word(tag)).reshape(shape)[box]
    if tag != entry["dtype"]:
        with np.errstate(all="ignore"):
            converted = used.view(FLOATS[tag]).astype(np.float64).astype(FLOATS[entry["dtype"]])
            values = np.where(np.isfinite(converted), converted.view(zeros.dtype), 0)
    zeros[(*map(slice, values.shape), ...)] = values
    return zeros, used.tobytes()


def _decode(payload, prediction):
    width, bits = prediction.itemsize, 8 * prediction.itemsize
    planes, words = zstandard.decompress(payload), prediction.tolist()

    def order(word):
        return word ^ (2 ** (bits - 1) - 1) if word >> (bits - 1) else word

    by_group = sorted(range(len(words)), key=lambda i: (2 * words[i] % 2**bits) >> (bits - 8))
    for place, i in enumerate(by_group):
        residual = sum(planes[byte * len(words) + place] << 8 * byte for byte in range(width))
        step = residual // 2 if residual % 2 == 0 else -(residual + 1) // 2
        words[i] = order((order(words[i]) + step) % 2**bits)
    return np.array(words, prediction.dtype)
