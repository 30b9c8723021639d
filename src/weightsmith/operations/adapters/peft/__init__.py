"""Adapters as PEFT saves them. The aim is the forward pass of PEFT's unmerged model."""

from weightsmith.operations.adapters.peft.config import find_base_name
from weightsmith.operations.adapters.peft.lowering import lower
from weightsmith.operations.adapters.peft.qlora import as_trained
from weightsmith.operations.adapters.peft.tuners import list_unknown_options

__all__ = ["as_trained", "find_base_name", "list_unknown_options", "lower"]
