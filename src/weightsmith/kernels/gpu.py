"""The kernels in torch, for a GPU. Arrays come and go as NumPy's, so the device only ever holds a few tiles."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.extras import import_extra
from weightsmith.kernels.dtypes import FLOAT8, FLOAT32, Array, DType
from weightsmith.kernels.torch_arrays import from_torch, to_torch, to_torch_dtype

torch = import_extra("torch", "torch", "`device`")


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise WeightsmithError("The GPU is out of memory. Give fewer `threads`, or use `device='cpu'`.") from None


@dataclass(frozen=True)
class TorchKernels:
    """Casts and sums give the same bits as `cpu.py`, which documents them. Products may differ in the last."""

    device: str

    @_explain_out_of_memory()
    def convert(self, values: Array, dtype: DType) -> tuple[Array, int, int]:
        sent = self._send(values)
        out, rounded = self._round(sent, dtype)
        return out, int((~sent.isfinite()).sum()), int((~rounded.isfinite()).sum())

    @_explain_out_of_memory()
    def combine(
        self, anchor: Array | None, differences: Iterable[tuple[float, Array, Array | None]], work: DType, dtype: DType
    ) -> tuple[Array, int, float, float, float, float]:
        precision, update = to_torch_dtype(work), None
        for weight, plus, minus in differences:
            change = self._send(plus).to(precision)
            if minus is not None:
                subtracted = self._send(minus).to(precision)
                change = torch.where(change == subtracted, 0, change - subtracted)  # equal -inf masks cancel
            change = change * float(work.type(weight))
            update = change if update is None else change + update
        assert update is not None
        start = torch.zeros_like(update) if anchor is None else self._send(anchor).to(precision)
        value = start + update
        out, rounded = self._round(value, dtype)
        finite = rounded.isfinite()
        bad = ~(finite | ((start == -np.inf) & (update == 0)))
        error = torch.where(finite, rounded.to(precision) - value, 0)
        moved, magnitude = float(update.abs().sum()), float(torch.where(finite, start, 0).abs().sum())
        return out, int(bad.any()), float(update.square().sum()), float(error.square().sum()), moved, magnitude

    @_explain_out_of_memory()
    def matmul(self, left: Array, right: Array) -> Array:
        dtype = np.result_type(left, right)
        work = to_torch_dtype(dtype) if _products_are_exact() else torch.float64
        return from_torch((self._send(left).to(work) @ self._send(right).to(work)).to(to_torch_dtype(dtype)))

    def _send(self, array: Array) -> Any:
        return to_torch(array.astype(FLOAT32) if array.dtype in FLOAT8 else array).to(self.device)

    def _round(self, values: Any, dtype: DType) -> tuple[Array, Any]:
        """Round the values, and return them both as an array and on the device."""
        if dtype in FLOAT8:  # torch saturates some of these, where overflow has to show
            out = values.to(torch.promote_types(values.dtype, torch.float32)).cpu().numpy().astype(dtype)
            return out, self._send(out)
        if values.dtype == torch.float64 and dtype.itemsize == 2:
            values = _round_to_odd(values)
        rounded = values.to(to_torch_dtype(dtype))
        return from_torch(rounded), rounded


def _products_are_exact() -> bool:
    """Tell whether TF32 is off. A training program may have switched it on, and it keeps only 10 bits."""
    try:
        return bool(torch.get_float32_matmul_precision() == "highest")
    except RuntimeError:  # it was set for one kind of device
        return False


def _round_to_odd(values: Any) -> Any:
    """Round float64 to float32, such that rounding again to 16 bits equals rounding only once."""
    nearest = values.float()
    odd = (nearest.view(torch.int32) - (nearest.abs() > values.abs()).int()) | 1
    return torch.where((nearest == values) | values.isnan(), nearest, odd.view(torch.float32))
