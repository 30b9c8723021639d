"""Weight surgery for language models. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from weightsmith.errors import WeightsmithError
from weightsmith.version import __version__

if TYPE_CHECKING:
    from weightsmith.api.adapters import extract_adapter, merge_adapter
    from weightsmith.api.arithmetic import calc, chat_vector
    from weightsmith.api.averaging import average
    from weightsmith.api.combining import combine_adapters
    from weightsmith.api.conversion import convert
    from weightsmith.api.custom import from_tensors, map, register_method
    from weightsmith.api.deltas import apply_delta, make_delta
    from weightsmith.api.editing import edit
    from weightsmith.api.evaluation import evaluate
    from weightsmith.api.experts import moe
    from weightsmith.api.model import Model, open
    from weightsmith.api.recipes import merge, merge_recipe
    from weightsmith.api.reports import diff, inspect, verify
    from weightsmith.api.resizing import resize_vocab
    from weightsmith.api.searching import search
    from weightsmith.api.transplanting import transplant_tokenizer
    from weightsmith.engine.report import Report
    from weightsmith.storage.locate import streaming

__all__ = [
    "Model",
    "Report",
    "WeightsmithError",
    "__version__",
    "apply_delta",
    "average",
    "calc",
    "chat_vector",
    "combine_adapters",
    "convert",
    "diff",
    "edit",
    "evaluate",
    "extract_adapter",
    "from_tensors",
    "inspect",
    "make_delta",
    "map",
    "merge",
    "merge_adapter",
    "merge_recipe",
    "moe",
    "open",
    "register_method",
    "resize_vocab",
    "search",
    "streaming",
    "transplant_tokenizer",
    "verify",
]

# Imported on first use, so that `weightsmith --help` does not wait for NumPy.
_MODULES = {
    "api.adapters": ("extract_adapter", "merge_adapter"),
    "api.arithmetic": ("calc", "chat_vector"),
    "api.conversion": ("convert",),
    "api.deltas": ("apply_delta", "make_delta"),
    "api.recipes": ("merge", "merge_recipe"),
    "api.model": ("Model", "open"),
    "api.reports": ("diff", "inspect", "verify"),
    "api.resizing": ("resize_vocab",),
    "api.experts": ("moe",),
    "api.transplanting": ("transplant_tokenizer",),
    "api.evaluation": ("evaluate",),
    "api.searching": ("search",),
    "api.averaging": ("average",),
    "api.combining": ("combine_adapters",),
    "api.editing": ("edit",),
    "api.custom": ("from_tensors", "map", "register_method"),
    "engine.report": ("Report",),
    "storage.locate": ("streaming",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"weightsmith.{module}"), name)
        raise AttributeError(f"module 'weightsmith' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
