"""Quantised weights. Arithmetic on their codes would be nonsense, so they are dequantised as they are read."""

from dataclasses import replace

from weightsmith.checkpoint import Checkpoint
from weightsmith.errors import WeightsmithError, abridge
from weightsmith.formats.quantised import eight_bit, four_bit
from weightsmith.kernels.dtypes import FLOAT8
from weightsmith.sidefiles import CONFIG, TEXT_SECTIONS

SETTINGS, OLD_SETTINGS = "quantization_config", "compression_config"  # the second is compressed-tensors'
MODELOPT_SETTINGS = "hf_quant_config.json"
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
    # These also describe sparsity or the KV cache alone, so they count only where there are FP8 weights.
    older = checkpoint.files.setting(OLD_SETTINGS)
    is_declared = bool(older) or MODELOPT_SETTINGS in checkpoint.files
    settings = settings or (older if isinstance(older, dict) else {})
    tensors = dict(checkpoint.tensors)
    if method and (problem := eight_bit.find_unsupported(settings)):
        raise _make_scheme_error(checkpoint, f"{method} ({problem})")
    four_bits, eight_bits = (
        four_bit.dequantise(tensors, checkpoint),
        eight_bit.dequantise(tensors, checkpoint, settings),
    )
    if not method and eight_bits and is_declared:
        method = "FP8"
        if problem := eight_bit.find_unsupported(settings):
            raise _make_scheme_error(checkpoint, f"{method} ({problem})")
    if method and (left := [name for name, tensor in tensors.items() if _holds_codes(name, tensor.dtype)]):
        raise WeightsmithError(_describe_unknown_scales(checkpoint, method, left))
    for name in (unscaled := eight_bit.list_unscaled_codes(tensors, is_declared)):
        codes, complaint = tensors[name], _describe_unknown_scales(checkpoint, "FP8", [name])
        tensors[name] = eight_bit.UnscaledCodes(codes.dtype, codes.shape, codes, complaint)
    if not (method or four_bits or eight_bits):
        return replace(checkpoint, tensors=tensors) if unscaled else checkpoint
    consumed = [name for name in checkpoint.tensors if name not in tensors]
    unused = eight_bit.list_activation_scales(tensors, eight_bits) if eight_bits else []
    for name in unused:
        del tensors[name]
    files = checkpoint.files.with_json(CONFIG, _without_settings(checkpoint.files.json(CONFIG)))
    declarations = [key for key in (SETTINGS, OLD_SETTINGS) if checkpoint.files.setting(key)]
    declarations += files.keys() & {MODELOPT_SETTINGS}
    return (
        replace(checkpoint, tensors=tensors, files=files.without([MODELOPT_SETTINGS]), verbatim=False)
        .with_note(f"dequantised in {checkpoint.name}", four_bits + eight_bits)
        .with_note(f"used up in dequantising {checkpoint.name}", consumed)
        .with_note(f"scales of FP8 activations or KV cache in {checkpoint.name}, so dropped", unused)
        .with_note(f"declared that {checkpoint.name} is quantised, so dropped", declarations)
    )


def _describe_unknown_scales(checkpoint: Checkpoint, scheme: object, names: list[str]) -> str:
    return (
        f"{checkpoint.label} is quantised with {scheme}, but has no scales that weightsmith knows for "
        f"{abridge(names)}. Use the model's 16-bit release."
    )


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
        if key not in (SETTINGS, OLD_SETTINGS, "_pre_quantization_dtype")
    }
