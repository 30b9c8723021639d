"""PaddleNLP's VeRA and LoRA, on linear weights that lie as `[in, out]`."""

from weightsmith.operations.adapters.paddle.base import as_trained, find_base_name
from weightsmith.operations.adapters.paddle.lowering import lower

__all__ = ["as_trained", "find_base_name", "lower"]
