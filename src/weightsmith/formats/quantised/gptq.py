"""GPTQ and AWQ: integers with a zero point for each group, stored with the inputs as the first axis."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.codecs.blockwise import Blockwise
from weightsmith.codecs.packing import Packing
from weightsmith.codecs.scaled import Integers, ScaledCodes
from weightsmith.formats.quantised.weights import Declaration, QuantisedWeight
from weightsmith.kernels.dtypes import Array
from weightsmith.naming.loading import predict_loading
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape, transpose

_WORD = np.dtype(np.int32)


def find_weights(model: Declaration) -> Iterator[QuantisedWeight]:
    settings, is_awq = model.settings, model.method == "awq"
    key, usual = ("version", "gemm") if is_awq else ("checkpoint_format", settings.get("format") or "gptq")
    layout = "marlin" if settings.get("is_marlin_format") else str(settings.get(key) or usual).lower()
    if layout not in (("gemm",) if is_awq else ("gptq", "gptq_v2")):
        raise model.make_scheme_error(f"{model.method} ({layout})")
    for name in model.tensors:
        if name.endswith(".qweight"):
            yield _read(model, name.removesuffix(".qweight"), layout)


def _read(model: Declaration, module: str, layout: str) -> QuantisedWeight:
    names = [f"{module}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]
    model.require(all(name in model.tensors and len(model.tensors[name].shape) == 2 for name in names[:3]), names[0])
    (words, zeros, scales), indices = map(model.tensors.__getitem__, names[:3]), model.tensors.get(names[3])
    if words.dtype != _WORD:
        raise model.make_scheme_error(f"{model.method} (in words of {words.dtype})")
    (count, outputs), is_awq = scales.shape, layout == "gemm"
    stated = model.settings.get("bits")
    fitting = [bits for bits in (2, 3, 4, 8) if zeros.shape == (count, Packing(bits, _WORD).count_words(outputs))]
    bits = 4 if is_awq else next(iter(sorted(fitting, key=lambda bits: bits != stated)), 0)  # a module may have its own
    model.require(bits in fitting and zeros.dtype == _WORD and scales.is_float, names[0])
    packing = Packing(bits, _WORD, is_interleaved=is_awq)
    inputs = words.shape[0] if is_awq else indices.size if indices else words.shape[0] * 32 // bits
    model.require(
        words.shape == ((inputs, zeros.shape[1]) if is_awq else (packing.count_words(inputs), outputs)), names[0]
    )
    model.require(indices or not model.settings.get("desc_act"), names[0])
    size = model.find_group_size(
        names[0], inputs, count, [model.settings.get(key) for key in ("group_size", "q_group_size")]
    )
    scaled = ScaledCodes(
        Integers(0, (1 << bits) - 1),
        transpose(packing.unpack(words, outputs)) if is_awq else packing.unpack(transpose(words), inputs),
        transpose(scales),
        (1, size),
        transpose(
            _unpack_first_version(zeros, packing, outputs) if layout == "gptq" else packing.unpack(zeros, outputs)
        ),
        group_indices=reshape(indices, (1, inputs)) if indices else None,
    )
    scheme = f"{str(model.method).upper()} int{bits}"
    values, store = scaled.decode(model.choose_dtype(scales), scheme), partial(_store, module, packing)
    return QuantisedWeight(f"{module}.weight", values, tuple(names[: 4 if indices else 3]), scheme, scaled, store)


def _store(module: str, packing: Packing, codes: Tensor, scales: Tensor) -> dict[str, Tensor]:
    words = packing.pack(transpose(codes)) if packing.is_interleaved else transpose(packing.pack(codes))
    return {f"{module}.qweight": words, f"{module}.scales": transpose(scales)}


def _unpack_first_version(zeros: Tensor, packing: Packing, count: int) -> Tensor:
    """It stores each zero point less one. That was taken from whole words, so a 0 borrows from its neighbour."""
    if packing.bits == 3:
        return _add(packing.unpack(zeros, count), 1, 7)
    return packing.unpack(_add(zeros, 0xFFFFFFFF // ((1 << packing.bits) - 1), 0xFFFFFFFF), count)


def _add(numbers: Tensor, addend: int, mask: int) -> Tensor:
    return Blockwise(numbers.dtype, numbers.shape, (1, 1), ((numbers, (1, 1)),), _add_wrapping, (addend, mask))


def _add_wrapping(addend: int, mask: int, numbers: Array) -> Array:
    return np.asarray((numbers.astype(np.int64) + addend) & mask).astype(numbers.dtype)


def drop_spare_biases(model: Checkpoint) -> Checkpoint:
    """AutoGPTQ gave every layer a bias, of zeros where the model has none."""
    biases = [name for name in model.tensors if name.endswith(".bias")]
    info = predict_loading({name: t.shape for name, t in model.tensors.items()}, model.files.config) if biases else None
    lacking = (name for name in biases if info and name not in info.shapes and f"{name[:-4]}weight" in info.shapes)
    spare = dict.fromkeys(name for name in lacking if not model.tensors[name].read().any())
    tensors = {name: tensor for name, tensor in model.tensors.items() if name not in spare}
    return replace(model, tensors=tensors).with_note("biases of zeros that the model does not have, so dropped", spare)
