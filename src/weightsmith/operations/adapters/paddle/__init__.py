"""PaddleNLP's VeRA and LoRA, on linear weights that lie as `[in, out]`."""

from weightsmith.operations.adapters.paddle.base import as_trained, find_base_name
from weightsmith.operations.adapters.paddle.config import list_unknown_options
from weightsmith.operations.adapters.paddle.lowering import lower

__all__ = ["as_trained", "find_base_name", "list_unknown_options", "lower"]
