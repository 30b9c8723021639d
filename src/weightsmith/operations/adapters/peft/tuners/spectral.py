"""Tuners that train the weight in another basis: of waves, of wavelets, or of singular vectors."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.operations.adapters.peft.adapted_layer import Indices, MisfitError, PeftLayer
from weightsmith.operations.adapters.peft.config import MERGE_WITH_PEFT
from weightsmith.operations.adapters.peft.tuners.draws import LONGEST_PERMUTATION, TorchGenerator
from weightsmith.operations.adapters.peft.tuners.sparse import build_sparse, build_sparse_from_flat, read_sparse_rows
from weightsmith.tensors.boxes import Shape
from weightsmith.tensors.formulas import Derived, Place, derive, derive_from_whole, map_blocks, sum_blocks
from weightsmith.tensors.products import multiply_elements, multiply_streamed
from weightsmith.tensors.spectra import truncate_rank
from weightsmith.tensors.statistics import Loaded
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import reshape


def fourierft(layer: PeftLayer) -> None:
    values, places = _take_spectrum(layer, "fourierft_spectrum")
    spectrum = derive_from_whole(build_sparse_from_flat, values, places, layer.matrix.shape)
    layer.add_rows(layer.config.number("scaling", 150), _invert_fourier, spectrum)


def _take_spectrum(layer: PeftLayer, part: str) -> tuple[Tensor, Derived]:
    """Take the trained coefficients, and draw their places in the flattened matrix."""
    values, size = layer.take(part, (None,)), layer.matrix.size
    if values.size > size:
        raise MisfitError(f"{part} has {values.size:,} values, and the weight is {list(layer.shape)}")
    if size > LONGEST_PERMUTATION:
        raise WeightsmithError(
            f"{layer.config.label} adapts {layer.name}, and for a matrix so large the places of the coefficients "
            "depend on the release of torch. Merge the adapter with PEFT, under the torch that trained it."
        )
    return values, derive(_draw_places, layer.config.seed("random_loc_seed", 777), size, values.size)


def _draw_places(seed: int, size: int, count: int) -> Array:
    return TorchGenerator(seed).draw_permutation(size, count)


def _invert_fourier(place: Place, spectrum: Any) -> Array:
    """Compute rows of the inverse transform: down the columns directly, since few are not zero, and across by FFT."""
    height, frequencies = spectrum.shape[0], np.flatnonzero(np.diff(spectrum.indptr))
    roots = np.exp(2j * np.pi * np.arange(height) / height) / height
    waves = roots.astype(np.result_type(spectrum.dtype, np.complex64))[np.outer(frequencies, place.rows) % height]
    return np.fft.ifft(np.ascontiguousarray((spectrum[frequencies].T @ waves).T)).real


def waveft(layer: PeftLayer) -> None:
    (values, places), shape = _take_spectrum(layer, "waveft_spectrum"), layer.matrix.shape
    if layer.config.get("use_idwt", bool, True):
        family = layer.config.choice("wavelet_family", list(load_wavelets()))
        update = derive_from_whole(_invert_wavelets, values, places, shape, family)
    else:
        update = derive_from_whole(build_sparse_from_flat, values, places, shape)
    layer.add_rows(layer.config.number("scaling", 25), read_sparse_rows, update)


@cache
def load_wavelets() -> dict[str, list[float]]:
    """Load each family's low-pass filter, as scripts/generate_wavelets.py wrote it."""
    filters: dict[str, list[float]] = json.loads((files(__package__) / "wavelets.json").read_bytes())
    return filters


