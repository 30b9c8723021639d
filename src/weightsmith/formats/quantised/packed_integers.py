"""compressed-tensors' `pack-quantized`: integers with an offset of half their range, packed along the rows."""

import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from weightsmith.codecs.packing import Packing
from weightsmith.codecs.scaled import Integers, ScaledCodes
from weightsmith.formats.quantised.weights import Declaration, QuantisedWeight
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape, transpose

_WORD = np.dtype(np.int32)
_FIRST_WITH_STREAMS = (0, 18)  # earlier releases pad each word


def list_weight_settings(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """List what each of the config's groups says of its weights."""
    groups = settings.get("config_groups")
    found = (
        [group.get("weights") for group in groups.values() if isinstance(group, dict)]
        if isinstance(groups, dict)
        else []
    )
    return [weights for weights in found if isinstance(weights, dict)]


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    shapes: dict[object, Shape] = {}  # each is a read, which for thousands of remote experts would take long
    for name, words in model.tensors.items():
        if name.endswith(".weight_packed") and words.dtype == _WORD:
            weight = name.removesuffix("_packed")
            stated, scales = (model.tensors.get(f"{weight}_{part}") for part in ("shape", "scale"))
            model.require(
                stated and stated.shape == (2,) and scales and scales.is_float and len(words.shape) == 2, name
            )
            assert stated and scales
            if (key := (weight.split(".")[-2], words.shape, scales.shape)) not in shapes:
                shapes[key] = tuple(map(int, stated.read()))
            yield _read(model, weight, shapes[key])


def _read(model: Declaration, weight: str, shape: Shape) -> QuantisedWeight:
    names = [f"{weight}_{part}" for part in ("packed", "scale", "shape", "zero_point", "g_idx")]
    (words, scales), (zeros, indices) = map(model.tensors.__getitem__, names[:2]), map(model.tensors.get, names[3:])
    (outputs, inputs), groups = shape, list_weight_settings(model.settings)
    packing = _find_packing(model, names[0], inputs, words.shape[1])
    scales = reshape(scales, (1, 1)) if scales.size == 1 else scales
    model.require(words.shape[0] == outputs and scales.shape[:-1] in ((1,), (outputs,)), names[0])
    size = model.find_group_size(names[0], inputs, scales.shape[1], [group.get("group_size") for group in groups])
    half = 1 << packing.bits - 1
    if zeros and zeros.dtype == _WORD and zeros.shape == (packing.count_words(outputs), scales.shape[1]):
        zeros, half = transpose(packing.unpack(transpose(zeros), outputs)), 0
    elif zeros:  # signed, and not packed
        model.require(zeros.size == scales.size and zeros.dtype == np.int8, names[3])
        zeros = reshape(zeros, scales.shape)
    else:
        model.require(not groups or any(group.get("symmetric", True) for group in groups), names[0])
    is_reordered = all(group.get("actorder") in ("group", "dynamic", True) for group in groups)
    model.require(indices.shape == (inputs,) if indices else not is_reordered, names[0])
    scaled = ScaledCodes(
        Integers(0, (1 << packing.bits) - 1, half),
        packing.unpack(words, inputs),
        scales,
        (outputs // scales.shape[0], size),
        zeros,
        group_indices=indices and reshape(indices, (1, inputs)),
    )
    scheme, parts = f"int{packing.bits}", tuple(name for name in names if name in model.tensors)
    values = scaled.decode(model.choose_dtype(scales), scheme)
    return QuantisedWeight(weight, values, parts, scheme, scaled, partial(_store, weight, packing))


def _find_packing(model: Declaration, name: str, inputs: int, words: int) -> Packing:
    """Tell the bits by the width, among those that the config has. Where both packings fit, its version decides."""
    stated = {
        group.get("num_bits") for group in list_weight_settings(model.settings) if group.get("type", "int") == "int"
    }
    version = tuple(map(int, re.findall(r"\d{1,9}", str(model.settings.get("version")))[:2]))
    paddings = (False, True) if version >= _FIRST_WITH_STREAMS else (True, False)
    candidates = (Packing(bits, _WORD, padded) for padded in paddings for bits in range(1, 9) if bits in stated)
    fitting = [packing for packing in candidates if packing.count_words(inputs) == words]
    model.require(len({packing.bits for packing in fitting}) == 1, name)
    return fitting[0]


def _store(weight: str, packing: Packing, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    return {f"{weight}_packed": packing.pack(codes), f"{weight}_scale": scales}
