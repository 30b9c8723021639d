"""4-bit floats in small groups: MXFP4 and NVFP4, as compressed-tensors, ModelOpt and gpt-oss store them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from weightsmith.codecs.groups import E2M1, E4M3
from weightsmith.codecs.packing import Packing
from weightsmith.codecs.scaled import E8M0, ScaledCodes
from weightsmith.formats.quantised.weights import Declaration, QuantisedWeight
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.products import swap_last_axes
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    for name, data in model.tensors.items():
        if data.dtype not in _BYTES or len(data.shape) < 2:
            continue
        if name.endswith("_blocks") and (scales := name.removesuffix("blocks") + "scales") in model.tensors:
            weight = _read(model, name.removesuffix("_blocks"), name, scales, (*data.shape[:-2], -1))
            yield weight._replace(values=swap_last_axes(weight.values), arrange=swap_last_axes)
            continue
        plain = name.removesuffix("_packed")
        for scales in (f"{plain}_scale", f"{plain}_scale_inv"):
            if scales in model.tensors and model.tensors[scales].dtype.itemsize == 1:
                yield _read(model, plain, name, scales, data.shape)


def _read(model: Declaration, weight: str, data_name: str, scales_name: str, shape: Shape) -> QuantisedWeight:
    data, scales = model.tensors[data_name], model.tensors[scales_name]
    shape = shape if shape == data.shape else (*shape[:-1], data.shape[-2] * data.shape[-1])
    is_mx, columns = scales.dtype in E8M0, 2 * shape[-1]
    size, scheme = (32, "MXFP4") if is_mx else (16, "NVFP4")
    factors = [name for name in (f"{weight}_global_scale", f"{weight}_scale_2") if name in model.tensors]
    fits = len(shape) > 1 and scales.shape == (*shape[:-1], -(-columns // size)) and len(factors) == (not is_mx)
    model.require(fits and (is_mx or scales.dtype == E4M3.dtype), data_name)
    factor = next(map(model.tensors.get, factors), None)
    if factor:  # one for the weight, or for each of its experts
        model.require(factor.size == 1 or (len(shape) == 3 and factor.size == shape[0]), factors[0])
        factor = reshape(factor, (factor.size, *[1] * (len(shape) - 1)))
    packing = Packing(4, data.dtype)
    codes, block = packing.unpack(reshape(data, shape), columns), (*[1] * (len(shape) - 1), size)
    scaled = ScaledCodes(E2M1, codes, scales, block, factor=factor, divides=f"{weight}_global_scale" in factors)
    store = partial(_store, data_name, scales_name, packing, data.shape)
    values = scaled.decode(model.choose_dtype(), scheme)
    return QuantisedWeight(weight, values, (data_name, scales_name, *factors), scheme, scaled, store)


def _store(
    data: str, scales_name: str, packing: Packing, shape: Shape, codes: Tensor, scales: Tensor
) -> dict[str, Tensor]:
    return {data: reshape(packing.pack(codes), shape), scales_name: scales}
