"""bitsandbytes' nf4 and fp4: each value is one of 16 levels times the scale of its block of the flattened weight."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.formats.containers.contents import are_counts
from weightsmith.formats.quantised.weights import Declaration, QuantisedWeight
from weightsmith.kernels.dtypes import BFLOAT16, FLOAT16, FLOAT32, Array, as_bytes
from weightsmith.storage.source import parse_json
from weightsmith.tensors.boxes import Box
from weightsmith.tensors.evaluator import Evaluator
from weightsmith.tensors.graph import Statistic
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.tensor import TILE, Computed, Tensor
from weightsmith.tensors.views import Permute, Reshape, Rounded, reshape, round_to

STATE = ".quant_state.bitsandbytes__"
_PARTS = ("", ".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map")
BLOCK, SCALES_PER_BLOCK = 64, 256
# fmt: off
LEVELS = {
    "nf4": np.array([
        -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635,
        -0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725,
        0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
    ], FLOAT32),
    "fp4": np.array([-12, -8, -6, -4, -3, -2, -0.0625, 0, 0.0625, 2, 3, 4, 6, 8, 12], FLOAT32) / np.float32(12),
}
# fmt: on
_DTYPES = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32)}


@dataclass(frozen=True, eq=False)
class NestedScales(Statistic[Array]):
    """Double quantisation: the scales are 8-bit codes themselves."""

    codes: Tensor
    levels: Tensor
    scales: Tensor
    block: int
    offset: float

    def compute(self, evaluator: Evaluator) -> Array:
        levels, scales = (tensor.read((), FLOAT32, evaluator) for tensor in (self.levels, self.scales))
        values = levels[self.codes.read(evaluator=evaluator)] * scales[np.arange(self.codes.size) // self.block]
        return np.asarray(values + np.float32(self.offset))


@dataclass(frozen=True)
class Unpacked(Computed):
    """Flat. Two codes to a byte, the first in the high half."""

    packed: Tensor
    levels: Loaded
    scales: Statistic[Array]
    block: int

    precision = FLOAT32

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        start, stop, width = box[0].start, box[0].stop, 2 * self.packed.dtype.itemsize
        packed = self.packed.read((slice(start // width, -(-stop // width)),), evaluator=evaluator)
        data, levels = np.frombuffer(as_bytes(packed), np.uint8), self.levels.evaluate(evaluator)
        pairs = np.stack([levels.repeat(16), np.tile(levels, 16)], 1).view(np.uint64).reshape(-1)
        values = pairs.take(data).view(FLOAT32)[start % width :][: stop - start]
        return np.asarray(values * _repeat_scales(self.scales.evaluate(evaluator), self.block, start, stop))


def _repeat_scales(scales: Array, block: int, start: int, stop: int) -> Array:
    """Return the scale of each element from `start` to `stop`."""
    return scales[start // block : -(-stop // block)].repeat(block)[start % block :][: stop - start]


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    for key in (key for key in model.tensors if STATE in key):
        name, where = key.partition(STATE)[0], f"{key} in {model.checkpoint.label}"
        state = parse_json(as_bytes(model.tensors[key].read((slice(4096),))).tobytes(), where)
        parts = {name + part: model.tensors[name + part] for part in _PARTS if name + part in model.tensors}
        try:
            values = _unpack(name, state, parts)
        except (KeyError, TypeError, ValueError):
            raise WeightsmithError(
                f"{where} does not agree with the codes and scales beside it. Download or save the model again."
            ) from None
        yield QuantisedWeight(name, values, (*parts, key), f"bitsandbytes {key.partition(STATE)[2]}")


def _unpack(name: str, state: dict[str, Any], tensors: dict[str, Tensor]) -> Tensor:
    shape, block, dtype = state["shape"], state["blocksize"], _DTYPES[state["dtype"]]
    packed, levels, absmax = tensors[name], tensors[f"{name}.quant_map"], tensors[f"{name}.absmax"]
    _require(are_counts([*shape, block - 1]) and block <= 4096 and len(shape) > 1 and levels.shape == (16,))
    size = math.prod(shape)
    _require(packed.nbytes == -(-size // 2) and absmax.shape == (-(-size // block),))
    scales: Statistic[Array] = Loaded(absmax)
    if "nested_blocksize" in state:
        outer, codes = tensors[f"{name}.nested_absmax"], tensors[f"{name}.nested_quant_map"]
        nested = state["nested_blocksize"]
        _require(are_counts([nested - 1]) and outer.shape == (-(-absmax.size // nested),) and codes.shape == (256,))
        scales = NestedScales(absmax, codes, outer, nested, float(state["nested_offset"]))
    _require(absmax.dtype == (np.uint8 if isinstance(scales, NestedScales) else FLOAT32))
    flat = Unpacked(dtype, (size,), reshape(packed, (packed.size,)), Loaded(levels), scales, block)
    return reshape(round_to(flat, dtype), shape)


def _require(condition: bool) -> None:
    if not condition:
        raise ValueError


@dataclass(frozen=True, eq=False)
class BlockMaxima(Statistic[Array]):
    flat: Tensor

    def compute(self, evaluator: Evaluator) -> Array:
        return np.concatenate(list(evaluator.map(self._find_maxima, range(0, self.flat.size, TILE))))

    def _find_maxima(self, start: int, evaluator: Evaluator) -> Array:
        values = np.abs(self.flat.read((slice(start, start + TILE),), FLOAT32, evaluator))
        return np.asarray(np.maximum.reduceat(values, range(0, values.size, BLOCK)))


@dataclass(frozen=True, eq=False)
class RoundedScales(Statistic[Array]):
    """The scales after double quantisation, which keeps their distances from their mean in 8 bits."""

    maxima: BlockMaxima

    def compute(self, evaluator: Evaluator) -> Array:
        maxima = self.maxima.evaluate(evaluator)
        centred = maxima - (offset := np.float32(maxima.mean(dtype=np.float64)))
        outer = np.maximum.reduceat(np.abs(centred), range(0, centred.size, SCALES_PER_BLOCK))
        each = _repeat_scales(outer, SCALES_PER_BLOCK, 0, centred.size)
        return np.asarray(_round_to_levels(centred, each, _build_dynamic_levels()) * each + offset)


def _build_dynamic_levels() -> Array:
    """Build bitsandbytes' 8-bit levels: seven decades, each with twice as many equal steps as the one below."""
    edges = (np.linspace(0.1, 1, 2**decade + 1) * 10.0 ** (decade - 6) for decade in range(7))
    positive = np.concatenate([(steps[:-1] + steps[1:]) / 2 for steps in edges])
    return np.concatenate([-positive[::-1], [0], positive, [1]]).astype(FLOAT32)


