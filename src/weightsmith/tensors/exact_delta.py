"""Exact deltas: a tensor as compressed differences from the bit patterns of another, and the way back."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import zstandard

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT8, FLOATS, Array, DType
from weightsmith.tensors.boxes import Box, Grid, Shape, clip_box, extent, whole
from weightsmith.tensors.chunks import Chunked, hash_content
from weightsmith.tensors.evaluator import SERIAL, Evaluator
from weightsmith.tensors.tensor import Tensor

# Residuals hold next to no repeats, so the search for them is cut down to what finds runs of zeros.
_COMPRESSION = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6, window_log=17)
_SMALLEST_BLOCK = 4096  # bytes that pay for a Huffman table of their own
_SAMPLE = 64  # elements along each of the last two axes


class Chunk(NamedTuple):
    payload: bytes  # empty where the target equals the prediction
    base_hash: bytes
    target_hash: bytes


class BaseTensor(NamedTuple):
    """The tensor of the base that a delta starts from."""

    name: str
    dtype: DType
    shape: Shape

    def can_predict(self, dtype: DType, shape: Shape) -> bool:
        return len(shape) == len(self.shape) and (dtype == self.dtype or {dtype, self.dtype} <= FLOATS - FLOAT8)


@dataclass(frozen=True)
class ExactDelta(Tensor):
    """Has the target's dtype and shape, and no values until `Restored` joins it to its base."""

    grid: Grid
    reference: BaseTensor | None

    @abstractmethod
    def read_chunk(self, index: int, evaluator: Evaluator) -> Chunk: ...

    @abstractmethod
    def read_sample(self) -> bytes:
        """Return a few bytes that are cheap to get, and tell this target from others."""

    def fetch(self, box: Box, dtype: DType | None, evaluator: Evaluator) -> Array:
        raise WeightsmithError("An exact delta has no values of its own. Restore them with `weightsmith delta apply`.")


@dataclass(frozen=True)
class Difference(ExactDelta):
    target: Tensor
    base: Tensor | None

    computed = True

    def read_chunk(self, index: int, evaluator: Evaluator) -> Chunk:
        box = self.grid.locate(index)
        target = _as_words(self.target.read(box, evaluator=evaluator))
        prediction, base_hash = _predict(self.base, box, self.dtype, evaluator)
        payload = b"" if np.array_equal(target, prediction) else b"".join(_encode(target, prediction))
        return Chunk(payload, base_hash, hash_content(target))

    def read_sample(self) -> bytes:
        corner = tuple(slice(0, _SAMPLE if axis >= len(self.shape) - 2 else 1) for axis in range(len(self.shape)))
        return b"" if self.target.computed else self.target.read(corner).tobytes()


@dataclass(frozen=True)
class Restored(Chunked):
    """The target. Each chunk of the base is checked before it is used, and each result after."""

    delta: ExactDelta
    base: Tensor | None
    wrong_base: str  # what to say when a check fails
    base_is_target: str
    damaged: str

    @property
    def computed(self) -> bool:
        return self.delta.computed or bool(self.base and self.base.computed)

    def read_chunk(self, index: int, box: Box, evaluator: Evaluator) -> Array:
        chunk = self.delta.read_chunk(index, evaluator)
        words, base_hash = _predict(self.base, box, self.dtype, evaluator)
        if base_hash != chunk.base_hash:
            raise WeightsmithError(self.base_is_target if base_hash == chunk.target_hash else self.wrong_base)
        if chunk.payload:
            from weightsmith.kernels.residuals import from_planes

            planes = np.frombuffer(decompress(chunk.payload, words.nbytes, self.damaged), np.uint8)
            words = from_planes(planes.reshape(words.itemsize, -1), words)
        if hash_content(words) != chunk.target_hash:
            raise WeightsmithError(self.damaged)
        return words.view(self.dtype).reshape(extent(box))


def decompress(frame: bytes, size: int, complaint: str) -> bytes:
    """Decompress a frame, or refuse it before allocating anything if it claims another size."""
    try:
        if zstandard.frame_content_size(frame) == size:
            return zstandard.ZstdDecompressor().decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError:
        pass
    raise WeightsmithError(complaint)


def _encode(target: Array, prediction: Array) -> Iterator[bytes]:
    """Write one zstd frame, with a new block, and so a new Huffman table, wherever a large group starts."""
    from weightsmith.kernels.residuals import to_planes

    planes, starts = to_planes(target, prediction)
    cuts = [0]
    for start in starts.tolist():
        if cuts[-1] + _SMALLEST_BLOCK <= start <= target.size - _SMALLEST_BLOCK:
            cuts.append(start)
    frame = zstandard.ZstdCompressor(compression_params=_COMPRESSION).compressobj(planes.size)
    for plane in planes:
        for start, stop in pairwise([*cuts, target.size]):
            yield frame.compress(plane[start:stop].data)
            yield frame.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK)
    yield frame.flush()


def _predict(base: Tensor | None, box: Box, dtype: DType, evaluator: Evaluator) -> tuple[Array, bytes]:
    """Return the base's elements in the box as words, with zeros where it has none, and the hash of those it has."""
    stored = base.read(clip_box(box, base.shape), evaluator=evaluator) if base else np.empty(0, dtype)
    digest = hash_content(stored)
    if stored.size and stored.dtype != dtype:
        stored = SERIAL.kernels.convert(stored, dtype)[0]
        with np.errstate(invalid="ignore"):
            stored[~np.isfinite(stored)] = 0  # processors differ in the NaNs that they make
    if stored.shape == extent(box):
        return _as_words(stored), digest
    padded = np.zeros(extent(box), dtype)
    if stored.size:
        padded[whole(stored.shape)] = stored
    return _as_words(padded), digest


def _as_words(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(-1).view(f"u{values.itemsize}")
