"""Finding the base, and making it what training saw: its config, its fused layers and its 4-bit rounding."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, refuse
from weightsmith.formats.quantised.four_bit import round_trip
from weightsmith.naming.layers import is_numbered
from weightsmith.naming.paddle import FORMAT, describe_fusions, fuse_like, is_tied, regroup_name
from weightsmith.naming.tying import TIE_SETTING
from weightsmith.operations.adapters.paddle.config import find_config_name, read_config
from weightsmith.sidefiles import CONFIG
from weightsmith.tensors.tensor import Tensor

QUANTISATION = "quantization_config"

_MUST_AGREE = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# These describe the stored weights, or how training spread them over devices, so the adapter's values are stale.
_STAY_THE_BASES = ("architectures", "dtype", "torch_dtype", "vocab_size", "tensor_parallel_degree")
_BLOCK_SIZES = {"weight_blocksize": 64, "weight_double_quant_block_size": 256}


def find_base_name(adapter: Checkpoint) -> str | None:
    """Find the base as a local path. The name is PaddleNLP's, and a Hub repository of that name is another model."""
    name = adapter.files.json(find_config_name(adapter)).get("base_model_name_or_path")
    if not name or not isinstance(name, str):
        return None
    cache = Path(os.environ.get("PPNLP_HOME") or Path.home() / ".paddlenlp", "models")
    if found := next((path for path in (Path(name), cache / name) if os.path.isdir(path)), None):
        return str(found)
    raise WeightsmithError(
        f"{adapter.label} was trained on {name}, which is neither a local folder nor in PaddleNLP's cache ({cache}). "
        "Give the model's folder with `base`."
    )


def check_is_its_base(base: Checkpoint, adapter: Checkpoint) -> None:
    if base.format != FORMAT:
        raise WeightsmithError(
            f"{adapter.label} is a PaddleNLP adapter, and {base.label} is not a PaddleNLP model. "
            "Convert the base first with `weightsmith convert --to paddle`."
        )
    of_base, of_adapter = base.files.config, adapter.files.config
    refuse(
        f"{adapter.label} was trained on a model with {key} = {of_adapter[key]}, and {base.label} has {of_base[key]}. "
        "Give the right model with `base`."
        for key in (*_MUST_AGREE, "num_key_value_heads", TIE_SETTING)
        if None not in (of_base.get(key), of_adapter.get(key)) and of_base[key] != of_adapter[key]
    )


def as_trained(base: Checkpoint, adapter: Checkpoint, qlora: str | None) -> Checkpoint:
    check_is_its_base(base, adapter)
    model = _with_config_of(adapter, base)
    fused = fuse_like(model, adapter.tensors)
    regrouped = ((old, new) for old in sorted(model.tensors.keys() - fused.tensors.keys()) for new in regroup_name(old))
    flags = {key: on for key, on in describe_fusions(fused.tensors).items() if on or key in model.files.config}
    if (tied := is_tied(model)) is not None:
        flags[TIE_SETTING] = tied
    files = model.files.patch(CONFIG, flags)
    model = replace(fused, files=files).with_renaming("fused or split, as in training", regrouped)
    if qlora:
        algorithm, _, double = qlora.partition("-")
        asked = {"weight_quantize_algo": algorithm, "weight_double_quant": double == "double"}
        if CONFIG not in files or double not in ("", "double"):
            raise WeightsmithError(f"`qlora` needs a base with a {CONFIG}, and nf4, fp4, nf4-double or fp4-double.")
        model = replace(model, files=files.patch(CONFIG, {QUANTISATION: asked}))
    return _with_rounded_layers(model, adapter)


def _with_config_of(adapter: Checkpoint, base: Checkpoint) -> Checkpoint:
    """Take the adapter's config, since training may have changed settings such as the RoPE scaling."""
    if CONFIG not in adapter.files:
        return base
    of_base = base.files.config or adapter.files.config
    config = {key: value for key, value in adapter.files.config.items() if key not in _STAY_THE_BASES}
    config |= {key: of_base[key] for key in _STAY_THE_BASES if key in of_base}
    config |= {key: of_base[key] for key in (QUANTISATION, TIE_SETTING) if key in of_base and not config.get(key)}
    return replace(base, files=base.files.with_json(CONFIG, config)).with_note(f"{CONFIG} from {adapter.name}")


def read_four_bit_type(model: Checkpoint) -> str | None:
    """Read what PaddleNLP would quantise the model's linear layers to as it loads them."""
    settings = model.files.config.get(QUANTISATION)
    if not isinstance(settings, dict) or not (algorithm := settings.get("weight_quantize_algo")):
        return None
    others = [f"{key} = {settings[key]}" for key, usual in _BLOCK_SIZES.items() if settings.get(key, usual) != usual]
    refuse(
        f"{model.label} is set to be quantised with {setting}. weightsmith reproduces nf4 and fp4 in blocks of 64. "
        f"To merge into the weights as they are stored, remove {QUANTISATION} from the configs."
        for setting in (others if algorithm in ("nf4", "fp4") else [algorithm])
    )
    return f"{algorithm}-double" if settings.get("weight_double_quant") else str(algorithm)


def _with_rounded_layers(model: Checkpoint, adapter: Checkpoint) -> Checkpoint:
    if not (kind := read_four_bit_type(model)):
        return model
    options = read_config(adapter)
    if options.method == "lora" and (ignored := sorted(options.flags & {"pissa", "rslora"})):
        raise WeightsmithError(
            f"{adapter.label} sets {ignored[0]}, which PaddleNLP's {kind} layers ignore in training but not in its "
            f"merge. Set it to false if the adapter was trained in {kind}; otherwise remove {QUANTISATION}."
        )
    later = _list_vera_weights(adapter.tensors) if options.pissa else set()  # rounded once their top has been taken off
    names = [name for name, tensor in model.tensors.items() if _is_linear(name, tensor)]
    rounded = {name: round_trip(model.tensors[name], kind) for name in names if name not in later}
    return replace(model, tensors={**model.tensors, **rounded}).with_note(f"quantised to {kind} and restored", names)


def _list_vera_weights(names: Iterable[str]) -> set[str]:
    return {name.removesuffix("vera_d") + "weight" for name in names if name.endswith(".vera_d")}


def _is_linear(name: str, tensor: Tensor) -> bool:
    return len(tensor.shape) == 2 and tensor.is_float and is_numbered(name) and name.endswith(".weight")
