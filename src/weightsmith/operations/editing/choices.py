"""Checking the settings that choose a function by its name: the activation, and the type of RoPE scaling."""

from collections.abc import Collection
from difflib import get_close_matches

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.naming.rope import read_rope
from weightsmith.sidefiles import SideFiles

ACTIVATION_KEYS = ("hidden_act", "hidden_activation", "activation_function")
ACTIVATIONS = (
    *("gelu", "gelu_10", "gelu_accurate", "gelu_fast", "gelu_new", "gelu_python", "gelu_python_tanh"),
    *("gelu_pytorch_tanh", "hardswish", "laplace", "leaky_relu", "linear", "mish", "prelu", "quick_gelu", "relu"),
    *("relu2", "relu6", "sigmoid", "silu", "sqrtsoftplus", "swish", "tanh", "xielu"),
)
ROPE_TYPES = {  # each with the keys that transformers has no default for
    "default": (),
    "dynamic": ("factor",),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
    "proportional": (),
    "yarn": ("factor",),
}


def check_choices(result: Checkpoint, before: SideFiles) -> Checkpoint:
    """Look at those that changed. An unknown name gets only a warning, since a model may have functions of its own."""
    for key in ACTIVATION_KEYS:
        if (name := result.files.setting(key)) != before.setting(key):
            result = _warn_if_unknown(result, key, name, ACTIVATIONS)
    scaling = read_rope(result.files).get("rope_scaling")
    if not scaling or scaling == read_rope(before).get("rope_scaling"):
        return result
    kind = scaling["rope_type"]
    if missing := [key for key in ROPE_TYPES.get(kind, ()) if key not in scaling]:
        raise WeightsmithError(f"RoPE scaling of the type {kind} needs {abridge(missing)}. Give that in rope_scaling.")
    return _warn_if_unknown(result, "rope_type", kind, ROPE_TYPES)


def _warn_if_unknown(result: Checkpoint, key: str, name: object, known: Collection[str]) -> Checkpoint:
    if name in list(known):
        return result
    advice = "".join(f"; did you mean {close}?" for close in get_close_matches(str(name), known, n=1))
    return result.with_warning(f"transformers has no {key} called {name!s:.60}, so the result may not load{advice}")
