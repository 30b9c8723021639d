"""RoPE, between a config's settings and GGUF's keys and tables of factors."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightsmith.errors import WeightsmithError
from weightsmith.formats.gguf.container import Metadata
from weightsmith.formats.gguf.families import Family
from weightsmith.formats.gguf.settings import SLIDING, WAY_OUT, Settings, to_python
from weightsmith.kernels.dtypes import FLOAT32, Array
from weightsmith.naming.rope import read_rope

# Each frequency is divided by its factor.
FACTORS, LONG_FACTORS, SHORT_FACTORS = TABLES = tuple(
    f"rope_{name}.weight" for name in ("freqs", "factors_long", "factors_short")
)
_BASE, _LOCAL_BASE, _SIZE = "rope.freq_base", "rope.freq_base_swa", "rope.dimension_count"
_TYPE, _FACTOR, _LENGTH, _ATTENTION = (
    f"rope.scaling.{key}" for key in ("type", "factor", "original_context_length", "attn_factor")
)
_OLD_FACTOR = "rope.scale_linear"
KEYS = (_BASE, _LOCAL_BASE, _SIZE, _TYPE, _FACTOR, _LENGTH, _ATTENTION, _OLD_FACTOR, "rope.scaling.finetuned")
_ORIGINAL = "original_max_position_embeddings"
_GPT_OSS = {"rope_type": "yarn", "factor": 32.0, "truncate": False, _ORIGINAL: 4096}  # if its config is silent


def describe_rope(settings: Settings) -> tuple[Metadata, dict[str, Array]]:
    family = settings.family
    if "rope_theta" not in family.defaults:
        return {}, {}
    defaults = {"rope_theta": family.defaults["rope_theta"], "partial_rotary_factor": 1, f"{SLIDING}.rope_theta": 1e4}
    rope = defaults | read_rope(settings.files)
    theta, share = (settings.read_number(key, float, rope) for key in ("rope_theta", "partial_rotary_factor"))
    keys: Metadata = {_BASE: theta, _SIZE: int(settings.head_size * share)}
    if share != 1 and family.architecture != "phi3":
        raise _make_error(settings, "partial_rotary_factor", share)
    if (local := rope.get(f"{SLIDING}.rope_type", "default")) != "default":
        raise _make_error(settings, f"for {SLIDING} the rope_type", local)
    if family.architecture == "gemma3":
        keys[_LOCAL_BASE] = settings.read_number(f"{SLIDING}.rope_theta", float, rope)
    is_silent = not any(map(settings.values.get, ("rope_parameters", "rope_scaling")))
    scaling = _GPT_OSS if is_silent and family.architecture == "gpt-oss" else rope.get("rope_scaling") or {}
    kind = "longrope" if "long_factor" in scaling else scaling.get("rope_type", "default")  # Phi-3 once said yarn
    if kind == "dynamic":
        settings.tolerate_past(settings.length, "the rope_type", kind)
    elif kind in family.rope_types:
        more, tables = _SCALINGS[kind](settings, scaling, _list_frequencies(theta, keys[_SIZE]))
        return keys | more, {name: table.astype(FLOAT32) for name, table in tables.items()}
    elif kind != "default":
        raise _make_error(settings, "the rope_type", kind)
    return keys, {}


def _make_error(settings: Settings, setting: str, value: object) -> WeightsmithError:
    return WeightsmithError(f"{settings.describe_unsupported(setting, value)} {WAY_OUT}")


def _list_frequencies(theta: float, size: int) -> Array:
    return np.asarray(theta ** -(np.arange(0, size, 2) / size))


def _blend(scaled_share: Array, factor: float) -> Array:
    """Give the factors of frequencies that are partly divided by `factor`, and partly left."""
    share = scaled_share.clip(0, 1)
    return np.asarray(1 / (share / factor + 1 - share))


def _compute_llama3(frequencies: Array, factor: float, low: float, high: float, length: float) -> Array:
    turns = length * frequencies / (2 * math.pi)
    return _blend((high - turns) / (high - low) if high > low else np.asarray(turns < low, float), factor)


Described = tuple[Metadata, dict[str, Array]]


def _describe_linear(settings: Settings, scaling: Mapping[str, Any], _: Array) -> Described:
    return {_TYPE: "linear", _FACTOR: settings.read_number("factor", float, scaling)}, {}


def _describe_llama3(settings: Settings, scaling: Mapping[str, Any], frequencies: Array) -> Described:
    numbers = (
        settings.read_number(key, float, scaling)
        for key in ("factor", "low_freq_factor", "high_freq_factor", _ORIGINAL)
    )
    return {}, {FACTORS: _compute_llama3(frequencies, *numbers)}


def _read_extension(settings: Settings, scaling: Mapping[str, Any]) -> tuple[int, float]:
    length = int(settings.read_number(_ORIGINAL, int, {_ORIGINAL: settings.length, **scaling}))
    return length, settings.read_number("factor", float, {"factor": settings.length / length, **scaling})


def _describe_longrope(settings: Settings, scaling: Mapping[str, Any], frequencies: Array) -> Described:
    length, factor = _read_extension(settings, scaling)
    usual = math.sqrt(1 + math.log(factor) / math.log(length)) if factor > 1 and length > 1 else 1.0
    attention = settings.read_number("attention_factor", float, {"attention_factor": usual, **scaling})
    tables = {}
    for name, key in ((LONG_FACTORS, "long_factor"), (SHORT_FACTORS, "short_factor")):
        if not isinstance(factors := scaling.get(key), list) or len(factors) != len(frequencies):
            raise _make_error(settings, key, factors)
        tables[name] = np.array([settings.read_number(key, float, {key: value}) for value in factors])
    if not np.array_equal(tables[LONG_FACTORS], tables[SHORT_FACTORS]):
        settings.warnings.append(
            f"llama.cpp takes longrope's long factors whenever it allocates more than {length:,} tokens of context, "
            "and transformers only for a text that long"
        )
    return {_TYPE: "longrope", _LENGTH: length, _ATTENTION: attention}, tables


def _compute_yarn_gain(factor: float, strength: float = 1) -> float:
    return 1 + 0.1 * strength * math.log(factor) if factor > 1 else 1.0


def _describe_yarn(settings: Settings, scaling: Mapping[str, Any], frequencies: Array) -> Described:
    length, factor = _read_extension(settings, scaling)
    stated = {"beta_fast": 32, "beta_slow": 1} | {key: value for key, value in scaling.items() if value}
    gain = _compute_yarn_gain(factor)
    if "mscale" in stated and "mscale_all_dim" in stated:
        above, below = (settings.read_number(key, float, stated) for key in ("mscale", "mscale_all_dim"))
        gain = _compute_yarn_gain(factor, above) / _compute_yarn_gain(factor, below)
    gain = settings.read_number("attention_factor", float, {"attention_factor": gain, **stated})
    betas = [settings.read_number(key, float, stated) for key in ("beta_fast", "beta_slow")]
    if settings.family.architecture == "gemma3" and not math.isclose(gain, _compute_yarn_gain(factor)):
        raise _make_error(settings, "YaRN's attention_factor", gain)  # llama.cpp would apply it to every layer
    truncates = scaling.get("truncate", True)
    if betas == [32, 1] and (truncates or settings.family.architecture == "gpt-oss"):
        if not truncates:
            settings.truncates_yarn = False
            settings.warnings.append("llama.cpp ignores YaRN's truncate: false, which changes the logits by under 1%")
        return {_TYPE: "yarn", _FACTOR: factor, _LENGTH: length, _ATTENTION: gain / _compute_yarn_gain(factor)}, {}
    if "llama3" not in settings.family.rope_types or len(frequencies) < 2:  # only those read a table of factors
        raise _make_error(settings, *(("YaRN's betas", betas) if betas != [32, 1] else ("truncate", truncates)))
    low, high = (math.log(length / (beta * 2 * math.pi)) / -math.log(frequencies[1]) for beta in betas)
    low, high = (math.floor(low), math.ceil(high)) if truncates else (low, high)
    low, high = max(low, 0), min(high, 2 * len(frequencies) - 1)
    return {_ATTENTION: gain}, {FACTORS: _blend((np.arange(len(frequencies)) - low) / (high - low or 0.001), factor)}


_SCALINGS = {
    "linear": _describe_linear,
    "llama3": _describe_llama3,
    "longrope": _describe_longrope,
    "yarn": _describe_yarn,
}


def restore_rope(
    family: Family, keys: Metadata, tables: Mapping[str, Array], config: Mapping[str, Any], truncates: bool
) -> dict[str, Any]:
    """Give the config's settings, in the spelling that transformers 4 and 5 both read."""
    if "rope_theta" not in family.defaults:
        return {}
    numbers = {key: to_python(value) for key, value in keys.items() if isinstance(value, np.number) and value > 0}
    size, length = numbers.get(_SIZE, config["head_dim"]), numbers.get("context_length", 1)
    settings: dict[str, Any] = {"rope_theta": numbers.get(_BASE, 1e4)}
    if 0 < size < config["head_dim"]:
        settings["partial_rotary_factor"] = size / config["head_dim"]
    if family.architecture == "gemma3":
        settings["rope_local_base_freq"] = numbers.get(_LOCAL_BASE, 1e4)
    kind, gain = str(keys.get(_TYPE, "linear")), numbers.get(_ATTENTION, 1.0)
    factor = numbers.get(_FACTOR) or numbers.get(_OLD_FACTOR, 1.0)
    scaling: dict[str, Any] | None = None
    if tables:
        scaling = _recognise_llama3(tables, settings["rope_theta"]) if gain == 1 else None
        scaling = scaling or {  # which can express any table
            "rope_type": "longrope",
            "long_factor": [*map(to_python, tables.get(LONG_FACTORS, tables.get(FACTORS, ())))],
            "short_factor": [*map(to_python, tables.get(SHORT_FACTORS, tables.get(FACTORS, ())))],
            "attention_factor": gain,
            "factor": length / numbers.get(_LENGTH, length),
            _ORIGINAL: numbers.get(_LENGTH, length),
        }
        settings |= {_ORIGINAL: scaling[_ORIGINAL]} if _ORIGINAL in family.defaults else {}
    elif kind == "yarn":
        scaling = {"rope_type": kind, "factor": factor, _ORIGINAL: numbers.get(_LENGTH, length)}
        scaling |= {"attention_factor": gain * _compute_yarn_gain(factor)} if gain != 1 else {}
        scaling |= {"truncate": truncates} if family.architecture == "gpt-oss" else {}
    elif kind == "linear" and factor != 1:
        scaling = {"rope_type": kind, "factor": factor}
    elif family.architecture == "gpt-oss":
        scaling = {"rope_type": "default"}
    return settings | {"rope_scaling": scaling}


def _recognise_llama3(tables: Mapping[str, Array], theta: float) -> dict[str, Any] | None:
    if (table := tables.get(FACTORS)) is None or not table.size or not table[-1] > 0:
        return None
    factor = to_python(table[-1])
    for length in (8192, *(1 << power for power in range(5, 21))):
        if np.allclose(table, _compute_llama3(_list_frequencies(theta, 2 * table.size), factor, 1, 4, length), 1e-4):
            return {
                "rope_type": "llama3",
                "factor": factor,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
                _ORIGINAL: length,
            }
    return None
