"""Where a folder says that it is quantised, and whether its weights are still in the original's basis."""

import re
from typing import Any

from weightsmith.checkpoint import Checkpoint
from weightsmith.formats.quantised.weights import Declaration
from weightsmith.sidefiles import CONFIG, TEXT_SECTIONS, SideFiles

SETTINGS = "quantization_config"
KEYS = (SETTINGS, "compression_config", "quantization", "_pre_quantization_dtype")  # the third is MLX's
MODELOPT_FILE, RECIPE_FILE = "hf_quant_config.json", "recipe.yaml"
_METHODS_BY_FILE = {"quantize_config.json": "gptq", "quant_config.json": "awq", MODELOPT_FILE: "modelopt"}
FILES = (*_METHODS_BY_FILE, RECIPE_FILE)

METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "modelopt", "MLX", "bitsandbytes")
_COMPRESSED_FORMATS = re.compile(r"(float|int|naive|mxfp8|((mx|nv)fp4-)?pack)-quantized|mixed-precision")
_MODELOPT_ALGORITHMS = re.compile(r"FP8\w*|(W4A16_)?NVFP4|MXFP[48]|MIXED_PRECISION")
_FOLDING_MODIFIER = re.compile(rb"\b(AWQ|SmoothQuant|LogarithmicEqualization|SpinQuant|QuIP)Modifier")


def read_declaration(checkpoint: Checkpoint) -> Declaration:
    """Read the config's settings, or else a side file's. Those two count only where some weights look quantised."""
    files = checkpoint.files
    settings = next((found for key in (SETTINGS, KEYS[2]) if isinstance(found := files.setting(key), dict)), {})
    method = settings.get("quant_method") or (
        "MLX" if "group_size" in settings and "quant_algo" not in settings else None
    )
    has_codes = any(
        tensor.dtype.itemsize == 1 or ("weight" in name and not tensor.is_float)
        for name, tensor in checkpoint.tensors.items()
    )
    if not method and has_codes and isinstance(older := files.setting(KEYS[1]), dict):
        method, settings = "compressed-tensors", older
    for name, usual in _METHODS_BY_FILE.items():
        if has_codes and name in files and method in (None, usual):
            stated = files.json(name)
            stated = inner if isinstance(inner := stated.get("quantization"), dict) else stated
            method, settings = stated.get("quant_method") or usual, stated | settings
    return Declaration(checkpoint, method and str(method), settings)


def check_is_known(model: Declaration) -> None:
    settings = model.settings
    if model.method not in (None, *METHODS):
        raise model.make_scheme_error(model.method)
    if model.method == "compressed-tensors":
        if not _COMPRESSED_FORMATS.fullmatch(layout := str(settings.get("format"))):
            raise model.make_scheme_error(f"{model.method} ({layout})")
        if not set(_list_transform_places(settings.get("transform_config"))) <= {"weight_input", "weight_output"}:
            raise model.make_scheme_error(f"{model.method} (with transforms that run with the model)")
    if model.method == "modelopt" and not _MODELOPT_ALGORITHMS.fullmatch(
        algorithm := str(settings.get("quant_algo") or "FP8")
    ):
        raise model.make_scheme_error(f"ModelOpt ({algorithm})")
    if name := next((name for name in model.tensors if name.endswith("pre_quant_scale")), None):
        raise model.make_scheme_error(f"scales that its inputs need at run time ({name})")


def _list_transform_places(section: Any) -> list[str]:
    if isinstance(section, dict) and "location" in section:
        return [str(section["location"])]
    inner = list(section.values()) if isinstance(section, dict) else section if isinstance(section, list) else []
    places = [place for part in inner for place in _list_transform_places(part)]
    return places or ["unknown"] * (isinstance(section, dict) and "config_groups" in section and any(section.values()))


def find_folding(model: Declaration) -> str | None:
    """Name the method that has folded scales or rotations into the weights, if one has."""
    files = model.checkpoint.files
    if model.method == "awq" or model.settings.get("method") == "awq":
        return "AWQ"
    if RECIPE_FILE in files and (modifier := _FOLDING_MODIFIER.search(files[RECIPE_FILE].head(1 << 20))):
        return modifier[1].decode()
    return "a rotation" if model.settings.get("transform_config") or model.settings.get("rotation") else None


def list_declarations(files: SideFiles) -> list[str]:
    return [*(key for key in KEYS[:3] if files.setting(key)), *(name for name in FILES if name in files)]


def without_declarations(files: SideFiles) -> SideFiles:
    return files.with_json(CONFIG, _without_keys(files.json(CONFIG))).without(FILES)


def _without_keys(config: dict[str, object]) -> dict[str, object]:
    return {
        key: _without_keys(value) if key in TEXT_SECTIONS and isinstance(value, dict) else value
        for key, value in config.items()
        if key not in KEYS
    }
