"""Quantised weights. Arithmetic on their codes would be nonsense, so they are dequantised as they are read."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.quantised import eight_bit, four_bit
from weightsmith.kernels.dtypes import FLOAT8
from weightsmith.sidefiles import CONFIG, TEXT_SECTIONS

SETTINGS = "quantization_config"
# The tensors that betray a scheme where the config does not name it.
_TELLTALES = {".qweight": "GPTQ or AWQ", ".SCB": "bitsandbytes int8", ".weight_packed": "compressed-tensors"}


def dequantise(checkpoint: Checkpoint) -> Checkpoint:
    found = checkpoint.files.setting(SETTINGS) or checkpoint.files.setting("quantization")  # the second is MLX's
    settings = found if isinstance(found, dict) else {}
    method = settings.get("quant_method") or ("MLX" if "group_size" in settings else None)
    telltale = next((name for name in checkpoint.tensors if name.endswith(tuple(_TELLTALES))), None)
    if telltale and method in (None, "bitsandbytes"):
        method = _TELLTALES[telltale[telltale.rindex(".") :]]
    if method not in (None, "bitsandbytes", *eight_bit.METHODS):
        raise _make_scheme_error(checkpoint, str(method))
    if method in eight_bit.METHODS and (problem := eight_bit.find_unsupported(settings)):
        raise _make_scheme_error(checkpoint, f"{method} ({problem})")
    tensors = dict(checkpoint.tensors)
    changed = four_bit.dequantise(tensors, checkpoint) + eight_bit.dequantise(tensors, checkpoint, settings)
    if method and (left := [name for name, tensor in tensors.items() if _holds_codes(name, tensor.dtype)]):
        raise WeightsmithError(
            f"{checkpoint.label} is quantised with {method}, but has no scales that weightsmith knows for "
            f"{abridge(left)}. Use the model's 16-bit release."
        )
    if not method and not changed:
        return checkpoint
    files = checkpoint.files.with_json(CONFIG, _without_settings(checkpoint.files.json(CONFIG)))
    text = f"dequantised in {checkpoint.name}, with their scales and {SETTINGS} dropped"
    return replace(checkpoint, tensors=tensors, files=files, verbatim=False).with_note(text, changed)


def _holds_codes(name: str, dtype: object) -> bool:
    return dtype in FLOAT8 or (name.endswith(".weight") and str(dtype) in ("uint8", "int8", "int32"))


def _make_scheme_error(checkpoint: Checkpoint, scheme: str) -> WeightsmithError:
    return WeightsmithError(
        f"{checkpoint.label} is quantised with {scheme}. weightsmith reads bitsandbytes nf4 and fp4, and FP8. "
        "Use the model's 16-bit release."
    )


def _without_settings(config: dict[str, object]) -> dict[str, object]:
    return {
        key: _without_settings(value) if key in TEXT_SECTIONS and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in (SETTINGS, "_pre_quantization_dtype")
    }
