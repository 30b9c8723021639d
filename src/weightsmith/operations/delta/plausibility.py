"""What can be checked about a delta that carries no hashes, from the configs and a few samples."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError
from weightsmith.kernels.dtypes import FLOAT64, Array
from weightsmith.naming.buffers import is_stale_buffer
from weightsmith.tensors.boxes import split_into_tiles
from weightsmith.tensors.tensor import Tensor
from weightsmith.tensors.views import narrow

SAMPLES, SAMPLED_ELEMENTS = 32, 1 << 15
# The delta's size as a share of the base's. A base and a delta that were swapped give its inverse.
SUSPICIOUS, IMPLAUSIBLE = 0.5, 2.0
ALIKE = 0.8  # the cosine above which two tensors are versions of one
_UNCHANGED_BY_TUNING = ("model_type", "num_attention_heads", "hidden_act", "rms_norm_eps", "layer_norm_eps")


class Likeness(NamedTuple):
    size: float
    cosine: float


def check_plausible(base: Checkpoint, delta: Checkpoint) -> Checkpoint:
    """Refuse what cannot be a base and its delta, and add a warning to the delta for what is unlikely."""
    layers = base.files.setting("num_hidden_layers"), delta.files.setting("num_hidden_layers")
    if all(layers) and layers[0] != layers[1]:
        raise WeightsmithError(
            f"{base.label} has {layers[0]} layers and {delta.label} has {layers[1]}. Is it the delta of another model?"
        )
    pairs = [
        (tensor, original)
        for name, tensor in sorted(delta.tensors.items())
        if len(tensor.shape) > 1  # biases and some norms lie near zero, where any update is large
        if (original := base.tensors.get(name)) and original.shape == tensor.shape and not is_stale_buffer(name, tensor)
    ]
    size, cosine = _measure_medians(pairs[:: 1 + len(pairs) // SAMPLES])
    if size > IMPLAUSIBLE:
        raise WeightsmithError(
            f"The values in {delta.label} are far larger than those in {base.label}, so the two look swapped. "
            "The base comes first, then the delta."
        )
    if size > SUSPICIOUS and cosine > ALIKE:
        raise WeightsmithError(
            f"{delta.label} is a whole model, not a delta: its weights are close to those of {base.label}. "
            "Use it as it is, or make a delta from it with `weightsmith delta make`."
        )
    if size > SUSPICIOUS:
        text = f"the values in {delta.name} are {size:.0%} of the base's, which is large for a delta; is it one?"
        delta = delta.with_warning(text)
    settings = {key: (base.files.setting(key), delta.files.setting(key)) for key in _UNCHANGED_BY_TUNING}
    differing = (f"{key} ({was} against {now})" for key, (was, now) in settings.items() if was and now and was != now)
    return delta.with_warning(f"{base.name} may be the wrong base, since its settings differ", differing)


def cancels(change: Tensor, original: Tensor) -> bool:
    """Tell whether adding the change takes most of the original away, which tuning does not do."""
    rows = original.shape[0]  # from all over: the first are special tokens, which move most
    sampled = range(0, rows, 1 + rows // SAMPLES)
    size, cosine = _measure_medians((narrow(change, 0, i, i + 1), narrow(original, 0, i, i + 1)) for i in sampled)
    return cosine < 0 and -cosine * size > SUSPICIOUS


def _measure_medians(pairs: Iterable[tuple[Tensor, Tensor]]) -> Likeness:
    """Measure the medians, over the tensors that are not zero in both."""
    found = []
    for tensor, original in pairs:
        changes, values = _sample(tensor, original)
        norms = np.linalg.norm(changes), np.linalg.norm(values)
        if norms[1] or norms[0]:
            size = norms[0] / norms[1] if norms[1] else np.inf
            found.append((size, changes @ values / (norms[0] * norms[1]) if all(norms) else 0.0))
    return Likeness(*np.median(np.array(found), axis=0)) if found else Likeness(0.0, 0.0)


def _sample(tensor: Tensor, original: Tensor) -> Array:
    if not (tensor.is_float and original.is_float):
        return np.zeros((2, 0))
    box = next(split_into_tiles(tensor.shape, SAMPLED_ELEMENTS))
    values = np.stack([side.read(box).astype(FLOAT64).reshape(-1) for side in (tensor, original)])
    return values[:, np.isfinite(values).all(0)]
