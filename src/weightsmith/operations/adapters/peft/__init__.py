"""Adapters as PEFT saves them. The aim is the forward pass of PEFT's unmerged model."""

from weightsmith.operations.adapters.peft.config import find_base_name
from weightsmith.operations.adapters.peft.lowering import lower
from weightsmith.operations.adapters.peft.qlora import as_trained

__all__ = ["as_trained", "find_base_name", "lower"]