def _round_to_levels(values: Array, maxima: Array, levels: Array) -> Array:
    shares = values * (np.float32(1) / np.maximum(maxima, np.float32(1e-38)))
    return np.asarray(levels[np.searchsorted((levels[:-1] + levels[1:]) / 2, shares)])


@dataclass(frozen=True)
class RoundTrip(Computed):
    flat: Tensor
    levels: str
    maxima: BlockMaxima
    scales: Statistic[Array]

    precision = FLOAT32

    def compute(self, box: Box, evaluator: Evaluator) -> Array:
        maxima, scales = (
            _repeat_scales(statistic.evaluate(evaluator), BLOCK, box[0].start, box[0].stop)
            for statistic in (self.maxima, self.scales)
        )
        values = self.flat.read(box, FLOAT32, evaluator)
        return np.asarray(_round_to_levels(values, maxima, LEVELS[self.levels]) * scales)


def round_trip(tensor: Tensor, scheme: str) -> Tensor:
    """Quantise a tensor and restore it, in blocks over its elements in stored order."""
    levels = scheme.removesuffix("-double")
    if levels not in LEVELS:
        raise WeightsmithError(f"Unknown 4-bit type {scheme}. Use nf4, fp4, nf4-double or fp4-double.")
    maxima = BlockMaxima(flat := reshape(tensor, (tensor.size,)))
    restored = RoundTrip(
        tensor.dtype, flat.shape, flat, levels, maxima, maxima if levels == scheme else RoundedScales(maxima)
    )
    return reshape(round_to(restored, tensor.dtype), tensor.shape)


def is_four_bit(tensor: Tensor) -> bool:
    while isinstance(tensor, Reshape | Rounded | Permute):
        tensor = tensor.inner
    return isinstance(tensor, Unpacked | RoundTrip)