def _invert_wavelets(values: Array, places: Array, shape: Shape, family: str) -> Any:
    """Give each coefficient its small patch of the update, which is the outer product of two filters."""
    low = np.array(load_wavelets()[family], values.dtype)
    taps = np.arange(len(low))
    filters, overhang = np.stack([low, np.where(taps % 2, -low[::-1], low[::-1])]), len(low) - 2
    # PEFT centres the coefficients in a matrix that is larger by the overhang, and cuts that into quadrants.
    (is_lower, rows), (is_right, columns) = (
        np.divmod(index + overhang // 2, (size + overhang + 1) // 2)
        for index, size in zip(np.divmod(places, shape[1]), shape, strict=True)
    )

    def spread(weights: Array, starts: Array, size: int) -> Any:
        targets = 2 * starts[:, None] + taps - overhang
        inside = (targets >= 0) & (targets < size)
        return build_sparse(weights[inside], np.nonzero(inside)[0], targets[inside], (len(values), size))

    down = spread(filters[is_right] * values[:, None], rows, shape[0])
    return (down.T @ spread(filters[is_lower], columns, shape[1])).tocsr()


def osf(layer: PeftLayer) -> None:
    """Replace the weight's smallest singular triplets with the trained ones."""
    weight = layer.matrix
    values = layer.take("osf_svd_params.S_low", (None,))
    left = layer.take("osf_svd_params.U_low", (weight.shape[0], values.size))
    right = layer.take("osf_svd_params.V_low", (values.size, weight.shape[1]))
    if values.size > min(weight.shape):
        raise MisfitError(f"it has {values.size:,} singular values, and the weight is {list(layer.shape)}")
    layer.set_matrix(truncate_rank(weight, min(weight.shape) - values.size))
    layer.add(1.0, multiply_streamed(multiply_elements(left, reshape(values, (1, values.size))), right))


def frod(layer: PeftLayer) -> None:
    """Write the weight as `U @ diag(norms) @ V.T` for a shared V, and put a trained matrix in place of the norms."""
    if not layer.config.get("save_projection", bool, True):
        raise WeightsmithError(
            f'{layer.config.label} sets "save_projection" to false, and the signs of the shared basis depend on the '
            "solver. Merge the adapter with PEFT, on the kind of machine that trained it."
        )
    weight, category = layer.matrix, _name_category(layer.name)
    inputs = weight.shape[1]
    basis, diagonal = layer.take_shared(f"frod_V.{category}", (inputs, inputs)), layer.take("frod_lambda_l", (inputs,))
    values = layer.take("frod_lambda_s_values", (None,))
    places = Indices(layer.take_shared(f"frod_s_indices.{category}", (2, values.size)), inputs, "frod_s_indices")
    layer.unused.append(layer.take_shared(f"frod_s_size.{category}", (2,)))
    loaded = layer.share(category, lambda: Loaded(basis))
    inverse = layer.share(f"inverse of {category}", lambda: derive(_invert_basis, loaded, layer.config.label))
    squares = sum_blocks(_sum_squared_coordinates, weight, inverse, whole_rows=True)
    core = derive_from_whole(_build_core, diagonal, values, places, squares)
    layer.set_matrix(map_blocks(_rebuild_rows, weight, inverse, core, loaded, whole_rows=True))


def _name_category(module: str) -> str:
    """Name the kind of layer as FRoD does. All layers of one kind share a basis."""
    *parents, name = module.split(".")
    if module.endswith(".attention.output.dense"):
        return "attention_output"
    return f"{parents[-1]}_{name}" if parents and not parents[-1].isdigit() else name


def _invert_basis(basis: Array, label: str) -> Array:
    from scipy.linalg import LinAlgError, inv

    try:
        return np.asarray(inv(basis.T.astype(FLOAT64), overwrite_a=True, check_finite=False))
    except LinAlgError:
        raise WeightsmithError(f"A shared basis beside {label} has no inverse. {MERGE_WITH_PEFT}") from None


def _sum_squared_coordinates(rows: Array, inverse: Array) -> Array:
    return np.asarray(np.square(rows @ inverse).sum(0))


def _build_core(diagonal: Array, values: Array, places: Array, squares: Array) -> Any:
    """Build the trained matrix, with each row divided by the norm that U lacks."""
    size, norms = len(diagonal), np.sqrt(squares)
    rows, columns = (np.concatenate([np.arange(size), index]) for index in places)
    scales = np.where(norms > 1e-12, 1 / norms, 0)
    return build_sparse(np.concatenate([diagonal, values]) * scales[rows], rows, columns, (size, size))


def _rebuild_rows(rows: Array, inverse: Array, core: Any, basis: Array) -> Array:
    return np.asarray((rows @ inverse @ core).astype(basis.dtype) @ basis.T)
